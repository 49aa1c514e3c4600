#!/usr/bin/env python3
"""Compares routing policies by time to first token, on the real model with chats that overflow one worker's cache.

See docs/benchmarks.md.
"""

import argparse
import queue
import random
import statistics
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field

from common import ROOT, BenchmarkError, say
from server import MODEL, Server

WORKERS = 2
CLIENTS = 2
CHATS = 8
TURNS = 8
KV_CACHE = "128MiB"  # 5,824 tokens, where the chats come to about 9,000.
OPENING_WORDS = 500
TURN_WORDS = 40
REPLY_TOKENS = 24
MIN_GAIN = 2
WORDS = ["the", "river", "stone", "market", "green", "letter", "winter", "engine", "garden", "paper", "island"]


@dataclass
class Chat:
    draw: random.Random
    messages: list[dict[str, str]] = field(default_factory=list)


@dataclass(frozen=True)
class Turn:
    first_token_seconds: float
    prompt_tokens: int
    cached_tokens: int


def take_turn(server: Server, chat: Chat) -> Turn:
    words = chat.draw.choices(WORDS, k=TURN_WORDS if chat.messages else OPENING_WORDS)
    chat.messages.append({"role": "user", "content": " ".join(words)})
    body = {"model": MODEL, "messages": chat.messages, "max_tokens": REPLY_TOKENS, "temperature": 0}
    body |= {"ignore_eos": True, "stream_options": {"include_usage": True}}
    started = time.perf_counter()
    events = [(time.perf_counter(), event) for event in server.stream("/v1/chat/completions", body)]
    if "error" in events[-1][1]:
        raise BenchmarkError(events[-1][1]["error"]["message"])
    reply = "".join(choice["delta"].get("content") or "" for _, event in events for choice in event["choices"])
    chat.messages.append({"role": "assistant", "content": reply})
    usage = events[-1][1]["usage"]
    return Turn(events[0][0] - started, usage["prompt_tokens"], usage["prompt_tokens_details"]["cached_tokens"])


def measure(policy: str, seed: int, *, pulls: bool) -> list[Turn]:
    """Each client takes the next turn of a chat that is not under way. Chats come in a new order in each round."""
    order = random.Random(seed)
    idle: queue.PriorityQueue[tuple[float, int]] = queue.PriorityQueue()
    chats = [Chat(random.Random(seed * CHATS + index)) for index in range(CHATS)]
    places = [[turn + order.random() for turn in range(TURNS + 1)] for _ in chats]
    for index in range(CHATS):
        idle.put((places[index][0], index))

    def next_turn(_: int) -> Turn:
        index = idle.get()[1]
        try:
            return take_turn(server, chats[index])
        finally:
            idle.put((places[index][min(len(chats[index].messages) // 2, TURNS)], index))

    settings = [f"router.policy={policy}", f"decode.replicas={WORKERS}", f"decode.kv_cache={KV_CACHE}"]
    settings.append(f"decode.peer_pull={str(pulls).lower()}")
    with Server(ROOT / "configs/aggregated.yaml", *settings) as server, ThreadPoolExecutor(CLIENTS) as clients:
        return list(clients.map(next_turn, range(CHATS * TURNS)))


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--policies", nargs="*", default=["dynamo", "product"], help="beside round-robin and cost")
    parser.add_argument("--pulling", nargs="*", default=["cost"], help="policies to run with peer_pull too")
    parser.add_argument("--rounds", type=int, default=1)
    options = parser.parse_args()
    means = {}
    try:
        # A pull would hide a policy's misses, so the policies are compared without any.
        runs = [(policy, False) for policy in ["round-robin", "cost", *options.policies]]
        for policy, pulls in [*runs, *((policy, True) for policy in options.pulling)]:
            name = f"{policy} with pulls" if pulls else policy
            turns = [turn for seed in range(options.rounds) for turn in measure(policy, seed, pulls=pulls)]
            means[name] = statistics.mean(turn.first_token_seconds for turn in turns)
            hit_rate = sum(turn.cached_tokens for turn in turns) / sum(turn.prompt_tokens for turn in turns)
            print(
                f"{name:22} mean TTFT {1000 * means[name]:5.0f} ms, {hit_rate:.0%} of prompt tokens cached, "
                f"{means['round-robin'] / means[name]:.2f}x lower than round-robin",
                flush=True,
            )
    except BenchmarkError as error:
        say(str(error))
        return 1
    slowest = max(means["cost"], means.get("cost with pulls", 0))
    return 0 if means["round-robin"] >= MIN_GAIN * slowest else 1


if __name__ == "__main__":
    sys.exit(main())
