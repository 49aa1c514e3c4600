"""Runs clang-tidy in parallel, and remembers which translation units were clean.

A unit is checked again when its source, any header that it includes, its flags, .clang-tidy or the tool changes. Paths
are taken relative to the checkout, so all checkouts share the results in ~/.cache/dynamo/clang-tidy.

Sources are checked many at a time, as source_groups.py joins them. One that draws a complaint there is checked again by
itself, and only that verdict counts.
"""

import argparse
import contextlib
import functools
import hashlib
import json
import os
import re
import shlex
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from source_groups import JoinedSource, Unit, line_count, make_groups

TIDY = "clang-tidy-19"
SCAN_DEPS = "clang-scan-deps-19"
ROOT = Path(__file__).resolve().parent.parent
CACHE = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "dynamo" / "clang-tidy"
UNUSED_RESULT_LIFETIME_S = 30 * 24 * 3600
STARTED_AT = time.time()
SETTINGS = ROOT / ".clang-tidy"
DRIVER = {ROOT / "scripts/lint_tidy.py", ROOT / "scripts/source_groups.py"}
COMPLAINT = re.compile(r"^(.+?):(\d+):\d+: (?:fatal )?error: ", re.MULTILINE)
# What cmake/cold_build.cmake adds, and the sanitizers, whose headers clang may lack.
IDLE_FLAGS = re.compile(r" (-Wno-subobject-linkage|-f(no-)?sanitize\S*|--param=\S*)")
JOINED_SOURCE = re.compile(r'^#include "(.+)"$', re.MULTILINE)
# The kernels are checked as the tests compile them, for the CPU.
SOURCE_SUFFIXES = (".cpp", ".cu")
COMPILE_ERROR = "[clang-diagnostic-error]"


@functools.cache
def real_path(path: str) -> Path:
    return Path(path).resolve()


@functools.cache
def content_digest(path: Path) -> str:
    return hashlib.sha256(path.read_bytes()).hexdigest()


def flags_of(command: str) -> tuple[str, ...]:
    """CMake writes "COMPILER FLAG... -o OBJECT -c SOURCE"."""
    return tuple(shlex.split(command)[1:-4])


def sources_in(file: str) -> list[str]:
    return JOINED_SOURCE.findall(Path(file).read_text()) if Path(file).parent.name == "Unity" else [file]


def read_units(build: Path, files: set[Path], jobs: int) -> list[Unit]:
    """The project's translation units that may bear on `files`."""
    has_headers = any(file.suffix not in SOURCE_SUFFIXES for file in files)
    entries = [
        entry | {"file": source, "command": IDLE_FLAGS.sub("", entry["command"]).replace(entry["file"], source)}
        for entry in json.loads((build / "compile_commands.json").read_text())
        for source in sources_in(entry["file"])
        if real_path(source) in files or (has_headers and source.endswith(SOURCE_SUFFIXES))
    ]
    # A source that two targets share is checked once.
    entries = list({real_path(entry["file"]): entry for entry in entries}.values())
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
        Unit(source := real_path(entry["file"]), flags_of(entry["command"]), Path(entry["directory"]), inputs[source])
        for entry in entries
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


@functools.cache
def tool_version() -> str:
    text = subprocess.run([TIDY, "--version"], capture_output=True, text=True, check=True).stdout
    return text.partition("Host CPU")[0]


def clean_marker(unit: Unit) -> Path:
    """The file whose presence says that exactly this input was clean."""
    files = [f"{path} {content_digest(path)}" for path in unit.inputs | DRIVER | {SETTINGS}]
    relative_files = sorted(file.replace(str(ROOT), "") for file in files)
    relative_flags = [flag.replace(str(ROOT), "") for flag in unit.flags]
    return CACHE / hashlib.sha256(json.dumps([tool_version(), relative_flags, relative_files]).encode()).hexdigest()


def remember_clean(units: Sequence[Unit]) -> None:
    for unit in units:
        # A file that was saved meanwhile may not be the one that the marker stands for.
        if all(path.stat().st_mtime < STARTED_AT for path in unit.inputs):
            clean_marker(unit).touch()


def run_tidy(source: Path, like: Unit, *more_flags: str) -> str:
    """What is wrong with `source`, or nothing."""
    command = [TIDY, "--quiet", f"--config-file={SETTINGS}", str(source), "--", *like.flags, *more_flags]
    result = subprocess.run(command, cwd=like.folder, capture_output=True, text=True, errors="replace", check=False)
    return "" if result.returncode == 0 else result.stdout or f"{source}: {result.stderr}\n"


def check_alone(unit: Unit) -> bool:
    if report := run_tidy(unit.source, unit):
        print(report, end="", flush=True)
        return False
    remember_clean([unit])
    return True


def check(units: Sequence[Unit]) -> bool:
    if len(units) < 2:
        return all(map(check_alone, units))
    joined = JoinedSource(units)
    with tempfile.NamedTemporaryFile("w", suffix=".cpp") as file:
        file.write(joined.text)
        file.flush()
        own_folders = sorted({f"-iquote{unit.source.parent}" for unit in units})
        report = run_tidy(Path(file.name), units[0], "-ferror-limit=0", *own_folders)
    places = COMPLAINT.findall(report)
    suspects = {joined.unit_at(int(line)) for path, line in places if path == file.name}
    others = [unit for unit in units if unit not in suspects]

    if report and not suspects:
        if places and COMPILE_ERROR not in report:  # The faults are the headers' own.
            print(report, end="", flush=True)
            return False
        parts = [units[: len(units) // 2], units[len(units) // 2 :]]
    else:
        parts = [[unit] for unit in units if unit in suspects]
        if COMPILE_ERROR in report or any(path != file.name for path, _ in places):
            parts.append(others)
        else:
            remember_clean(others)
    verdicts = [check(part) for part in parts]
    if report and all(verdicts):
        print(f"only when joined with others, which costs time: {report.splitlines()[0]}", flush=True)
    return all(verdicts)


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
    CACHE.mkdir(parents=True, exist_ok=True)
    changed = []
    for unit in units:
        if (marker := clean_marker(unit)).exists():
            marker.touch()
        else:
            changed.append(unit)
    print(f"checking {len(changed)} of {len(units)} translation units; the others are unchanged", flush=True)

    with ThreadPoolExecutor(options.jobs) as pool:
        # The largest first, so that no core idles at the end.
        checks = [pool.submit(check, group) for group in sorted(make_groups(changed), key=line_count, reverse=True)]
        try:
            failures = sum(not future.result() for future in checks)
        finally:
            pool.shutdown(cancel_futures=True)
    forget_unused_results()
    return 1 if failures else 0


if __name__ == "__main__":
    sys.exit(main())
