#!/usr/bin/env python3
"""Time to first token of a 2,000-token prompt on the real model: computed, and restored from each source."""

import argparse
import json
import os
import random
import statistics
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from common import ROOT, BenchmarkError, run, say
from server import PROMPT_TOKENS, Server

GRAPH = ROOT / "configs/tiered.yaml"
TOKENS = 2000
REUSABLE = (TOKENS - 1) // 16 * 16
# The pool holds one prompt, so prompts that are asked in turn are never on the device.
COMMON = ("decode.kv_cache=45MiB", "decode.eviction=lru", "decode.replicas=1", "decode.host_cache=0")

Prompts = list[list[int]]
Timings = tuple[str, list[float], list[float]]  # The source, then seconds computed and restored.


def time_to_first_token(server: Server, prompt: list[int], source: str | None, worker: int | None = None) -> float:
    """Stops the run unless the prompt came from `source`, or was computed if that is None."""
    nvext = {"extra_fields": ["cache"], "backend_instance_id": worker}
    started = time.perf_counter()
    reply = server.call("POST", "/v1/completions", {"prompt": prompt, "max_tokens": 1, "nvext": nvext})
    seconds = time.perf_counter() - started
    cache = reply["nvext"]["cache"]
    cached = reply["usage"]["prompt_tokens_details"]["cached_tokens"]
    if cached != (REUSABLE if source else 0) or (source and cache[f"{source}_tokens"] < 0.95 * REUSABLE):
        raise BenchmarkError(f"a prompt was to come from {source or 'nowhere'}, and came from {cache}")
    return seconds


def each(server: Server, prompts: Prompts, source: str | None, worker: int | None = None) -> list[float]:
    seconds = []
    for prompt in prompts:
        seconds.append(time_to_first_token(server, prompt, source, worker))
        time.sleep(0.5)  # The copies that follow a request are not the next one's.
    return seconds


def drop_from_page_cache(folder: Path) -> None:
    os.sync()
    for path in folder.rglob("*"):
        if path.is_file():
            with path.open("rb") as file:
                os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def measure(prompts: Prompts, folder: Path, object_url: str | None) -> Iterator[Timings]:
    with Server(GRAPH, *COMMON, "decode.disk_cache=0", "decode.host_cache=1GiB") as server:
        yield "host", each(server, prompts, None), each(server, prompts, "host")

    on_disk = (*COMMON, f"decode.disk_cache_dir={folder}")
    with Server(GRAPH, *on_disk) as server:
        computed = each(server, prompts, None)
    with Server(GRAPH, *on_disk) as server:
        yield "disk, in the page cache", computed, each(server, prompts, "disk")
    drop_from_page_cache(folder)
    with Server(GRAPH, *on_disk) as server:
        yield "disk, not in the page cache", computed, each(server, prompts, "disk")

    with Server(GRAPH, *COMMON, "decode.disk_cache=0", "decode.replicas=2") as server:
        while len(workers := [r["id"] for r in server.replicas("decode") if r["state"] == "ready"]) < 2:
            time.sleep(0.05)
        pairs = [(each(server, [p], None, workers[0])[0], each(server, [p], "peer", workers[1])[0]) for p in prompts]
        yield "peer", [pair[0] for pair in pairs], [pair[1] for pair in pairs]

    if object_url:
        in_bucket = (
            *COMMON,
            "decode.disk_cache=0",
            "decode.object_cache=4GiB",
            f"decode.object_cache_url={object_url}",
        )
        with Server(GRAPH, *in_bucket) as server:
            computed = each(server, prompts, None)
            time.sleep(2)
        with Server(GRAPH, *in_bucket) as server:
            yield "object store", computed, each(server, prompts, "object")


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--prompts", type=int, default=5, choices=range(2, 21), metavar="N")
    parser.add_argument("--folder", type=Path, help="where the disk tier goes; by default the temporary folder")
    parser.add_argument("--object-url", help="also measure this bucket, with the credentials in the environment")
    parser.add_argument("--json", action="store_true")
    options = parser.parse_args()
    prompts = [random.choices(PROMPT_TOKENS, k=TOKENS) for _ in range(options.prompts)]
    rows: dict[str, Any] = {}
    with tempfile.TemporaryDirectory(dir=options.folder) as folder:
        for source, computed, restored in measure(prompts, Path(folder), options.object_url):
            slow, fast = statistics.median(computed) * 1000, statistics.median(restored) * 1000
            rows[source] = {"computed_ms": slow, "restored_ms": fast, "ratio": slow / fast}
            spread = f"({min(restored) * 1000:.0f} to {max(restored) * 1000:.0f})"
            say(f"{source:28} computed {slow:6.0f} ms   restored {fast:5.0f} ms {spread:14} {slow / fast:5.1f}x")
    if options.json:
        print(json.dumps(rows))
    return 0


if __name__ == "__main__":
    run(main)
