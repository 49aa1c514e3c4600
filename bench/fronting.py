#!/usr/bin/env python3
"""Measures what the gateway, the router and a replica add to an external engine's time to first token.

The engine is the tests' stand-in for vLLM, whose constant time does not drown the difference.
"""

import argparse
import http.client
import json
import random
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

from common import ROOT, BenchmarkError, run
from server import MODEL, PROMPT_TOKENS, Server, free_port

TARGET_MS = 1.0
PROMPT_LENGTHS = (128, 1024, 4000)


def first_token_ms(connection: http.client.HTTPConnection, prompt: list[int]) -> float:
    body = json.dumps({"model": MODEL, "prompt": prompt, "max_tokens": 2, "stream": True}).encode()
    began = time.perf_counter()
    connection.request("POST", "/v1/completions", body)
    with connection.getresponse() as response:
        if response.status != 200 or not response.readline().startswith(b"data: {"):
            raise BenchmarkError(f"no token came: {response.read().decode()}")
        elapsed = time.perf_counter() - began
        response.read()
    return 1000 * elapsed


def compare(ports: dict[str, int], length: int, rounds: int) -> dict[str, Any]:
    connections = {side: http.client.HTTPConnection("127.0.0.1", port) for side, port in ports.items()}
    times: dict[str, list[float]] = {side: [] for side in ports}
    draws = random.Random(length)
    for _ in range(rounds):
        for side, connection in connections.items():
            times[side].append(first_token_ms(connection, draws.choices(PROMPT_TOKENS, k=length)))
    direct, fronted = (statistics.median(times[side]) for side in ("direct", "fronted"))
    return {"prompt_tokens": length, "direct_ms": direct, "fronted_ms": fronted, "added_ms": fronted - direct}


def measure(rounds: int) -> list[dict[str, Any]]:
    port = free_port()
    decode = {"kind": "decode", "engine": "vllm", "model": MODEL, "urls": f"127.0.0.1:{port}"}
    nodes = {"gateway": {"kind": "gateway"}, "router": {"kind": "router"}, "decode": decode}
    command = [sys.executable, str(ROOT / "tests/e2e/mock_engine.py"), "vllm", str(port)]
    with tempfile.TemporaryDirectory() as folder, subprocess.Popen(command, stdout=subprocess.DEVNULL) as engine:
        graph = Path(folder) / "graph.yaml"
        graph.write_text(json.dumps({"version": 1, "nodes": nodes, "edges": ["gateway -> router -> decode"]}))
        try:
            with Server(graph) as server:
                return [compare({"direct": port, "fronted": server.port}, n, rounds) for n in PROMPT_LENGTHS]
        finally:
            engine.kill()


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=500)
    parser.add_argument("--json", action="store_true")
    options = parser.parse_args()
    rows = measure(options.rounds)
    line = "{prompt_tokens:5} tokens: {direct_ms:.2f} ms direct, {fronted_ms:.2f} ms fronted, {added_ms:.2f} ms added"
    print(json.dumps(rows) if options.json else "\n".join(line.format(**row) for row in rows))
    return int(any(row["added_ms"] >= TARGET_MS for row in rows))


if __name__ == "__main__":
    run(main)
