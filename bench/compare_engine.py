"""The rows of compare.py that time one worker beside llama.cpp's forward pass."""

import json
from typing import Any

from common import Comparison, Work, bench_program, output_of, say, summary
from peer import LlamaCpp
from server import model_folder
from single_worker import KV_CACHE_MIB, SingleWorker

WORKS = (
    Work("prefill", 512, generates=False),
    Work("prefill", 4096, generates=False),
    Work("decode", 128, generates=True),
    Work("batched_decode", 128, generates=True, streams=16),
    Work("int8_prefill", 512, generates=False, is_int8=True),
    Work("int8_prefill", 4096, generates=False, is_int8=True),
    Work("int8_decode", 128, generates=True, is_int8=True),
)
WARM_STARTS = 5
MAX_OVERHEAD_MIB = 150


def highest_rate(work: Work, threads: int) -> float:
    """The tokens per second that this machine's arithmetic and memory allow, as they measure now."""
    config = json.loads((model_folder() / "config.json").read_text())
    hidden, layers = config["hidden_size"], config["num_hidden_layers"]
    kv_width = hidden * config["num_key_value_heads"] // config["num_attention_heads"]
    layer = hidden * (2 * hidden + 2 * kv_width + 3 * config["intermediate_size"])
    weights = layers * layer + hidden * config["vocab_size"]
    weight_bytes = weights * (1 if work.is_int8 else 2)
    machine = json.loads(output_of(bench_program("limits_bench"), str(threads), str(weight_bytes)))
    # A prompt needs no more of the last layer than its keys and values.
    multiplied, attending = (weights, layers) if work.generates else ((layers - 1) * layer, layers - 1)
    seconds = 2 * multiplied / machine["int8" if work.is_int8 else "float32"]
    seconds += 4 * attending * hidden * (work.tokens / 2) / machine["float32"]
    if work.generates:
        kv_bytes = 4 * layers * kv_width * (work.tokens / 2)
        seconds = max(seconds, (weight_bytes / work.streams + kv_bytes) / machine["bytes"])
    return float(1 / seconds)


def compare(work: Work, llama: LlamaCpp, threads: int, rounds: int) -> Comparison:
    settings = llama.best_settings(work)
    say(f"Taking turns with llama.cpp at {' '.join(settings)}")
    with SingleWorker(threads, f"decode.quantize={'int8' if work.is_int8 else 'none'}") as server:
        server.fill_kv_pool()  # The first touch of each page is slow, and a server that has been running is past that.
        turns = [(server.rate(work), llama.rate(work, settings), highest_rate(work, threads)) for _ in range(rounds)]
    ours, theirs, limits = map(list, zip(*turns, strict=True))
    title = f"{work.streams} x {work.tokens} tokens"
    peers = {f"llama.cpp {' '.join(settings)}": theirs}
    return Comparison(work.name, title, "tokens/s", ours, peers, summary(limits)["median"])


def footprint(threads: int) -> dict[str, Any]:
    def time_to_ready() -> float:
        with SingleWorker(threads) as started:
            return started.ready_seconds

    say("Timing the server's start, and filling its KV pool")
    with SingleWorker(threads) as server:
        server.fill_kv_pool()
        peak_mib = server.memory_mib("VmHWM")
    weights_mib = (model_folder() / "model.safetensors").stat().st_size / 2**20
    bound = weights_mib + KV_CACHE_MIB + MAX_OVERHEAD_MIB
    return {
        "memory_mib": {"peak": peak_mib, "weights": weights_mib, "kv_pool": KV_CACHE_MIB, "bound": bound},
        "ready_seconds": summary([time_to_ready() for _ in range(WARM_STARTS)]),
    }
