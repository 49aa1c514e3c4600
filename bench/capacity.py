#!/usr/bin/env python3
"""Simulates the capacity of the default policy, and of each rival at its best weight and fixed chunk.

See docs/benchmarks.md.
"""

import argparse
import itertools
import os
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

from common import ROOT, run, say
from simulation import TRACES, as_flags, tool

CHUNKS = (1024, 2048, 512, 1536, 4096, 768, 8192)  # The likeliest first, which spares searches.
WEIGHTS = (2, 4, 1, 8, 16, 0.5, 64)
AS_SHIPPED = ("decode.eviction=lru", "decode.peer_pull=false")

Settings = tuple[str, ...]


@dataclass(frozen=True)
class Capacity:
    speedup: float
    hit_rate: float
    choice: Settings = ()


@dataclass(frozen=True)
class Rival:
    name: str
    policy: str
    weights: Sequence[float] = ()
    least_ratio: float = 1


RIVALS = (
    Rival("dynamo, best weight", "dynamo", WEIGHTS),
    Rival("dynamo, default weight", "dynamo", least_ratio=1.1),
    Rival("product", "product"),
    Rival("round-robin", "round-robin", least_ratio=1.7),
)


@dataclass(frozen=True)
class Scenario:
    words: Sequence[object]
    chunks: Sequence[int]

    def passes(self, settings: Settings, speedup: float) -> bool:
        result = tool("simulate", *self.words, *as_flags(settings), "--speedup", speedup)
        return bool(result["attainment"] >= 0.9 and result["starved"] == 0)

    def best_of(self, common: Settings, choices: Sequence[Settings]) -> Capacity:
        """A choice is searched only if it passes just above the best so far."""
        best = Capacity(0, 0)
        for choice in choices:
            start = float(f"{best.speedup * 1.005:.4g}") or 1
            if best.speedup > 0 and not self.passes(common + choice, start):
                continue
            found = tool("simulate", *self.words, *as_flags(common + choice), "--find-capacity", "--search-from", start)
            best = Capacity(found["capacity_speedup"], found["hit_rate"], choice)
            say(f"  {' '.join(common + choice)}: {best.speedup}")
        return best

    def tuned(self, rival: Rival, cache: Settings) -> Capacity:
        weights: list[Settings] = [(f"router.overlap_weight={weight}",) for weight in rival.weights] or [()]
        choices = [(f"decode.prefill_chunk={chunk}", *weight) for chunk in self.chunks for weight in weights]
        return self.best_of((f"router.policy={rival.policy}", *cache), choices)


def show(name: str, found: Capacity, ours: Capacity) -> None:
    ratio = f"{ours.speedup / found.speedup:5.2f}" if found.speedup > 0 else "    -"
    choice = " ".join(setting.partition(".")[2] for setting in found.choice)
    print(f"{name:52}{found.speedup:8.3f}{found.hit_rate:8.1%}   {ratio}   {choice}", flush=True)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--graph", type=Path, default=ROOT / "configs/sim-h200-llama8b.yaml")
    parser.add_argument("--trace", type=Path, default=TRACES / "mooncake_conversation.jsonl")
    parser.add_argument("--chunks", type=int, nargs="+", default=CHUNKS, help="those that the rivals choose from")
    parser.add_argument("--set", action="append", default=[], metavar="NODE.KEY=VALUE", help="for every run")
    parser.add_argument("--jobs", type=int, default=len(os.sched_getaffinity(0)))
    parser.add_argument("--no-attribution", action="store_true", help="run the rivals only as they ship")
    options = parser.parse_args()
    scenario = Scenario([options.graph, "--trace", options.trace, *as_flags(options.set)], options.chunks)
    caches: dict[str, Settings] = {"": AS_SHIPPED}
    parts: dict[str, tuple[Settings, Sequence[Settings]]] = {}
    if not options.no_attribution:
        caches[", with our eviction and pulls"] = ()
        fixed = [(f"decode.prefill_chunk={chunk}",) for chunk in options.chunks]
        parts = {
            "cost, lru, no pulls": (AS_SHIPPED, [()]),
            "cost, fixed chunk": ((), fixed),
            "cost, fixed chunk, lru, no pulls": (AS_SHIPPED, fixed),
            "dynamo, default weight, with all else ours": (("router.policy=dynamo",), [()]),
            "product, with all else ours": (("router.policy=product",), [()]),
            "round-robin, with all else ours": (("router.policy=round-robin",), [()]),
        }

    with ThreadPoolExecutor(options.jobs) as pool:
        default = pool.submit(scenario.best_of, (), [()])
        rivals = {
            (rival, suffix): pool.submit(scenario.tuned, rival, caches[suffix])
            for rival, suffix in itertools.product(RIVALS, caches)
        }
        others = {name: pool.submit(scenario.best_of, *part) for name, part in parts.items()}
        ours = default.result()
        print(f"{'Simulated':52}Capacity    Hits    Ours   Best at")
        show("the defaults", ours, ours)
        for (rival, suffix), found in rivals.items():
            show(rival.name + suffix, found.result(), ours)
        for name, found in others.items():
            show(name, found.result(), ours)
    missed = [rival for rival in RIVALS if ours.speedup < rival.least_ratio * rivals[rival, ""].result().speedup]
    for rival in missed:
        print(f"The target of {rival.least_ratio} times {rival.name} is missed.")
    return 1 if missed else 0


if __name__ == "__main__":
    run(main)
