"""The simulator, driven from its command line."""

import json
import os
import subprocess
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from common import ROOT, BenchmarkError
from server import PROGRAM

TRACES = Path(os.environ.get("DYNAMO_SHARED", ROOT.parent / "shared")) / "data/traces"


def as_flags(settings: Iterable[str]) -> list[str]:
    return [word for setting in settings for word in ("--set", setting)]


def tool(name: str, *words: object) -> dict[str, Any]:
    """What `dynamo-run NAME WORDS --json` prints."""
    if not PROGRAM.exists():
        raise BenchmarkError(f"{PROGRAM} is missing; build it with `scripts/run.sh --version`")
    done = subprocess.run([PROGRAM, name, *map(str, words), "--json"], capture_output=True, text=True, check=False)
    if done.returncode != 0:
        raise BenchmarkError(f"dynamo-run {name} has ended with {done.returncode}: {done.stderr.strip()[-2000:]}")
    result: dict[str, Any] = json.loads(done.stdout)
    return result
