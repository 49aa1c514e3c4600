"""What both sides of a comparison share."""

import os
import statistics
import subprocess
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NoReturn

ROOT = Path(__file__).resolve().parents[1]
BUILD = ROOT / os.environ.get("DYNAMO_BUILD", "build")
USER_CACHE = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
CACHE = USER_CACHE / "dynamo-bench"


class BenchmarkError(Exception):
    """One sentence on why there is no result."""


@dataclass(frozen=True)
class Work:
    """Requests from an empty context, all at once. Their rate is all their `tokens` over their time."""

    name: str
    tokens: int
    generates: bool  # Whether the tokens take a forward pass each, or are one prompt.
    streams: int = 1
    is_int8: bool = False


@dataclass(frozen=True)
class Comparison:
    """Rates that were taken in turns. The first of `peers` is the one that the target names."""

    key: str
    title: str
    unit: str
    ours: list[float]
    peers: dict[str, list[float]]
    limit: float | None = None  # What the hardware allows.

    def as_json(self) -> dict[str, Any]:
        ours = summary(self.ours)
        peers = {name: summary(rates) for name, rates in self.peers.items()}
        return {
            "key": self.key,
            "title": self.title,
            "unit": self.unit,
            "ours": ours,
            "peers": peers,
            "ratio": ours["median"] / next(iter(peers.values()))["median"],
            "share_of_limit": self.limit and ours["median"] / self.limit,
        }


def summary(samples: list[float]) -> dict[str, float]:
    return {"median": statistics.median(samples), "min": min(samples), "max": max(samples)}


def output_of(*command: str | Path, env: dict[str, str] | None = None) -> str:
    result = subprocess.run(
        command, capture_output=True, text=True, errors="replace", env=os.environ | (env or {}), check=False
    )
    if result.returncode != 0:
        raise BenchmarkError(f"{' '.join(map(str, command))} failed:\n{(result.stdout + result.stderr)[-2000:]}")
    return result.stdout


def environment(name: str, *packages: str, alone: str = "") -> Path:
    """The programs of a Python environment that has these packages, and `alone` without what it needs."""
    programs = CACHE / name / "bin"
    record = CACHE / name / "packages.txt"
    if not record.exists() or record.read_text().split() != [*packages, *alone.split()]:
        say(f"Installing {' '.join(packages)} into {programs.parent}")
        output_of(sys.executable, "-m", "venv", programs.parent)
        output_of(programs / "pip", "install", "--no-compile", *packages)
        if alone:
            output_of(programs / "pip", "install", "--no-deps", alone)
        record.write_text(" ".join((*packages, alone)))
    return programs


def bench_program(name: str) -> Path:
    if not (program := BUILD / "bench" / name).exists():
        raise BenchmarkError(f"{program} is missing; build it with `cmake --preset release && ninja -C build {name}`")
    return program


def cpu_seconds(pid: int) -> float:
    """Of all its threads, the kernel's work for them included."""
    return time.clock_gettime((~pid << 3) | 2)  # What clock_getcpuclockid gives.


def say(message: str) -> None:
    print(message, file=sys.stderr, flush=True)


def run(main: Callable[[], int]) -> NoReturn:
    """Exits with what `main` returns, or with one line on why there is no result."""
    try:
        sys.exit(main())
    except BenchmarkError as error:
        sys.exit(f"{Path(sys.argv[0]).name}: {error}")


def cpu_info() -> dict[str, str]:
    first_cpu = Path("/proc/cpuinfo").read_text().split("\n\n")[0]
    return {key.strip(): value.strip() for key, _, value in (line.partition(":") for line in first_cpu.splitlines())}
