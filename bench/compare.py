#!/usr/bin/env python3
"""Measures the server in turns with its peers, on the same weights, threads and requests (docs/benchmarks.md)."""

import argparse
import functools
import json
import os
from typing import Any

import compare_engine
import compare_gateway
import compare_serving
import compare_tokenizer
import peer
from common import cpu_info, run
from server import MODEL, model_folder
from single_worker import SingleWorker

TARGETS = {
    "prefill": 1.5,
    "decode": 1.2,
    "int8_prefill": 1.2,
    "int8_decode": 1.2,
    "batched_decode": 1.5,
    "serving": 2,
    "gateway": 3,
    "tokenizer": 5,
}
ENOUGH_OF_LIMIT = 0.85


def measure(parts: list[str], threads: int, rounds: int) -> dict[str, Any]:
    with SingleWorker(threads):  # Fetches the model.
        llama = functools.cache(lambda: peer.LlamaCpp(model_folder(), threads))
    works = [work for work in compare_engine.WORKS if work.name in parts]
    comparisons = [compare_engine.compare(work, llama(), threads, rounds) for work in works]
    if "serving" in parts:
        comparisons.append(compare_serving.compare(llama(), threads, min(rounds, 3)))
    if "gateway" in parts:
        comparisons.append(compare_gateway.compare(rounds))
    if "tokenizer" in parts:
        comparisons.append(compare_tokenizer.compare(rounds))
    rows = [each.as_json() for each in comparisons]
    # A key with several rows is as good as its worst.
    worst = {row["key"]: row for row in sorted(rows, key=lambda row: -row["ratio"])}
    return {
        "model": MODEL,
        "cpu": cpu_info().get("model name", os.uname().machine),
        "threads": threads,
        "peer": {"source": f"llama-cpp-python {peer.VERSION}", "features": llama().features} if works else None,
        "rows": rows,
        "targets": TARGETS,
        "ratios": {key: row["ratio"] for key, row in worst.items()},
        "share_of_limit": {key: row["share_of_limit"] for key, row in worst.items()},
        **(compare_engine.footprint(threads) if "footprint" in parts else {}),
    }


def spread(figures: dict[str, float]) -> str:
    digits = 0 if figures["median"] >= 100 else 2
    return "{median:,.{0}f} ({min:,.{0}f} to {max:,.{0}f})".format(digits, **figures)


def print_report(report: dict[str, Any]) -> None:
    print(f"{report['model']} on {report['threads']} threads of {report['cpu']}. Medians, with their range.")
    for row in report["rows"]:
        print(f"\n{row['key']}: {row['title']}, in {row['unit']}")
        for name, figures in {"dynamo": row["ours"], **row["peers"]}.items():
            print(f"  {spread(figures):32}{name}")
        target, share = TARGETS[row["key"]], row["share_of_limit"]
        verdict = "meets" if row["ratio"] >= target or (share or 0) >= ENOUGH_OF_LIMIT else "MISSES"
        limit = f" at {share:.0%} of the hardware's limit" if share else ""
        print(f"  {row['ratio']:.2f} times{limit}: {verdict} the target of {target}")
    if "memory_mib" in report:
        print("\npeak resident MiB: {peak:.0f}, against a bound of {bound:.0f}".format(**report["memory_mib"]))
        print(f"seconds to ready: {spread(report['ready_seconds'])}")


def main() -> int:
    parts = [*TARGETS, "footprint"]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--json", action="store_true", help="print the result as JSON")
    parser.add_argument("--only", nargs="+", choices=parts, default=parts)
    parser.add_argument("--threads", type=int, default=2, help="for each side (default: %(default)s)")
    parser.add_argument("--rounds", type=int, default=5, help="turns that each side takes (default: %(default)s)")
    options = parser.parse_args()
    if min(options.threads, options.rounds) < 1:
        parser.error("--threads and --rounds must be at least 1")
    report = measure(options.only, options.threads, options.rounds)
    if options.json:
        print(json.dumps(report, indent=2))
    else:
        print_report(report)
    return 0


if __name__ == "__main__":
    run(main)
