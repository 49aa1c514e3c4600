"""The row of compare.py in which aiperf holds chats with each server."""

import json
import tempfile
from pathlib import Path

from common import ROOT, BenchmarkError, Comparison, Work, environment, output_of, say
from peer import LlamaCpp, Settings
from server import MODEL, Server, free_port

AIPERF_PACKAGE = "aiperf==0.13.0"
CLIENTS, TURNS, TURN_TOKENS, REPLY_TOKENS = 16, 4, 128, 32
KV_TOKENS = 1024 * CLIENTS
KV_TOKEN_BYTES = 23_040


def requests_per_second(port: int, seed: int) -> float:
    options = f"""profile --model {MODEL} --url http://127.0.0.1:{port} --endpoint-type chat --streaming --ui-type none
        --concurrency {CLIENTS} --conversation-num {CLIENTS} --conversation-turn-mean {TURNS}
        --synthetic-input-tokens-mean {TURN_TOKENS} --output-tokens-mean {REPLY_TOKENS} --random-seed {seed}
        --extra-inputs ignore_eos:true --extra-inputs temperature:0 --use-legacy-max-tokens --use-server-token-count
        --no-gpu-telemetry --no-server-metrics --workers-max 1 --record-processors 1"""
    with tempfile.TemporaryDirectory() as folder:
        output_of(environment("aiperf", AIPERF_PACKAGE) / "aiperf", *options.split(), "--artifact-dir", folder)
        report = json.loads(Path(folder, "profile_export_aiperf.json").read_text())
    done = report["request_count"]["avg"], report["output_sequence_length"]["avg"]
    if done != (CLIENTS * TURNS, REPLY_TOKENS):
        raise BenchmarkError(f"aiperf saw other work than was asked: {done[0]} replies of {done[1]} tokens")
    return float(report["request_throughput"]["avg"])


def compare(llama: LlamaCpp, threads: int, rounds: int) -> Comparison:
    def theirs(settings: Settings, seed: int) -> float:
        port = free_port()
        with llama.serve(settings, port, CLIENTS, KV_TOKENS):
            return requests_per_second(port, seed)

    def ours(seed: int) -> float:
        sizes = f"decode.threads={threads}", f"decode.kv_cache={KV_TOKENS * KV_TOKEN_BYTES // 1024}KiB"
        with Server(ROOT / "configs/aggregated.yaml", *sizes) as server:
            return requests_per_second(server.port, seed)

    # Most of this load is prompts.
    settings = llama.best_settings(Work("serving", 512, generates=False))
    say(f"Taking turns with llama-server at {' '.join(settings)}")
    own, other = map(list, zip(*((ours(seed), theirs(settings, seed)) for seed in range(rounds)), strict=True))
    title = f"{CLIENTS} chats of {TURNS} turns"
    return Comparison("serving", title, "requests/s", own, {f"llama-server {' '.join(settings)}": other})
