#!/usr/bin/env python3
"""Measures how long a stream pauses when its worker is killed, frozen or drained (docs/benchmarks.md)."""

import argparse
import itertools
import random
import signal
import statistics
import sys
import threading
import time
from dataclasses import dataclass
from typing import Any

from common import ROOT, BenchmarkError, say
from server import MODEL, PROMPT_TOKENS, Server

CONTEXT_TOKENS = 200  # At the moment of the fault.
TOKENS_BEFORE = 10
TOKENS_AFTER = 60
HEARTBEAT_TIMEOUT_SECONDS = 3  # The default.
INTO_PREFILL_SECONDS = 0.1
BOUNDS = {signal.SIGKILL: 1, signal.SIGSTOP: HEARTBEAT_TIMEOUT_SECONDS + 1, signal.SIGTERM: 1}


@dataclass(frozen=True)
class Case:
    name: str
    graph: str
    node: str
    settings: tuple[str, ...] = ()


CASES = (
    Case("one of two workers", "aggregated", "decode", ("decode.placement=process", "decode.replicas=2")),
    Case("the only worker", "aggregated", "decode", ("decode.placement=process",)),
    Case("decode, disaggregated", "disaggregated", "decode"),
    Case("prefill, disaggregated", "disaggregated", "prefill"),
)


def settled(server: Server) -> None:
    while any(replica["state"] != "ready" for replica in server.replicas()):
        time.sleep(0.05)


def pause_seconds(server: Server, node: str, number: signal.Signals, draw: random.Random) -> float:
    """The longest wait for a token from the fault on. For a prefill worker, that is the wait for the first token."""
    in_prefill = node == "prefill"
    prompt = draw.choices(PROMPT_TOKENS, k=CONTEXT_TOKENS - (0 if in_prefill else TOKENS_BEFORE))
    body: dict[str, Any] = {"model": MODEL, "prompt": prompt, "max_tokens": TOKENS_BEFORE + TOKENS_AFTER}
    body |= {"seed": 1, "ignore_eos": True}
    times: list[float] = []

    def strike() -> None:
        for replica in server.replicas(node):
            if replica["active_requests"] and server.signal(replica["pid"], number):
                times.append(time.perf_counter())

    if in_prefill:
        threading.Timer(INTO_PREFILL_SECONDS, strike).start()
    text = ""
    for count, event in enumerate(server.stream("/v1/completions", body), 1):
        if "error" in event:
            raise BenchmarkError(event["error"]["message"])
        text += event["choices"][0]["text"]
        if times:
            times.append(time.perf_counter())
        elif count == TOKENS_BEFORE and not in_prefill:
            strike()
    if len(times) < 2:
        raise BenchmarkError("the fault missed the stream")
    settled(server)
    if text != server.call("POST", "/v1/completions", body)["choices"][0]["text"]:
        raise BenchmarkError("the stream differs from an undisturbed one")
    return max(later - earlier for earlier, later in itertools.pairwise(times))


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    rounds = parser.parse_args().rounds
    draw = random.Random(1)
    met = True
    try:
        for case, (number, bound) in itertools.product(CASES, BOUNDS.items()):
            pauses = []
            for _ in range(rounds):
                with Server(ROOT / f"configs/{case.graph}.yaml", *case.settings) as server:
                    pauses.append(pause_seconds(server, case.node, number, draw))
            met = met and max(pauses) < bound
            print(
                f"{case.name:24}{number.name:9}median {statistics.median(pauses):.2f} s, "
                f"longest {max(pauses):.2f} s (bound {bound} s)",
                flush=True,
            )
    except BenchmarkError as error:
        say(str(error))
        return 1
    return 0 if met else 1


if __name__ == "__main__":
    sys.exit(main())
