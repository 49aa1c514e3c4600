#!/usr/bin/env python3
"""Simulates the planner, Dynamo's throughput formula and the smallest static graph that keeps 95% attainment.

See docs/benchmarks.md.
"""

import argparse
import csv
import itertools
import json
import random
import tempfile
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from common import ROOT, BenchmarkError, run, say
from simulation import TRACES, as_flags, tool

TRACE = TRACES / "AzureLLMInferenceTrace_conv.csv"
ATTAINMENT = 0.95
MIN_SAVING = 0.35
SWING = 5
MOST_REPLICAS = 256
HOUR = 3600

# Shares of the mean rate, by the second of one hour.
SHAPES: dict[str, Callable[[float], float]] = {
    "step": lambda second: 1.5 if 1200 <= second < 2400 else 0.5,
    "spike": lambda second: 1.5 if 1800 <= second < 1830 else 0.5,
}

Sizes = dict[str, int]


@dataclass(frozen=True)
class Scenario:
    graph: Path
    load: Sequence[str]
    settings: Sequence[str]

    def simulate(self, *settings: str) -> dict[str, Any]:
        return tool("simulate", self.graph, *self.load, *as_flags([*self.settings, *settings]))


class StaticSearch:
    """Takes it that more replicas never lower the attainment, and that all replicas have as many GPUs."""

    def __init__(self, scenario: Scenario) -> None:
        self.scenario = scenario
        self.results: dict[tuple[int, ...], dict[str, Any]] = {}

    def result(self, sizes: Sizes) -> dict[str, Any]:
        key = tuple(sizes.values())
        if key not in self.results:
            counts = (f"{node}.replicas={count}" for node, count in sizes.items())
            self.results[key] = self.scenario.simulate("planner.replicas=0", *counts)
            say(f"  static {describe(sizes)}: {self.results[key]['attainment']:.2%}")
        return self.results[key]

    def passes(self, sizes: Sizes) -> bool:
        if max(sizes.values()) > MOST_REPLICAS:
            raise BenchmarkError(f"no static graph attains {ATTAINMENT:.0%}")
        return bool(self.result(sizes)["attainment"] >= ATTAINMENT)

    def least(self, node: str, guess: Sizes) -> int:
        """The fewest replicas of one node, while the others have plenty."""
        plenty = {other: 2 * count + 2 for other, count in guess.items()}
        count = guess[node]
        while not self.passes(plenty | {node: count}):
            count += 1
        while count > 1 and self.passes(plenty | {node: count - 1}):
            count -= 1
        return count

    def smallest(self, guess: Sizes) -> Sizes:
        floors = {node: self.least(node, guess) for node in guess}
        for extra in itertools.count():
            for added in itertools.combinations_with_replacement(floors, extra):
                sizes = {node: floor + added.count(node) for node, floor in floors.items()}
                if self.passes(sizes):
                    return sizes
        raise AssertionError


def describe(sizes: Sizes) -> str:
    return " + ".join(f"{count} {node}" for node, count in sizes.items())


def busy_sizes(planned: dict[str, Any]) -> Sizes:
    """Sizes that the planner has seldom passed, from which the search begins."""
    sizes = {}
    for pool in planned["pools"]:
        counts = sorted(each["after"] for each in planned["decisions"] if each["node"] == pool["node"])
        sizes[pool["node"]] = max(counts[len(counts) * 4 // 5] if counts else pool["most_ready"], 1)
    return sizes


def write_shaped_trace(path: Path, trace: Path, rate: float, shape: Callable[[float], float]) -> None:
    """An hour of Poisson arrivals, with lengths drawn from the trace."""
    with trace.open(encoding="utf-8-sig", newline="") as file:
        lengths = [(int(row["ContextTokens"]), int(row["GeneratedTokens"])) for row in csv.DictReader(file)]
    draw = random.Random(1)
    second = 0.0
    with path.open("w") as file:
        while second < HOUR:
            prompt, output = draw.choice(lengths)
            request = {"timestamp": round(1000 * second), "input_length": prompt, "output_length": output}
            print(json.dumps(request), file=file)
            second += draw.expovariate(rate * shape(second))


def compare(title: str, scenario: Scenario) -> bool:
    with ThreadPoolExecutor(1) as beside:
        rival = beside.submit(scenario.simulate, "planner.policy=dynamo")
        planned = scenario.simulate()
        search = StaticSearch(scenario)
        sizes = search.smallest(busy_sizes(planned))
    static = search.result(sizes)
    print(f"{title}: {planned['requests']:,} requests (simulated)")
    for name, result in {f"static, {describe(sizes)}": static, "slo": planned, "dynamo": rival.result()}.items():
        ranges = ", ".join(f"{each['least_ready']} to {each['most_ready']} {each['node']}" for each in result["pools"])
        switches = sum(each["switched_from"] is not None for each in result["decisions"])
        print(
            f"  {name:30} attainment {result['attainment']:7.2%}, {result['gpu_seconds']:11,.0f} GPU-seconds, "
            f"{1 - result['gpu_seconds'] / static['gpu_seconds']:6.1%} saved"
            + ("" if result is static else f"; {ranges}; {len(result['decisions'])} decisions, {switches} switches"),
            flush=True,
        )
    return bool(
        planned["attainment"] >= ATTAINMENT and planned["gpu_seconds"] <= (1 - MIN_SAVING) * static["gpu_seconds"]
    )


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--trace", type=Path, default=TRACE, help="in Azure's CSV format")
    parser.add_argument("--graphs", nargs="+", default=["aggregated"], choices=["aggregated", "disaggregated"])
    parser.add_argument("--loads", nargs="+", default=["day"], choices=["day", *SHAPES])
    parser.add_argument("--hours", type=int, default=24, help="the length of the day")
    parser.add_argument("--rate", type=float, default=11, help="mean requests a second; the trace has 5.5")
    parser.add_argument("--set", action="append", default=[], metavar="NODE.KEY=VALUE", help="for every run")
    options = parser.parse_args()
    if not options.trace.exists():
        raise BenchmarkError(f"{options.trace} does not exist")
    is_met = True
    with tempfile.TemporaryDirectory() as folder:
        for graph, shape in itertools.product(options.graphs, options.loads):
            if shape == "day":
                load = ["--trace", str(options.trace), "--rate", str(options.rate)]
                load += ["--day", str(SWING), "--day-length", f"{options.hours}h"]
            else:
                load = ["--trace", f"{folder}/{shape}.jsonl"]
                write_shaped_trace(Path(load[1]), options.trace, options.rate, SHAPES[shape])
            wins = compare(f"{graph}, {shape}", Scenario(ROOT / f"bench/planner-{graph}.yaml", load, options.set))
            is_met = is_met and (wins or (graph, shape) != ("aggregated", "day"))
    return 0 if is_met else 1


if __name__ == "__main__":
    run(main)
