#!/usr/bin/env python3
"""Time to first token of a multi-turn agent under a flood of one-off prompts, on the real model, by its hints."""

import argparse
import json
import random
import statistics
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from common import ROOT, run, say
from server import PROMPT_TOKENS, Server

GRAPH = ROOT / "configs/agents.yaml"
# Small enough that the flood competes with the agent for both, as it would in a busy cluster's far larger ones.
SIZES = ("decode.kv_cache=96MiB", "decode.host_cache=96MiB", "decode.pin_quota=64MiB")
FLOOD_CLIENTS, FLOOD_TOKENS = 4, 512
OPENING_WORDS, TURN_WORDS, REPLY_TOKENS, TOOL_SECONDS = 1200, 40, 16, 3
STORY = "the ship left port at dawn and met a storm near the cape so her crew took in sail"

PRIORITY = {"agent_hints": {"priority": 10, "osl": REPLY_TOKENS}}
PIN = {"cache_control": {"type": "ephemeral", "ttl": "5m"}}
HINTS: dict[str, dict[str, Any]] = {
    "none": {},
    "pin": PIN,
    "priority": PRIORITY,
    "all": {**PIN, "agent_hints": {**PRIORITY["agent_hints"], "speculative_prefill": True}},
}


def flood(server: Server, over: threading.Event) -> int:
    served = 0
    while not over.is_set():
        server.call(
            "POST", "/v1/completions", {"prompt": random.choices(PROMPT_TOKENS, k=FLOOD_TOKENS), "max_tokens": 2}
        )
        served += 1
    return served


def converse(server: Server, nvext: dict[str, Any], turns: int) -> tuple[list[float], float]:
    """Returns each turn's seconds to its first token, and the share of the prompts that was cached."""
    words = random.Random(1)
    messages: list[dict[str, str]] = []
    waits: list[float] = []
    prompt_tokens = cached_tokens = 0
    for turn in range(turns):
        time.sleep(TOOL_SECONDS)
        text = " ".join(words.choices(STORY.split(), k=TURN_WORDS if turn else OPENING_WORDS))
        messages.append({"role": "user", "content": text})
        body = {"messages": messages, "max_tokens": REPLY_TOKENS, "temperature": 0, "ignore_eos": True, "nvext": nvext}
        started, reply = time.perf_counter(), ""
        for event in server.stream("/v1/chat/completions", {**body, "stream_options": {"include_usage": True}}):
            reply += "".join(choice["delta"].get("content") or "" for choice in event["choices"])
            if reply and len(waits) == turn:
                waits.append(time.perf_counter() - started)
            if usage := event.get("usage"):
                prompt_tokens += usage["prompt_tokens"]
                cached_tokens += usage["prompt_tokens_details"]["cached_tokens"]
        messages.append({"role": "assistant", "content": reply})
    return waits, cached_tokens / prompt_tokens


def measure(nvext: dict[str, Any], turns: int) -> dict[str, float]:
    over = threading.Event()
    with Server(GRAPH, *SIZES) as server, ThreadPoolExecutor(FLOOD_CLIENTS) as pool:
        started = time.perf_counter()
        clients = [pool.submit(flood, server, over) for _ in range(FLOOD_CLIENTS)]
        try:
            waits, cached = converse(server, nvext, turns)
        finally:
            over.set()
        rate = sum(client.result() for client in clients) / (time.perf_counter() - started)
    return {"median_ttft_ms": statistics.median(waits) * 1000, "cached_share": cached, "flood_per_second": rate}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--turns", type=int, default=7)
    parser.add_argument("--hints", nargs="+", choices=[name for name in HINTS if name != "none"], default=["all"])
    parser.add_argument("--json", action="store_true")
    options = parser.parse_args()
    rows: dict[str, dict[str, float]] = {}
    for name in ["none", *options.hints]:
        row = rows[name] = measure(HINTS[name], options.turns)
        row["ratio"] = rows["none"]["median_ttft_ms"] / row["median_ttft_ms"]
        say(
            f"{name:9} median TTFT {row['median_ttft_ms']:6.0f} ms  {row['ratio']:5.1f}x lower  "
            f"cached {row['cached_share']:4.0%}  flood {row['flood_per_second']:.2f} requests/s"
        )
    if options.json:
        print(json.dumps(rows))
    return 0


if __name__ == "__main__":
    run(main)
