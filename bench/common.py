"""What both sides of a comparison share."""

import os
import sys
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import NoReturn

ROOT = Path(__file__).resolve().parents[1]
USER_CACHE = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")


class BenchmarkError(Exception):
    """One sentence on why there is no result."""


@dataclass(frozen=True)
class Work:
    """One request from an empty context. Its rate is `tokens` over its time."""

    name: str
    tokens: int
    generates: bool  # Whether the tokens take a forward pass each, or are one prompt.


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
