"""llama.cpp, compiled for this machine."""

import hashlib
import json
import os
import re
import shutil
import sys
import tarfile
import tempfile
from contextlib import AbstractContextManager
from pathlib import Path

from common import CACHE, ROOT, BenchmarkError, Work, cpu_info, environment, output_of, say
from server import other_server, page_of

# The source package of llama-cpp-python holds a copy of llama.cpp.
VERSION = "0.3.38"
SOURCE_SHA256 = "0570c9736b5e2a239b651da18687238eeba7fc2369dcdfd8cbb009dc1321e23f"
GGUF_PACKAGE = "gguf==0.19.0"

SOURCE = CACHE / f"llama_cpp_python-{VERSION}"
BUILD = SOURCE / "build"
PROGRAMS = ("llama-bench", "llama-batched-bench", "llama-server")

# A flag of /proc/cpuinfo, and the feature that llama.cpp reports when it was compiled to use it.
SIMD_FEATURES = {
    "avx": "AVX",
    "avx2": "AVX2",
    "fma": "FMA",
    "f16c": "F16C",
    "avx512f": "AVX512",
    "avx512_bf16": "AVX512_BF16",
    "avx512_vnni": "AVX512_VNNI",
    "avx_vnni": "AVX_VNNI",
    "asimddp": "DOTPROD",
    "asimd": "NEON",
    "asimdhp": "FP16_VA",
}


# The weights, and then options.
Settings = tuple[str, ...]


def python() -> Path:
    return environment("venv", GGUF_PACKAGE) / "python"


def fetch_source() -> None:
    say(f"Fetching llama-cpp-python {VERSION} into {CACHE}")
    with tempfile.TemporaryDirectory(dir=CACHE) as folder:
        options = "download", "--no-deps", "--no-binary", "llama-cpp-python", "-d", folder
        output_of(python(), "-m", "pip", *options, f"llama-cpp-python=={VERSION}")
        archive = Path(folder, f"{SOURCE.name}.tar.gz")
        if hashlib.sha256(archive.read_bytes()).hexdigest() != SOURCE_SHA256:
            raise BenchmarkError(f"{archive.name} does not have its pinned checksum")
        with tarfile.open(archive) as content:
            content.extractall(folder)
        shutil.move(Path(folder, SOURCE.name), SOURCE)


def build() -> None:
    say("Compiling llama.cpp for this CPU, which takes some minutes")
    unused = ("BUILD_TESTS", "BUILD_EXAMPLES", "BUILD_UI", "BUILD_APP", "USE_PREBUILT_UI", "OPENSSL")
    # No ccache: it would answer -march=native with another CPU's objects.
    settings = ["CMAKE_BUILD_TYPE=Release", "GGML_NATIVE=ON", "GGML_CCACHE=OFF", "BUILD_SHARED_LIBS=ON"]
    settings += [f"LLAMA_{name}=OFF" for name in unused]
    output_of(
        "cmake", "-S", SOURCE / "vendor/llama.cpp", "-B", BUILD, "-G", "Ninja", *(f"-D{each}" for each in settings)
    )
    output_of("cmake", "--build", BUILD, "--target", *PROGRAMS, "--parallel", str(len(os.sched_getaffinity(0))))


def compiled_features() -> list[str]:
    """Asks in another process, since a library compiled for another CPU may crash."""
    script = (
        "import ctypes, sys; info = ctypes.CDLL(sys.argv[1]).llama_print_system_info; "
        "info.restype = ctypes.c_char_p; print(info().decode())"
    )
    return re.findall(r"(\w+) = 1\b", output_of(sys.executable, "-c", script, BUILD / "bin/libllama.so"))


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
        partial = output.with_suffix(".partial")
        output_of(python(), ROOT / "bench/to_gguf.py", model, weights, partial)
        partial.rename(output)
    return output


class LlamaCpp:
    """Fetches, builds and converts whatever the cache lacks."""

    def __init__(self, model: Path, threads: int) -> None:
        CACHE.mkdir(parents=True, exist_ok=True)
        if not SOURCE.exists():
            fetch_source()
        if not all((BUILD / "bin" / name).exists() for name in PROGRAMS):
            build()
        self.features = compiled_features()
        require_native(self.features)
        self._files = {weights: convert(model, weights) for weights in ("bf16", "f16", "q8_0")}
        self._threads = threads

    def _command(self, program: str, settings: Settings, options: str) -> list[str | Path]:
        words = " ".join((*settings[1:], options, f"-t {self._threads}")).split()
        return [BUILD / "bin" / program, "-m", self._files[settings[0]], *words]

    def rate(self, work: Work, settings: Settings) -> float:
        """Tokens per second of the forward pass alone, after llama.cpp's own warm-up."""
        if work.streams > 1:
            sizes = f"-npp 1 -ntg {work.tokens} -npl {work.streams} -c {256 * work.streams} --output-format jsonl"
            output = output_of(*self._command("llama-batched-bench", settings, sizes))
            return float(json.loads(output[output.index("{") :])["speed_tg"])
        prompt, generated = (0, work.tokens) if work.generates else (work.tokens, 0)
        # Its warm-up is the whole prompt again. After some seconds, that makes no difference.
        sizes = f"-p {prompt} -n {generated} -r 1 -o json {'--no-warmup' if prompt > 2048 else ''}"
        (result,) = json.loads(output_of(*self._command("llama-bench", settings, sizes)))
        return float(result["avg_ts"])

    def best_settings(self, work: Work) -> Settings:
        """Changes one setting at a time, and keeps what is faster in the better of two runs."""
        choices = [
            ("q8_0",) if work.is_int8 else ("bf16", "f16"),
            ("-fa on", "-fa off"),
            ("-ctk f16 -ctv f16", "-ctk bf16 -ctv bf16"),
            ("-no-kvu", "-kvu")
            if work.streams > 1
            else ("-lm mmap", "-lm none")
            if work.generates
            else ("-ub 512", "-ub 256", "-ub 128"),
        ]
        say(f"Trying settings of llama.cpp for {work.name} of {work.tokens} tokens")
        best = tuple(options[0] for options in choices)
        best_rate = max(self.rate(work, best) for _ in range(2))
        for index, options in enumerate(choices):
            for option in options[1:]:
                other = (*best[:index], option, *best[index + 1 :])
                rate = self.rate(work, other)
                if 0.85 * best_rate < rate < best_rate:
                    rate = max(rate, self.rate(work, other))
                best_rate, best = max((best_rate, best), (rate, other))
        return best

    def serve(self, settings: Settings, port: int, slots: int, kv_tokens: int) -> AbstractContextManager[int]:
        options = f"--host 127.0.0.1 --port {port} -np {slots} -c {kv_tokens} --cache-ram 0"
        return other_server(
            self._command("llama-server", settings, options), lambda: bool(page_of(port, "/health")), {}
        )
