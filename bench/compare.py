#!/usr/bin/env python3
"""Measures the server beside a natively compiled llama.cpp, on the same weights and threads (docs/benchmarks.md)."""

import argparse
import json
import os
import statistics
import sys
from typing import Any

import peer
from common import BenchmarkError, Work, cpu_info, say
from server import MODEL, model_folder
from single_worker import KV_CACHE_MIB, SingleWorker

WORKS = (Work("prefill", 512, generates=False), Work("decode", 128, generates=True))
REPETITIONS = 2  # For each side in each round.
WARM_STARTS = 5

MIN_RATIO = 0.8
MAX_OVERHEAD_MIB = 150
MAX_READY_SECONDS = 2


def summary(samples: list[float]) -> dict[str, float]:
    return {"median": statistics.median(samples), "min": min(samples), "max": max(samples)}


def measure_speed(server: SingleWorker, llama: peer.LlamaCpp, work: Work, rounds: int) -> dict[str, Any]:
    settings = llama.best_settings(work)
    say(f"Alternating {work.name} with llama.cpp at {settings}")
    ours: list[float] = []
    theirs: list[float] = []
    for _ in range(rounds):
        ours += server.rates(work, REPETITIONS)
        theirs += llama.rates(work, settings, REPETITIONS)
    return {"tokens": work.tokens, "ours": summary(ours), "peer": summary(theirs), "peer_settings": str(settings)}


def time_to_ready(threads: int) -> float:
    with SingleWorker(threads) as server:
        return server.ready_seconds


def measure(threads: int, rounds: int) -> dict[str, Any]:
    say("Timing the server's start")
    time_to_ready(threads)  # Brings the model into the cache, and its pages into memory.
    ready_seconds = [time_to_ready(threads) for _ in range(WARM_STARTS)]
    llama = peer.LlamaCpp(model_folder(), threads)
    with SingleWorker(threads) as server:
        say("Filling the KV pool")
        server.fill_kv_pool()
        speeds = {work.name: measure_speed(server, llama, work, rounds) for work in WORKS}
        peak_mib = server.memory_mib("VmHWM")
    weights_mib = (model_folder() / "model.safetensors").stat().st_size / 2**20
    return {
        "model": MODEL,
        "cpu": cpu_info().get("model name", os.uname().machine),
        "threads": threads,
        "peer": {"name": "llama.cpp", "source": f"llama-cpp-python {peer.VERSION}", "features": llama.features},
        "tokens_per_second": speeds,
        "ratios": {name: speed["ours"]["median"] / speed["peer"]["median"] for name, speed in speeds.items()},
        "memory_mib": {
            "peak": peak_mib,
            "weights": weights_mib,
            "kv_pool": KV_CACHE_MIB,
            "bound": weights_mib + KV_CACHE_MIB + MAX_OVERHEAD_MIB,
        },
        "ready_seconds": summary(ready_seconds),
    }


def print_report(report: dict[str, Any]) -> None:
    def spread(figures: dict[str, float], digits: int) -> str:
        return f"{figures['median']:.{digits}f} ({figures['min']:.{digits}f} to {figures['max']:.{digits}f})"

    def verdict(met: bool, target: str) -> str:
        return f"{'meets' if met else 'MISSES'} {target}"

    print(f"{report['model']} on {report['threads']} threads of {report['cpu']}")
    print(f"llama.cpp from {report['peer']['source']}, with {' '.join(report['peer']['features'])}")
    print("Figures are medians, with their range.\n")
    for name, speed in report["tokens_per_second"].items():
        ratio = report["ratios"][name]
        print(f"{name} of {speed['tokens']} tokens, in tokens/s")
        print(f"  dynamo     {spread(speed['ours'], 1)}")
        print(f"  llama.cpp  {spread(speed['peer'], 1)} at {speed['peer_settings']}")
        print(f"  ratio      {ratio:.2f}: {verdict(ratio >= MIN_RATIO, str(MIN_RATIO))}")
    memory, ready = report["memory_mib"], report["ready_seconds"]
    bound = f"{memory['bound']:.0f} = weights {memory['weights']:.0f} + KV {memory['kv_pool']} + {MAX_OVERHEAD_MIB}"
    print(f"peak resident MiB  {memory['peak']:.0f}: {verdict(memory['peak'] <= memory['bound'], bound)}")
    print(
        f"seconds to ready   {spread(ready, 2)}: {verdict(ready['max'] <= MAX_READY_SECONDS, str(MAX_READY_SECONDS))}"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--json", action="store_true", help="print the result as JSON")
    parser.add_argument("--threads", type=int, default=2, help="for each side (default: %(default)s)")
    parser.add_argument("--rounds", type=int, default=7, help="turns that each side takes (default: %(default)s)")
    arguments = parser.parse_args()
    if min(arguments.threads, arguments.rounds) < 1:
        parser.error("--threads and --rounds must be at least 1")
    try:
        report = measure(arguments.threads, arguments.rounds)
    except (BenchmarkError, OSError) as error:
        sys.exit(f"compare.py: {error}")
    if arguments.json:
        print(json.dumps(report, indent=2))
    else:
        print_report(report)


if __name__ == "__main__":
    main()
