"""Runs clang-tidy in parallel, and remembers which translation units were clean.

A unit is checked again when its source, any header that it includes, its flags, .clang-tidy or the tool changes. Paths
are taken relative to the checkout, so all checkouts share the results in ~/.cache/dynamo/clang-tidy.
"""

import argparse
import contextlib
import functools
import hashlib
import json
import os
import shlex
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

TIDY = "clang-tidy-19"
SCAN_DEPS = "clang-scan-deps-19"
ROOT = Path(__file__).resolve().parent.parent
CACHE = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "dynamo" / "clang-tidy"
UNUSED_RESULT_LIFETIME_S = 30 * 24 * 3600
STARTED_AT = time.time()


@dataclass(frozen=True)
class Unit:
    source: Path
    arguments: list[str]
    # The source and all that it includes.
    inputs: frozenset[Path]


@functools.cache
def real_path(path: str) -> Path:
    return Path(path).resolve()


@functools.cache
def content_digest(path: Path) -> str:
    return hashlib.sha256(path.read_bytes()).hexdigest()


def read_units(build: Path, files: set[Path], jobs: int) -> list[Unit]:
    """The project's translation units that may bear on `files`."""
    has_headers = any(file.suffix != ".cpp" for file in files)
    entries = [
        entry
        for entry in json.loads((build / "compile_commands.json").read_text())
        if real_path(entry["file"]) in files or (has_headers and entry["file"].endswith(".cpp"))
    ]
    with tempfile.NamedTemporaryFile("w", suffix=".json") as database:
        json.dump(entries, database)
        database.flush()
        command = [SCAN_DEPS, f"-compilation-database={database.name}", "-format=experimental-full", "-j", str(jobs)]
        scan = subprocess.run(command, capture_output=True, text=True, check=False)
    if scan.returncode != 0:
        sys.exit(scan.stderr)
    inputs = {
        real_path(scanned["input-file"]): frozenset(map(real_path, scanned["file-deps"]))
        for unit in json.loads(scan.stdout)["translation-units"]
        for scanned in unit["commands"]
    }
    return [
        Unit(source := real_path(entry["file"]), shlex.split(entry["command"]), inputs[source]) for entry in entries
    ]


def select_units(units: list[Unit], files: set[Path]) -> list[Unit]:
    """The units of the sources among `files`, and for each header that those leave out, its smallest user."""
    selected = [unit for unit in units if unit.source in files]
    for file in sorted(files):
        if any(file in unit.inputs for unit in selected):
            continue
        if users := [unit for unit in units if file in unit.inputs]:
            selected.append(min(users, key=lambda unit: len(unit.inputs)))
        else:
            print(f"{file} is not part of the build, so clang-tidy does not see it")
    return selected


def clean_marker(unit: Unit, tool_version: str) -> Path:
    """The file whose presence says that exactly this input was clean."""
    configurations = {path for folder in unit.source.parents if (path := folder / ".clang-tidy").exists()}
    files = [f"{path} {content_digest(path)}" for path in unit.inputs | configurations | {real_path(__file__)}]
    relative_files = sorted(file.replace(str(ROOT), "") for file in files)
    relative_arguments = [argument.replace(str(ROOT), "") for argument in unit.arguments]
    return CACHE / hashlib.sha256(json.dumps([tool_version, relative_arguments, relative_files]).encode()).hexdigest()


def check(unit: Unit, build: Path, marker: Path) -> bool:
    command = [TIDY, "--quiet", f"-p={build}", str(unit.source)]
    result = subprocess.run(command, capture_output=True, text=True, errors="replace", check=False)
    if result.returncode != 0:
        print(result.stdout or f"{unit.source}: {result.stderr}", end="", flush=True)
        return False
    # A file that was saved meanwhile may not be the one that the marker stands for.
    if all(path.stat().st_mtime < STARTED_AT for path in unit.inputs):
        marker.touch()
    return True


def forget_unused_results() -> None:
    for marker in CACHE.iterdir():
        with contextlib.suppress(FileNotFoundError):
            if time.time() - marker.stat().st_mtime > UNUSED_RESULT_LIFETIME_S:
                marker.unlink()


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--jobs", type=int, default=1)
    parser.add_argument("build", type=real_path, help="the folder that holds compile_commands.json")
    parser.add_argument("files", type=real_path, nargs="+", help="sources and headers")
    options = parser.parse_args()

    files = set(options.files)
    units = select_units(read_units(options.build, files, options.jobs), files)
    version_text = subprocess.run([TIDY, "--version"], capture_output=True, text=True, check=True).stdout
    tool_version = version_text.partition("Host CPU")[0]
    CACHE.mkdir(parents=True, exist_ok=True)

    with ThreadPoolExecutor(options.jobs) as pool:
        checks = []
        # The largest first, so that no core idles at the end.
        for unit in sorted(units, key=lambda unit: -len(unit.inputs)):
            marker = clean_marker(unit, tool_version)
            if marker.exists():
                marker.touch()
            else:
                checks.append(pool.submit(check, unit, options.build, marker))
        print(f"checking {len(checks)} of {len(units)} translation units; the others are unchanged", flush=True)
        try:
            failures = sum(not future.result() for future in checks)
        finally:
            pool.shutdown(cancel_futures=True)
    forget_unused_results()
    return 1 if failures else 0


if __name__ == "__main__":
    sys.exit(main())
