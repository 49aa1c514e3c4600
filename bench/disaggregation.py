#!/usr/bin/env python3
"""A prefill and a decode worker beside two aggregated ones, with a core each, under long and short prompts."""

import argparse
import itertools
import json
import random
import statistics
import time
from concurrent.futures import ThreadPoolExecutor

from common import ROOT, run
from server import PROMPT_TOKENS, Server

LONG_TOKENS, SHORT_TOKENS, REPLY_TOKENS = 1536, 64, 64
LONG_EVERY = 4
TTFT_LIMIT_S, ITL_LIMIT_S = 5.0, 0.1
ONE_CORE = "decode.threads=1", "decode.placement=process", "decode.speculate=false"
GRAPHS = {
    "aggregated": ("aggregated", "decode.replicas=2", *ONE_CORE),
    "disaggregated": ("disaggregated", "decode.replicas=1", "prefill.threads=1", *ONE_CORE),
}


def waits_of(server: Server, due: float, prompt: list[int]) -> list[float]:
    """For the first token, and then for each other."""
    time.sleep(max(due - time.perf_counter(), 0))
    body = {"prompt": prompt, "max_tokens": REPLY_TOKENS, "ignore_eos": True, "temperature": 0}
    times = [due, *(time.perf_counter() for _ in server.stream("/v1/completions", body))]
    return [later - earlier for earlier, later in itertools.pairwise(times)]


def measure(server: Server, rate: float, count: int) -> dict[str, float]:
    draws = random.Random(1)
    arrivals = list(itertools.accumulate(draws.expovariate(rate) for _ in range(count)))
    prompts = [draws.choices(PROMPT_TOKENS, k=SHORT_TOKENS if i % LONG_EVERY else LONG_TOKENS) for i in range(count)]
    began = time.perf_counter()
    with ThreadPoolExecutor(count) as clients:
        waits = list(clients.map(lambda at, prompt: waits_of(server, began + at, prompt), arrivals, prompts))
    good = sum(each[0] <= TTFT_LIMIT_S and max(each[1:]) <= ITL_LIMIT_S for each in waits)
    gaps = [gap for each in waits for gap in each[1:]]
    return {
        "median_ttft_ms": 1000 * statistics.median(each[0] for each in waits),
        "median_itl_ms": 1000 * statistics.median(gaps),
        "p99_itl_ms": 1000 * statistics.quantiles(gaps, n=100)[-1],
        "within_limits": good / count,
        "goodput": good / (time.perf_counter() - began),
    }


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rate", type=float, default=1.2, help="requests a second")
    parser.add_argument("--requests", type=int, default=48)
    options = parser.parse_args()
    for name, (graph, *settings) in GRAPHS.items():
        with Server(ROOT / f"configs/{graph}.yaml", *settings) as server:
            print(json.dumps({name: measure(server, options.rate, options.requests)}), flush=True)
    return 0


if __name__ == "__main__":
    run(main)
