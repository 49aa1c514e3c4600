#!/usr/bin/env python3
"""Times image requests with and without the embedding cache, when half of the images are repeats.

See docs/benchmarks.md.
"""

import argparse
import base64
import random
import statistics
import struct
import time
import zlib
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

from common import ROOT, BenchmarkError, run, say
from server import Server

MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct"
SIDE = 256
LEAST_TTFT_GAIN = 0.3
LEAST_THROUGHPUT_GAIN = 0.25


@dataclass(frozen=True)
class Round:
    ttft: float
    throughput: float
    encoded: float  # The share of the images.


def picture_url(seed: int) -> str:
    def chunk(kind: bytes, content: bytes) -> bytes:
        return struct.pack(">I", len(content)) + kind + content + struct.pack(">I", zlib.crc32(kind + content))

    draw = random.Random(seed)
    rows = b"".join(b"\0" + draw.randbytes(3 * SIDE) for _ in range(SIDE))
    header = struct.pack(">IIBBBBB", SIDE, SIDE, 8, 2, 0, 0, 0)
    file = b"\x89PNG\r\n\x1a\n" + chunk(b"IHDR", header) + chunk(b"IDAT", zlib.compress(rows)) + chunk(b"IEND", b"")
    return "data:image/png;base64," + base64.b64encode(file).decode()


def draw_pictures(requests: int, seed: int) -> list[int]:
    """A random half show an image that an earlier request has shown."""
    draw = random.Random(seed)
    repeats = set(draw.sample(range(1, requests), requests // 2))
    shown: list[int] = []
    for index in range(requests):
        shown.append(draw.choice(sorted(set(shown))) if index in repeats else index)
    return shown


def ask(server: Server, number: int, url: str, output_tokens: int) -> tuple[float, int]:
    """The seconds to the first token, and the images encoded. Its own opening words keep it from any cached KV."""
    parts = [
        {"type": "text", "text": f"Request {number}. Describe this picture."},
        {"type": "image_url", "image_url": {"url": url}},
    ]
    body = {
        "model": MODEL,
        "messages": [{"role": "user", "content": parts}],
        "max_tokens": output_tokens,
        "ignore_eos": True,
        "nvext": {"extra_fields": ["timing"]},
    }
    encoding: dict[str, int] = {}
    sent, first = time.perf_counter(), 0.0
    for event in server.stream("/v1/chat/completions", body):
        if not first and any(choice["delta"].get("content") or choice["finish_reason"] for choice in event["choices"]):
            first = time.perf_counter()
        encoding = event.get("nvext", {}).get("timing", {}).get("encoding", encoding)
    if encoding.get("skipped_images") != 0:
        raise BenchmarkError(f"expected an image whose KV is not cached, and got {encoding}")
    return first - sent, encoding["encoded_images"]


def measure(options: argparse.Namespace, urls: list[str], *settings: str) -> Round:
    with Server(ROOT / "configs/epd.yaml", *options.set, *settings) as server:
        ask(server, -1, picture_url(-1000), 1)
        with ThreadPoolExecutor(options.clients) as clients:
            began = time.perf_counter()
            answers = list(clients.map(lambda each: ask(server, each[0], each[1], options.output), enumerate(urls)))
            seconds = time.perf_counter() - began
    ttfts, encoded = zip(*answers, strict=True)
    return Round(statistics.mean(ttfts), len(urls) / seconds, statistics.mean(encoded))


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--requests", type=int, default=16)
    parser.add_argument("--clients", type=int, default=2)
    parser.add_argument("--output", type=int, default=32, help="tokens in each answer")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--set", action="append", default=[], metavar="NODE.KEY=VALUE")
    options = parser.parse_args()
    if options.requests < 2 or min(options.clients, options.output, options.rounds) < 1:
        parser.error("it takes at least two requests, and one client, output token and round")

    sides = {"No cache": ["encode.embedding_cache=0"], "Cache": []}
    rounds: dict[str, list[Round]] = {name: [] for name in sides}
    for number in range(options.rounds):
        urls = [picture_url(picture) for picture in draw_pictures(options.requests, number)]
        for name in list(sides)[:: -1 if number % 2 else 1]:
            rounds[name].append(measure(options, urls, *sides[name]))
            say(f"  {name}: {rounds[name][-1]}")

    without, cached = (
        Round(*(statistics.mean(getattr(each, key) for each in side) for key in ("ttft", "throughput", "encoded")))
        for side in rounds.values()
    )
    print(f"{'':10}{'Mean TTFT, s':>14}{'Requests/s':>12}{'Encoded':>9}")
    for name, mean in zip(sides, (without, cached), strict=True):
        print(f"{name:10}{mean.ttft:14.2f}{mean.throughput:12.3f}{mean.encoded:9.0%}")
    ttft_gain, throughput_gain = 1 - cached.ttft / without.ttft, cached.throughput / without.throughput - 1
    print(f"The cache lowers mean TTFT by {ttft_gain:.0%} and raises throughput by {throughput_gain:.0%}.")
    return 0 if ttft_gain >= LEAST_TTFT_GAIN and throughput_gain >= LEAST_THROUGHPUT_GAIN else 1


if __name__ == "__main__":
    run(main)
