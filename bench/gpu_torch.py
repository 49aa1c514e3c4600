"""What `gpu_bench speed` times, in plain PyTorch: a Llama-8B-shaped model with random weights in bf16.

Attention is `scaled_dot_product_attention` on contiguous KV, and on a GPU each step is a CUDA graph.
"""

import argparse
import time
from collections.abc import Callable
from typing import Any

import torch

HEADS, KV_HEADS = 32, 8


class Model:
    def __init__(self, device: str, layers: int, hidden: int, inner: int, vocab: int) -> None:
        def matrix(rows: int, columns: int) -> Any:
            return torch.randn(rows, columns, device=device, dtype=torch.bfloat16) * columns**-0.5

        self.device, self.head = device, hidden // HEADS
        qkv = (HEADS + 2 * KV_HEADS) * self.head
        shapes = [(qkv, hidden), (hidden, hidden), (2 * inner, hidden), (hidden, inner)]
        self.layers = [[matrix(*shape) for shape in shapes] for _ in range(layers)]
        self.table, self.output = matrix(vocab, hidden), matrix(vocab, hidden)
        self.scale = torch.ones(hidden, device=device, dtype=torch.bfloat16)

    def step(self, streams: int, first: int, end: int) -> Callable[[], Any]:
        """Each stream gains the tokens from `first` up to `end`."""
        functional = torch.nn.functional
        tokens = torch.randint(len(self.table), (streams, end - first), device=self.device)
        cache = self.table.new_zeros(len(self.layers), 2, streams, KV_HEADS, end, self.head)
        speeds = 500000 ** -(torch.arange(0, self.head, 2, device=self.device) / self.head)
        angles = torch.arange(first, end, device=self.device)[:, None] * speeds
        cosine, sine = angles.cos().bfloat16(), angles.sin().bfloat16()

        def norm(x: Any) -> Any:
            return functional.rms_norm(x, self.scale.shape, self.scale)

        def run() -> Any:
            x = self.table[tokens]
            for (qkv, output, gate_up, down), (keys, values) in zip(self.layers, cache, strict=True):
                heads = functional.linear(norm(x), qkv).unflatten(-1, (-1, self.head)).transpose(1, 2)
                a, b = heads[:, :-KV_HEADS].chunk(2, -1)
                turned = torch.cat([a * cosine - b * sine, b * cosine + a * sine], -1)
                keys[:, :, first:], values[:, :, first:] = turned[:, HEADS:], heads[:, -KV_HEADS:]
                attended = functional.scaled_dot_product_attention(
                    turned[:, :HEADS], keys, values, is_causal=first == 0, enable_gqa=True
                )
                x = x + functional.linear(attended.transpose(1, 2).flatten(2), output)
                gate, up = functional.linear(norm(x), gate_up).chunk(2, -1)
                x = x + functional.linear(functional.silu(gate) * up, down)
            return functional.linear(norm(x[:, -1]), self.output).argmax(-1)

        return run


def best_seconds(run: Callable[[], Any], steps: int, on_gpu: bool) -> float:
    run()
    if on_gpu:
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            run()
        run = graph.replay
    times = []
    for _ in range(3):
        began = time.perf_counter()
        for _ in range(steps):
            run()
        if on_gpu:
            torch.cuda.synchronize()
        times.append((time.perf_counter() - began) / steps)
    return min(times)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tiny", action="store_true", help="a tiny model on the CPU, to try this script")
    tiny = parser.parse_args().tiny
    model = Model("cpu", 1, 64, 64, 200) if tiny else Model("cuda", 32, 4096, 14336, 128256)
    context, batch = (16, 2) if tiny else (1024, 32)
    print(f"PyTorch {torch.__version__}")
    cases = {f"Prefill of {4 * context} tokens": (1, 0, 4 * context, 4)}
    cases |= {f"Decode step of {n} at a context of {context}": (n, context - 1, context, 50) for n in (1, batch)}
    with torch.inference_mode():
        for name, (streams, first, end, steps) in cases.items():
            print(f"{name:<48}{1000 * best_seconds(model.step(streams, first, end), steps, not tiny):>8.2f} ms")


if __name__ == "__main__":
    main()
