#!/usr/bin/env python3
"""Runs outside tools against the real models: guidellm's load, and Schemathesis on /openapi.json.

compare.py runs aiperf.
"""

import argparse
import json
import subprocess
import tempfile
from pathlib import Path

from common import ROOT, BenchmarkError, environment, output_of, run
from server import MODEL, Server

REQUESTS = 12


def guidellm(folder: Path, options: argparse.Namespace) -> None:
    program = options.guidellm or environment("guidellm", "guidellm==0.8.1") / "guidellm"
    report = folder / "report.json"
    with Server(ROOT / "configs/aggregated.yaml") as server:
        words = f"""run --backend kind=openai_http,target=http://127.0.0.1:{server.port},model={MODEL}
            --profile kind=concurrent,streams=4 --constraint kind=max_requests,count={REQUESTS}
            --data kind=synthetic_text,prompt_tokens=64,output_tokens=16 --disable-console"""
        output_of(program, *words.split(), "--output", f"kind=json,path={report}")
    totals = json.loads(report.read_text())["benchmarks"][0]["metrics"]["request_totals"]
    if totals["successful"] != REQUESTS:
        raise BenchmarkError(f"guidellm has counted {totals}")
    print(f"guidellm: {totals}")


def schemathesis(folder: Path, options: argparse.Namespace) -> None:
    """The model takes no images, so no made-up URL is fetched. A PATCH would start any number of workers."""
    nodes = {
        "gateway": {"kind": "gateway"},
        "router": {"kind": "router"},
        "decode": {"kind": "decode", "engine": "sim", "sim_step": "0s", "sim_decode_rate": 10**9},
        "embed": {"kind": "encode", "model": "sentence-transformers/all-MiniLM-L6-v2"},
    }
    edges = ["gateway -> router -> decode", "gateway -> embed"]
    graph = folder / "graph.yaml"
    graph.write_text(json.dumps({"version": 1, "model": MODEL, "nodes": nodes, "edges": edges}))
    program = environment("schemathesis", "schemathesis==4.32.5") / "schemathesis"
    with Server(graph) as server:
        words = f"""run http://127.0.0.1:{server.port}/openapi.json --checks not_a_server_error --exclude-method PATCH
            --max-examples {options.examples} --phases examples,coverage,fuzzing --seed 1"""
        if subprocess.run([program, *words.split()], cwd=folder, check=False).returncode != 0:
            raise BenchmarkError(f"Schemathesis has found a fault. The log ends:\n{server.log()[-2000:]}")


def main() -> int:
    tools = {tool.__name__: tool for tool in (guidellm, schemathesis)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=tools, default=list(tools))
    parser.add_argument("--guidellm", type=Path, help="a copy to run; otherwise it is installed, with PyTorch")
    parser.add_argument("--examples", type=int, default=100, help="for each route (default: %(default)s)")
    options = parser.parse_args()
    for name in options.only:
        with tempfile.TemporaryDirectory() as folder:
            tools[name](Path(folder), options)
    return 0


if __name__ == "__main__":
    run(main)
