"""Joining sources for clang-tidy must neither hide a fault nor invent one."""

import json
import os
import re
import shutil
import subprocess
import sys

import pytest
from harness import ROOT, skip

CLEAN = '#include "shared.hpp"\nnamespace {\nint NAME() { return 1; }\n}\n'


@pytest.fixture
def lint(tmp_path):
    """Lints the files given, and returns the names of those at fault with their checks, and how many were read."""
    if shutil.which("clang-tidy-19") is None:
        skip("clang-tidy-19 is not installed")

    def run(files):
        for name, text in {"shared.hpp": "#pragma once\n", **files}.items():
            (tmp_path / name).write_text(text)
        sources = sorted(map(str, tmp_path.glob("*.cpp")))
        entries = [{"directory": str(tmp_path), "file": file, "command": f"c++ -o x.o -c {file}"} for file in sources]
        (tmp_path / "compile_commands.json").write_text(json.dumps(entries))
        command = [sys.executable, ROOT / "scripts/lint_tidy.py", tmp_path, *sources]
        env = {**os.environ, "XDG_CACHE_HOME": str(tmp_path / "cache")}
        result = subprocess.run(command, capture_output=True, text=True, env=env, check=False)
        faults = set(re.findall(r"^/\S*/(\S+?):\d+:\d+: error: .*\[([\w-]+)", result.stdout, re.MULTILINE))
        assert result.returncode == (1 if faults else 0), result.stdout + result.stderr
        return faults, int(re.search(r"checking (\d+)", result.stdout)[1])

    return run


def test_each_fault_is_laid_at_its_own_file_until_it_is_mended(lint):
    files = {
        "a.cpp": CLEAN.replace("NAME", "a"),
        "b.cpp": '#include "shared.hpp"\n#include "shared.hpp"\n',
        "c.cpp": "static int c() { return 1; }\n",
        "d.cpp": "double d(int x) { return 1.5 * (x / 2); }\n",
        "e.cpp": CLEAN.replace("NAME", "e"),
    }
    faults = {
        ("b.cpp", "readability-duplicate-include"),
        ("c.cpp", "misc-use-anonymous-namespace"),
        ("d.cpp", "bugprone-integer-division"),
    }
    assert lint(files) == (faults, 5)
    assert lint(files) == (faults, 3)


def test_a_headers_fault_is_found(lint):
    files = {f"{name}.cpp": CLEAN.replace("NAME", name) for name in "ab"}
    files["shared.hpp"] = "#pragma once\nint defined_here() { return 1; }\n"
    assert lint(files) == ({("shared.hpp", "misc-definitions-in-headers")}, 2)


def test_sources_that_clash_only_when_joined_are_clean(lint):
    files = {f"{name}.cpp": "namespace { int same = 0; }\n" for name in "abc"}
    assert lint(files) == (set(), 3)
    assert lint(files) == (set(), 0)
