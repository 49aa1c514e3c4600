#!/usr/bin/env python3
"""Times the vision tower and connector against PyTorch's on this CPU, from pixel values to embeddings.

All sides stay loaded and take turns. PyTorch runs in each of its settings, and the fastest is the one to beat.
"""

import argparse
import os
import statistics
import subprocess
import sys
import time
from contextlib import ExitStack
from pathlib import Path

from common import ROOT, USER_CACHE, BenchmarkError, cpu_info, run, say

VENV = USER_CACHE / "dynamo-bench/torch-venv"

# Otherwise glibc hands PyTorch's large tensors back to the kernel, and each layer pays for their pages again.
KEEP_MEMORY = {"MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": str(1 << 32)}


class Side:
    """A process that answers each line with the seconds of one run."""

    def __init__(self, stack: ExitStack, command: list[str | Path], variables: dict[str, str]) -> None:
        self.process = stack.enter_context(
            subprocess.Popen(
                command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True, env=os.environ | variables
            )
        )
        self.name = self.read()
        self.seconds: list[float] = []

    def read(self) -> str:
        assert self.process.stdout
        line: str = self.process.stdout.readline().strip()
        if not line:
            raise BenchmarkError(f"{self.process.args!r} ended with status {self.process.wait()}")
        return line

    def measure(self, cpu_time: bool) -> None:
        assert self.process.stdin
        time.sleep(0.2)  # The side before has stopped polling by then.
        print(file=self.process.stdin, flush=True)
        self.seconds.append(float(self.read().split()[cpu_time]))

    def median(self) -> float:
        return statistics.median(self.seconds)


def install_torch() -> Path:
    python = VENV / "bin/python"
    say(f"Checking PyTorch in {VENV}")
    steps: list[list[str | Path]] = [
        [sys.executable, "-m", "venv", VENV],
        [python, "-m", "pip", "install", "-q", "-r", ROOT / "scripts/requirements/expected.txt"],
    ]
    if any(subprocess.run(step, check=False).returncode != 0 for step in steps):
        raise BenchmarkError(f"cannot install PyTorch in {VENV}; --python names an interpreter that has it")
    return python


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolVLM-256M-Instruct", help="a SmolVLM or Idefics3 model")
    parser.add_argument("--threads", type=int, default=len(os.sched_getaffinity(0)))
    parser.add_argument("--tiles", type=int, default=2, help="in each run")
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--build", type=Path, default=ROOT / "build")
    parser.add_argument("--python", type=Path, help="an interpreter with torch and transformers")
    parser.add_argument("--compile", action="store_true", help="also try torch.compile, which takes minutes to start")
    parser.add_argument("--cpu-time", action="store_true", help="for one thread on a busy machine")
    arguments = parser.parse_args()
    if min(arguments.threads, arguments.tiles, arguments.rounds) < 1:
        parser.error("--threads, --tiles and --rounds must be at least 1")
    return arguments


def main() -> int:
    arguments = parse_arguments()
    program = arguments.build / "bench/vision_bench"
    if not program.exists():
        raise BenchmarkError(f"{program} is missing; build it with: ninja -C {arguments.build} vision_bench")
    python = arguments.python or install_torch()
    work = [arguments.model, str(arguments.threads), str(arguments.tiles)]
    # Without the instruction, PyTorch's bf16 is far slower than its float32.
    fastest = "bf16" if {"avx512_bf16", "bf16"} & set(" ".join(cpu_info().values()).split()) else "f32"
    settings = [("f32", "eager"), *([("bf16", "eager")] if fastest == "bf16" else [])]
    settings += [(fastest, "batched")] if arguments.tiles > 1 else []
    settings += [(fastest, "compiled")] if arguments.compile else []

    with ExitStack() as stack:
        ours = Side(stack, [program, *work], {})
        theirs = [Side(stack, [python, ROOT / "bench/encoder_torch.py", *work, *one], KEEP_MEMORY) for one in settings]
        for turn in range(arguments.rounds):
            for side in [ours, *theirs][:: -1 if turn % 2 else 1]:
                side.measure(arguments.cpu_time)

    print(f"{cpu_info().get('model name', 'CPU')}, {arguments.threads} threads: ms for a tile, median (least to most)")
    for side in [ours, *theirs]:
        least, middle, most = (1e3 * s / arguments.tiles for s in (min(side.seconds), side.median(), max(side.seconds)))
        print(f"  {side.name:40} {middle:6.0f} ({least:.0f} to {most:.0f})")
    best = min(theirs, key=Side.median)
    print(f"Dynamo has {best.median() / ours.median():.2f} times the speed of {best.name}")
    return 0


if __name__ == "__main__":
    run(main)
