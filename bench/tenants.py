#!/usr/bin/env python3
"""One tenant's time to first token on the real model, on an idle server and while another tenant floods it."""

import argparse
import json
import random
import statistics
import tempfile
import threading
import time
from concurrent.futures import ThreadPoolExecutor

from common import ROOT, run
from server import PROMPT_TOKENS, Server

TARGET_RATIO = 2.0
FLOOD_PROMPT_TOKENS, FLOOD_REPLY_TOKENS = 512, 64
RAMP_SECONDS = 5


def request(prompt_tokens: int, reply_tokens: int) -> dict[str, object]:
    return {"prompt": random.choices(PROMPT_TOKENS, k=prompt_tokens), "max_tokens": reply_tokens, "ignore_eos": True}


def flood(client: Server, over: threading.Event) -> None:
    while not over.is_set():
        for _ in client.stream("/v1/completions", request(FLOOD_PROMPT_TOKENS, FLOOD_REPLY_TOKENS)):
            if over.is_set():
                return


def median_ttft_ms(client: Server, prompt_tokens: int, rounds: int) -> float:
    waits = []
    for _ in range(rounds):
        time.sleep(random.uniform(0.5, 1))
        began = time.perf_counter()
        client.call("POST", "/v1/completions", request(prompt_tokens, 1))
        waits.append(time.perf_counter() - began)
    return 1000 * statistics.median(waits)


def measure(server: Server, clients: int, lengths: list[int], rounds: int) -> list[dict[str, float]]:
    quiet = server.with_key("quiet")
    idle = [median_ttft_ms(quiet, length, rounds) for length in lengths]
    over = threading.Event()
    with ThreadPoolExecutor(clients) as pool:
        floods = [pool.submit(flood, server.with_key("loud"), over) for _ in range(clients)]
        try:
            time.sleep(RAMP_SECONDS)
            flooded = [median_ttft_ms(quiet, length, rounds) for length in lengths]
        finally:
            over.set()
        for each in floods:
            each.result()
    return [
        {"prompt_tokens": length, "idle_ms": alone, "flooded_ms": beside, "ratio": beside / alone}
        for length, alone, beside in zip(lengths, idle, flooded, strict=True)
    ]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--clients", type=int, default=32)
    parser.add_argument("--lengths", type=int, nargs="+", default=[128, 512])
    parser.add_argument("--rounds", type=int, default=21)
    parser.add_argument("--json", action="store_true")
    options = parser.parse_args()
    with tempfile.NamedTemporaryFile("w") as keys:
        print("quiet\nloud", file=keys, flush=True)
        with Server(ROOT / "configs/aggregated.yaml", f"gateway.api_keys={keys.name}") as server:
            rows = measure(server, options.clients, options.lengths, options.rounds)
    line = "{prompt_tokens:5} tokens: {idle_ms:.0f} ms idle, {flooded_ms:.0f} ms flooded, {ratio:.2f} times"
    print(json.dumps(rows) if options.json else "\n".join(line.format(**row) for row in rows))
    return int(any(row["ratio"] > TARGET_RATIO for row in rows))


if __name__ == "__main__":
    run(main)
