#!/usr/bin/env python3
"""Measures the graph around its workers: many streams, a soak, overhead, idling, and ten times the usual sizes."""

import argparse
import itertools
import json
import random
import statistics
import time
from collections.abc import Iterator
from typing import Any

from common import ROOT, BenchmarkError, cpu_seconds, run
from server import Server
from streams import WORDS, Stream, stream_all

Figures = dict[str, Any]


def graph(*keys: str) -> Server:
    """The gateway and the router are the main process."""
    roomy = "gateway.max_sequences=16384", "router.max_queue=16384", "decode.placement=process", "decode.max_batch=1024"
    return Server(ROOT / "configs/aggregated.yaml", *roomy, *(f"decode.{key}" for key in keys))


def chats(words: int, reply_tokens: int) -> Iterator[dict[str, Any]]:
    while True:
        turns = [" ".join(random.choices(WORDS, k=words // 4)) for _ in range(4)]
        yield {"messages": [{"role": "user", "content": turn} for turn in turns], "max_tokens": reply_tokens}


def stream(server: Server, bodies: Iterator[dict[str, Any]], count: int, at_once: int) -> list[Stream]:
    ended: list[Stream] = []
    stream_all(server.port, "/v1/chat/completions", itertools.islice(bodies, count), at_once, ended.append)
    return ended


def many_streams(_: argparse.Namespace) -> Figures:
    count, reply_tokens = 10_000, 40
    keys = "engine=sim", "replicas=10", "sim_step=250ms", "sim_prefill_rate=100000000", "sim_decode_rate=1000000"
    with graph(*keys, "sim_kv_tokens=500000", "prefill_chunk=8192") as server:
        ends: list[tuple[float, Stream]] = []
        bodies = itertools.islice(chats(32, reply_tokens), count)
        stream_all(server.port, "/v1/chat/completions", bodies, count, lambda s: ends.append((time.perf_counter(), s)))
        if any(each.usage()["completion_tokens"] != reply_tokens for _, each in ends):
            raise BenchmarkError("a stream has lost tokens")
        together = sum(each.first_event < ends[0][0] for _, each in ends)
        return {"streaming_at_once": together, "peak_mib": server.memory_mib("VmHWM")}


def soak(options: argparse.Namespace) -> Figures:
    keys = "engine=sim", "replicas=2", "sim_step=50ms", "sim_prefill_rate=1000000", "sim_kv_tokens=100000"
    with graph(*keys) as server:
        began = time.monotonic()
        samples: list[float] = []
        ended = itertools.count()

        def note(_: Stream) -> None:
            next(ended)
            if time.monotonic() - began > (len(samples) + 1) * options.soak_seconds / 10:
                samples.append(round(server.memory_mib("RssAnon"), 1))  # The kernel may drop the rest at any time.

        bodies = itertools.takewhile(lambda _: len(samples) < 10, chats(120, 20))
        stream_all(server.port, "/v1/chat/completions", bodies, 128, note)
        return {"seconds": options.soak_seconds, "requests": next(ended), "mib": samples}


def overhead(_: argparse.Namespace) -> Figures:
    """An echo worker takes no time, so all of the wait is the graph's and the client's."""
    with graph("engine=echo") as server:
        waits = [each.first_event - each.began for each in stream(server, chats(128, 1), 2000, 1)]
    with Server(ROOT / "configs/disaggregated.yaml") as server:
        pids = {server.pid, *(replica["pid"] for replica in server.replicas())}
        time.sleep(2)
        before, seconds = sum(map(cpu_seconds, pids)), 10
        time.sleep(seconds)
        idle = (sum(map(cpu_seconds, pids)) - before) / seconds
    return {"median_ttft_ms": 1000 * statistics.median(waits), "idle_percent_of_core": 100 * idle}


def cost(words: int, streams: int, workers: int) -> tuple[float, float]:
    """CPU microseconds for a request, and MiB at the peak, of the main process."""
    count = 3000 if words < 1000 else 600
    with graph(
        "engine=echo", f"replicas={workers}", "kv_cache=512MiB" if words > 1000 else "kv_cache=256MiB"
    ) as server:
        before = cpu_seconds(server.pid)
        stream(server, chats(words, 16), count, streams)
        return 1e6 * (cpu_seconds(server.pid) - before) / count, server.memory_mib("VmHWM")


def ten_times(_: argparse.Namespace) -> Figures:
    sizes = {"usual": (600, 32, 4), "prompt": (6000, 32, 4), "streams": (600, 320, 4), "workers": (600, 32, 40)}
    return {name: dict(zip(("us_per_request", "peak_mib"), cost(*size), strict=True)) for name, size in sizes.items()}


def main() -> int:
    parts = {part.__name__: part for part in (many_streams, overhead, ten_times, soak)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=parts, default=list(parts))
    parser.add_argument("--soak-seconds", type=float, default=600)
    options = parser.parse_args()
    for name in options.only:
        print(json.dumps({name: parts[name](options)}), flush=True)
    return 0


if __name__ == "__main__":
    run(main)
