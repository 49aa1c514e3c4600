#!/usr/bin/env python3
"""Compares the simulator with a live run of the real model: profiles the worker, then plays one trace on both."""

import argparse
import json
import math
import random
import statistics
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from common import ROOT, BenchmarkError, run, say
from server import MODEL, PROMPT_TOKENS, Server
from simulation import as_flags, tool

GRAPH = ROOT / "configs/aggregated.yaml"
TARGET = 0.15
PIECE_TOKENS = 64
PREFIXES = 4
PREFIX_PIECES = 4
SHARING = 0.6
MOST_CLIENTS = 128


@dataclass(frozen=True)
class Request:
    arrival: float
    pieces: list[int]
    input_tokens: int
    output_tokens: int

    def prompt(self) -> list[int]:
        tokens = [
            token for piece in self.pieces for token in random.Random(piece).choices(PROMPT_TOKENS, k=PIECE_TOKENS)
        ]
        return tokens[: self.input_tokens]

    def line(self) -> str:
        lengths = {"input_length": self.input_tokens, "output_length": self.output_tokens}
        return json.dumps(
            {"timestamp": self.arrival * 1000, **lengths, "hash_ids": self.pieces, "block_size": PIECE_TOKENS}
        )


@dataclass(frozen=True)
class Outcome:
    ttft_ms: float
    itl_ms: float
    seconds: float
    cached_tokens: int


def make_trace(costs: dict[str, float], load: float, seconds: float, seed: int) -> list[Request]:
    """Poisson arrivals, at the rate at which their tokens take `load` of the worker's time by its profile."""
    draw = random.Random(seed)
    trace: list[Request] = []
    arrival, next_piece = 0.0, PREFIXES * PREFIX_PIECES
    shapes = []
    for _ in range(10_000):
        shared = PREFIX_PIECES * PIECE_TOKENS if draw.random() < SHARING else 0
        own = min(max(round(draw.lognormvariate(math.log(150), 0.7)), 16), 1200)
        shapes.append((shared, own, min(max(round(draw.lognormvariate(math.log(100), 0.5)), 16), 400)))
    work = statistics.mean(
        own * (costs["prompt_token"] + costs.get("prompt_context", 0) * (shared + own / 2))
        + output * (costs["stream"] + costs.get("stream_context", 0) * (shared + own + output / 2))
        for shared, own, output in shapes
    )
    for shared, own, output in shapes:
        first = draw.randrange(PREFIXES) * PREFIX_PIECES
        fresh = range(next_piece, next_piece + math.ceil(own / PIECE_TOKENS))
        next_piece = fresh.stop
        trace.append(Request(arrival, [*range(first, first + shared // PIECE_TOKENS), *fresh], shared + own, output))
        arrival += draw.expovariate(load / work)
        if arrival > seconds:
            break
    return trace


def send(server: Server, prompt: list[int], output_tokens: int, due: float) -> Outcome:
    body = {
        "model": MODEL,
        "prompt": prompt,
        "max_tokens": output_tokens,
        "ignore_eos": True,
        "stream_options": {"include_usage": True},
    }
    times = []
    usage: dict[str, Any] = {}
    for event in server.stream("/v1/completions", body):
        if event["choices"]:
            times.append(time.perf_counter())
        usage = event.get("usage") or usage
    if (usage.get("prompt_tokens"), usage.get("completion_tokens")) != (len(prompt), output_tokens):
        raise BenchmarkError(f"asked for {len(prompt)} tokens in and {output_tokens} out, and got {usage}")
    return Outcome(
        ttft_ms=(times[0] - due) * 1000,
        itl_ms=(times[-1] - times[0]) * 1000 / (output_tokens - 1),
        seconds=times[-1] - due,
        cached_tokens=usage["prompt_tokens_details"]["cached_tokens"],
    )


def play_live(trace: list[Request], settings: list[str]) -> dict[str, float]:
    prompts = [request.prompt() for request in trace]
    with Server(GRAPH, *settings) as server, ThreadPoolExecutor(MOST_CLIENTS) as clients:
        send(server, list(PROMPT_TOKENS[:32]), 8, time.perf_counter())
        began, running = time.perf_counter(), []
        for request, prompt in zip(trace, prompts, strict=True):
            due = began + request.arrival
            time.sleep(max(due - time.perf_counter(), 0))
            running.append(clients.submit(send, server, prompt, request.output_tokens, due))
        outcomes = [each.result() for each in running]
        seconds = time.perf_counter() - began
    return {
        "ttft_ms": statistics.median(each.ttft_ms for each in outcomes),
        "itl_ms": statistics.median(each.itl_ms for each in outcomes),
        "hit_rate": sum(each.cached_tokens for each in outcomes) / sum(each.input_tokens for each in trace),
        "mean_in_flight": sum(each.seconds for each in outcomes) / seconds,
    }


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--profile-seconds", type=int, default=45)
    parser.add_argument("--seconds", type=float, default=90, help="the length of the trace")
    parser.add_argument("--load", type=float, default=0.4, help="the share of the worker's time that tokens take")
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--set", action="append", default=[], metavar="NODE.KEY=VALUE")
    parser.add_argument("--json", action="store_true")
    options = parser.parse_args()
    flags = as_flags(options.set)

    with tempfile.TemporaryDirectory() as folder:
        profile, trace_file = Path(folder, "profile.json"), Path(folder, "trace.jsonl")
        say("profiling the worker")
        fit = tool("profile", GRAPH, *flags, "--output", profile, "--duration", f"{options.profile_seconds}s")
        trace = make_trace(fit["profile"], options.load, options.seconds, options.seed)
        trace_file.write_text("".join(request.line() + "\n" for request in trace))
        say(f"playing {len(trace)} requests live")
        live = play_live(trace, options.set)
        result = tool("simulate", GRAPH, *flags, "--set", f"decode.profile={profile}", "--trace", trace_file)
    if result["served"] != len(trace):
        raise BenchmarkError(f"the simulation has served {result['served']} of {len(trace)} requests")
    simulated = {"ttft_ms": result["ttft_ms"]["p50"], "itl_ms": result["itl_ms"]["p50"], "hit_rate": result["hit_rate"]}
    errors = {key: simulated[key] / live[key] - 1 for key in ("ttft_ms", "itl_ms")}
    is_met = all(abs(error) <= TARGET for error in errors.values())

    if options.json:
        report = {"requests": len(trace), "live": live, "simulated": simulated, "errors": errors, "met": is_met}
        print(json.dumps({**report, "profile": fit["profile"], "fit_error": fit["median_error"]}, indent=2))
        return 0 if is_met else 1
    print(f"{fit['profile']['description']}, fitted with a median error of {fit['median_error']:.1%}")
    print(f"{len(trace)} requests in {options.seconds:.0f} s, {live['mean_in_flight']:.1f} in flight on average\n")
    print(f"{'':24}{'Live':>10}{'Simulated':>12}{'Error':>9}")
    for key, name in (("ttft_ms", "Median TTFT, ms"), ("itl_ms", "Median ITL, ms")):
        print(f"{name:24}{live[key]:10.1f}{simulated[key]:12.1f}{errors[key]:+9.1%}")
    print(f"{'Prompt tokens cached':24}{live['hit_rate']:10.1%}{simulated['hit_rate']:12.1%}")
    print(f"\nThe target of {TARGET:.0%} is {'met' if is_met else 'missed'}.")
    return 0 if is_met else 1


if __name__ == "__main__":
    run(main)
