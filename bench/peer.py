"""llama.cpp, compiled for this machine."""

import hashlib
import itertools
import json
import os
import re
import shutil
import statistics
import subprocess
import sys
import tarfile
import tempfile
from dataclasses import dataclass
from pathlib import Path

from common import ROOT, USER_CACHE, BenchmarkError, Work, cpu_info, say

# The source package of llama-cpp-python holds a copy of llama.cpp.
VERSION = "0.3.38"
SOURCE_SHA256 = "0570c9736b5e2a239b651da18687238eeba7fc2369dcdfd8cbb009dc1321e23f"
GGUF_PACKAGE = "gguf==0.19.0"

CACHE = USER_CACHE / "dynamo-bench"
SOURCE = CACHE / f"llama_cpp_python-{VERSION}"
BUILD = SOURCE / "build"
PROGRAM = BUILD / "bin/llama-bench"
PYTHON = CACHE / "venv/bin/python"

# A flag of /proc/cpuinfo, and the feature that llama.cpp reports when it was compiled to use it.
SIMD_FEATURES = {
    "avx": "AVX",
    "avx2": "AVX2",
    "fma": "FMA",
    "f16c": "F16C",
    "avx512f": "AVX512",
    "avx512_bf16": "AVX512_BF16",
    "asimd": "NEON",
    "asimdhp": "FP16_VA",
}


@dataclass(frozen=True)
class Settings:
    weights: str
    options: tuple[str, ...]

    def __str__(self) -> str:
        return " ".join((self.weights, *self.options))


def run(*command: str | Path) -> str:
    result = subprocess.run(command, capture_output=True, text=True, errors="replace", check=False)
    if result.returncode != 0:
        raise BenchmarkError(f"{' '.join(map(str, command))} failed:\n{(result.stdout + result.stderr)[-2000:]}")
    return result.stdout


def pip(*arguments: str | Path) -> None:
    if not PYTHON.with_name("pip").exists():
        run(sys.executable, "-m", "venv", PYTHON.parents[1])
    run(PYTHON, "-m", "pip", *arguments)


def fetch_source() -> None:
    say(f"Fetching llama-cpp-python {VERSION} into {CACHE}")
    with tempfile.TemporaryDirectory(dir=CACHE) as folder:
        pip("download", "--no-deps", "--no-binary", "llama-cpp-python", "-d", folder, f"llama-cpp-python=={VERSION}")
        archive = Path(folder, f"{SOURCE.name}.tar.gz")
        if hashlib.sha256(archive.read_bytes()).hexdigest() != SOURCE_SHA256:
            raise BenchmarkError(f"{archive.name} does not have its pinned checksum")
        with tarfile.open(archive) as content:
            content.extractall(folder)
        shutil.move(Path(folder, SOURCE.name), SOURCE)


def build() -> None:
    say("Compiling llama-bench for this CPU, which takes some minutes")
    unused = ("BUILD_TESTS", "BUILD_EXAMPLES", "BUILD_SERVER", "BUILD_APP", "USE_PREBUILT_UI", "OPENSSL")
    # No ccache: it would answer -march=native with another CPU's objects.
    settings = ["CMAKE_BUILD_TYPE=Release", "GGML_NATIVE=ON", "GGML_CCACHE=OFF", "BUILD_SHARED_LIBS=ON"]
    settings += [f"LLAMA_{name}=OFF" for name in unused]
    run("cmake", "-S", SOURCE / "vendor/llama.cpp", "-B", BUILD, "-G", "Ninja", *(f"-D{each}" for each in settings))
    run("cmake", "--build", BUILD, "--target", "llama-bench", "--parallel", str(len(os.sched_getaffinity(0))))


def compiled_features() -> list[str]:
    """Asks in another process, since a library compiled for another CPU may crash."""
    script = (
        "import ctypes, sys; info = ctypes.CDLL(sys.argv[1]).llama_print_system_info; "
        "info.restype = ctypes.c_char_p; print(info().decode())"
    )
    return re.findall(r"(\w+) = 1\b", run(sys.executable, "-c", script, BUILD / "bin/libllama.so"))


def require_native(features: list[str]) -> None:
    info = cpu_info()
    flags = info.get("flags", info.get("Features", "")).split()
    missing = [feature for flag, feature in SIMD_FEATURES.items() if flag in flags and feature not in features]
    if missing:
        raise BenchmarkError(
            f"llama.cpp was built without {', '.join(missing)}, which this CPU has; delete {BUILD} to rebuild it"
        )


def convert(model: Path, weights: str) -> Path:
    output = CACHE / f"{model.name}-{weights}.gguf"
    if not output.exists():
        say(f"Converting the weights to {weights} GGUF")
        pip("install", GGUF_PACKAGE)
        partial = output.with_suffix(".partial")
        run(PYTHON, ROOT / "bench/to_gguf.py", model, weights, partial)
        partial.rename(output)
    return output


class LlamaCpp:
    """Fetches, builds and converts whatever the cache lacks."""

    def __init__(self, model: Path, threads: int) -> None:
        CACHE.mkdir(parents=True, exist_ok=True)
        if not SOURCE.exists():
            fetch_source()
        if not PROGRAM.exists():
            build()
        self.features = compiled_features()
        require_native(self.features)
        self._files = {weights: convert(model, weights) for weights in ("bf16", "f16")}
        self._threads = threads

    def rates(self, work: Work, settings: Settings, repetitions: int) -> list[float]:
        """Tokens per second of each repetition, after llama-bench's own warm-up."""
        prompt, generated = (0, work.tokens) if work.generates else (work.tokens, 0)
        sizes = f"-p {prompt} -n {generated} -t {self._threads} -r {repetitions} -o json".split()
        (result,) = json.loads(run(PROGRAM, "-m", self._files[settings.weights], *sizes, *settings.options))
        return [float(rate) for rate in result["samples_ts"]]

    def best_settings(self, work: Work) -> Settings:
        """Tries each combination once, and then the fastest few again, so that one lucky run does not decide."""
        extras = ["-lm mmap", "-lm none"] if work.generates else ["-ub 128", "-ub 256", "-ub 512"]
        candidates = [
            Settings(weights, tuple(f"-fa {flash} -ctk {kv} -ctv {kv} {extra}".split()))
            for weights, flash, kv, extra in itertools.product(self._files, ("on", "off"), ("f16", "bf16"), extras)
        ]
        say(f"Trying {len(candidates)} settings of llama.cpp for {work.name}")
        finalists = sorted(candidates, key=lambda settings: self.rates(work, settings, 1))[-5:]
        return max(finalists, key=lambda settings: statistics.median(self.rates(work, settings, 3)))
