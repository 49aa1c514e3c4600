#!/usr/bin/env python3
"""What speculation and the gateway's cache of prompts gain, each in turns with a server that has it off."""

import inspect
import json
import random
import statistics
import textwrap
import time
from pydoc_data.topics import topics

from common import ROOT, BenchmarkError, cpu_seconds, run
from server import Server

ROUNDS, REPLY_TOKENS = 7, 200
CODE = inspect.getsource(textwrap.dedent) + inspect.getsource(textwrap.indent)
PROMPTS = {
    "copying": f"# The original:\n{CODE}\n# An exact copy:\n{CODE[:60]}",
    "free text": "The lighthouse keeper had a secret, and",
}
GRAPH = ROOT / "configs/aggregated.yaml"


def speculation(task: str) -> dict[str, float]:
    rates: dict[str, list[float]] = {"on": [], "off": []}
    with Server(GRAPH, "decode.speculate=true") as on, Server(GRAPH, "decode.speculate=false") as off:
        for seed in range(1 + ROUNDS):  # The first caches the prompt.
            body = {"prompt": PROMPTS[task], "max_tokens": REPLY_TOKENS, "ignore_eos": True, "seed": seed}
            texts = set()
            for name, server in {"on": on, "off": off}.items():
                began = time.perf_counter()
                reply = server.call("POST", "/v1/completions", {**body, "temperature": 0 if task == "copying" else 1})
                rates[name].append(REPLY_TOKENS / (time.perf_counter() - began))
                texts.add(reply["choices"][0]["text"])
            if len(texts) > 1:
                raise BenchmarkError(f"speculation has changed a reply: {texts}")
    return {f"tokens_per_s_{name}": statistics.median(each[1:]) for name, each in rates.items()}


def turn_cost(*settings: str) -> float:
    """CPU microseconds of the gateway's process for a turn that adds 10 words to 3,000 or more."""
    words = " ".join(topics.values()).split()
    draws, seconds, chats, turns = random.Random(1), 0.0, 20, 30
    with Server(GRAPH, "decode.engine=echo", "decode.placement=process", *settings) as server:
        for _ in range(chats):
            messages = []
            for turn in range(1 + turns):
                messages.append({"role": "user", "content": " ".join(draws.choices(words, k=10 if turn else 3000))})
                before = cpu_seconds(server.pid)
                server.call("POST", "/v1/chat/completions", {"messages": messages, "max_tokens": 1})
                seconds += cpu_seconds(server.pid) - before if turn else 0
    return 1e6 * seconds / (chats * turns)


def main() -> int:
    for task in PROMPTS:
        print(json.dumps({task: speculation(task)}), flush=True)
    on, off = zip(*((turn_cost(), turn_cost("gateway.prompt_cache=0")) for _ in range(3)), strict=True)
    print(json.dumps({"prompt_cache": {"us_on": statistics.median(on), "us_off": statistics.median(off)}}))
    return 0


if __name__ == "__main__":
    run(main)
