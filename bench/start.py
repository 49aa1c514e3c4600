"""Time to ready from storage, from a peer and from a snapshot, and the memory that replicas need for their weights.

    .venv/bin/python bench/start.py [--runs N]

The model's files and its snapshot are in the page cache throughout, so storage here is as fast as it can be.
"""

import argparse
import json
import os
import re
import shutil
import statistics
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

from common import ROOT, BenchmarkError, cpu_info, say
from server import MODEL, START_LIMIT_SECONDS, Server

AGGREGATED = ROOT / "configs/aggregated.yaml"
DISAGGREGATED = ROOT / "configs/disaggregated.yaml"
PROCESSES = "decode.placement=process"
POLL_SECONDS = 0.002


def sources(server: Server) -> list[str]:
    return re.findall(r"of weights from (storage|a snapshot|a peer)", server.log())


def scale(server: Server, count: int) -> float:
    """Returns the seconds from the request until the gateway has exactly that many replicas, all ready."""
    started = time.perf_counter()
    server.call("PATCH", "/v1/graph/nodes/decode", {"replicas": count})
    while [replica["state"] for replica in server.replicas("decode")] != ["ready"] * count:
        if time.perf_counter() - started > START_LIMIT_SECONDS:
            raise BenchmarkError(f"decode did not reach {count} replicas:\n{server.log()[-2000:]}")
        time.sleep(POLL_SECONDS)
    return time.perf_counter() - started


def replica_seconds(runs: int, source: str, *settings: str) -> list[float]:
    """A process that is added beside one that runs."""
    times = []
    with Server(AGGREGATED, PROCESSES, *settings) as server:
        for _ in range(runs):
            times.append(scale(server, 2))
            if sources(server)[-1] != source:
                raise BenchmarkError(f"the replica's weights came from {sources(server)[-1]}, not from {source}")
            scale(server, 1)
            time.sleep(0.2)  # Its process is still ending.
    return times


def program_seconds(runs: int, graph: Path, source: str, prepare: Callable[[], None]) -> list[float]:
    """From exec until /health answers 200."""
    times = []
    for _ in range(runs):
        prepare()
        with Server(graph) as server:
            if (source == "storage") != ("storage" in sources(server)):
                raise BenchmarkError(f"the weights came from {sources(server)}, not from {source}")
            times.append(server.ready_seconds)
    return times


def memory_mib(replicas: int, *settings: str) -> dict[str, float]:
    """The PSS of the workers' processes once each has generated: of their snapshots of weights, and of everything."""
    weights = whole = 0
    with Server(AGGREGATED, f"decode.replicas={replicas}", *settings) as server:
        workers = server.replicas("decode")
        for worker in workers:
            request = {"model": MODEL, "prompt": "Hello", "max_tokens": 2}
            server.call("POST", "/v1/completions", {**request, "nvext": {"backend_instance_id": worker["id"]}})
        for pid in {worker["pid"] for worker in workers}:
            smaps = Path(f"/proc/{pid}/smaps").read_text()
            for head, kib in re.findall(r"^([0-9a-f]+-.*)\n(?:.*\n)*?Pss: +(\d+) kB", smaps, re.MULTILINE):
                weights += int(kib) if "/weights-" in head else 0
                whole += int(kib)
    return {"weights": round(weights / 1024, 1), "whole": round(whole / 1024, 1)}


def summary(seconds: list[float]) -> dict[str, int]:
    return {name: round(1000 * of(seconds)) for name, of in (("median", statistics.median), ("max", max))}


def measure(runs: int, snapshots: Path) -> dict[str, object]:
    def forget() -> None:
        shutil.rmtree(snapshots, ignore_errors=True)

    def keep() -> None:
        pass

    program = {}
    for graph in (AGGREGATED, DISAGGREGATED):
        say(f"starting {graph.name}")
        program[graph.name] = {
            "first start": summary(program_seconds(runs, graph, "storage", forget)),
            "snapshot": summary(program_seconds(runs, graph, "a snapshot", keep)),
        }
    say("adding replicas")
    unsaved = "decode.snapshot=false"
    replica = {
        "storage": summary(replica_seconds(runs, "storage", unsaved, "decode.peer_weights=false")),
        "peer": summary(replica_seconds(runs, "a peer", unsaved)),
        "snapshot": summary(replica_seconds(runs, "a snapshot")),
    }
    say("measuring memory")
    forget()  # So that the replica that builds the snapshot is among the four.
    four, one = memory_mib(4, PROCESSES), memory_mib(1, PROCESSES)
    return {
        "cpu": cpu_info().get("model name"),
        "program_to_health_ms": program,
        "replica_to_ready_ms": replica,
        "pss_mib": {"one": one, "four": four, "weights_ratio": round(four["weights"] / one["weights"], 3)},
    }


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--runs", type=int, default=9, help="starts of each kind (default: %(default)s)")
    runs = max(1, parser.parse_args().runs)
    try:
        with tempfile.TemporaryDirectory() as folder:
            os.environ["DYNAMO_SNAPSHOT_DIR"] = f"{folder}/snapshots"
            print(json.dumps(measure(runs, Path(folder) / "snapshots"), indent=2))
    except BenchmarkError as failure:
        say(f"error: {failure}")
        return 1
    return 0


if __name__ == "__main__":
    sys.exit(main())
