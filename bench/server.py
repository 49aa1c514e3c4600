"""Our side: the real server, driven over HTTP on loopback."""

import http.client
import json
import os
import random
import re
import socket
import subprocess
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, Self

from common import ROOT, USER_CACHE, BenchmarkError, Work

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
PROGRAM = ROOT / "build/dynamo-run"
PROMPT_TOKENS = range(100, 49000)  # Ordinary tokens of the model's vocabulary.
KV_CACHE_MIB = 512
START_LIMIT_SECONDS = 600  # The first start may download the model.


def model_folder() -> Path:
    """Where the server keeps the model, once it has run."""
    home = Path(os.environ.get("HF_HOME") or USER_CACHE / "huggingface")
    repository = Path(os.environ.get("HF_HUB_CACHE") or home / "hub") / f"models--{MODEL.replace('/', '--')}"
    return repository / "snapshots" / (repository / "refs/main").read_text().strip()


def free_port() -> int:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return int(probe.getsockname()[1])


class Server:
    """configs/aggregated.yaml, running for the length of a `with` block."""

    def __init__(self, threads: int) -> None:
        if not PROGRAM.exists():
            raise BenchmarkError(f"{PROGRAM} is missing; build it with `scripts/run.sh --version`")
        self._port = free_port()
        self._command = [str(PROGRAM), str(ROOT / "configs/aggregated.yaml"), "--model", MODEL]
        self._command += ["--http-port", str(self._port), "--set", f"decode.threads={threads}"]
        self._command += ["--set", f"decode.kv_cache={KV_CACHE_MIB}MiB"]

    def __enter__(self) -> Self:
        self._log = tempfile.TemporaryFile("w+", errors="replace")
        started = time.perf_counter()
        self._process = subprocess.Popen(self._command, stdin=subprocess.DEVNULL, stdout=self._log, stderr=self._log)
        try:
            while not self._healthy():
                if self._process.poll() is not None or time.perf_counter() - started > START_LIMIT_SECONDS:
                    self._log.seek(0)
                    raise BenchmarkError(f"the server did not become ready:\n{self._log.read()[-2000:]}")
                time.sleep(0.01)
        except BaseException:
            self.__exit__()
            raise
        self.ready_seconds = time.perf_counter() - started
        return self

    def __exit__(self, *_: object) -> None:
        self._process.terminate()
        try:
            self._process.wait(30)
        except subprocess.TimeoutExpired:
            self._process.kill()
            self._process.wait()
        self._log.close()

    def rates(self, work: Work, repetitions: int) -> list[float]:
        """Tokens per second of each repetition, after one that warms up, as llama-bench has."""
        prompt, generated = (1, work.tokens) if work.generates else (work.tokens, 1)
        return [work.tokens / self._complete(prompt, generated) for _ in range(1 + repetitions)][1:]

    def fill_kv_pool(self) -> None:
        """Sends fresh prompts, four at a time, until the pool has no room for another's blocks."""
        with ThreadPoolExecutor(4) as clients:
            for _ in range(100):
                nodes = self._call("GET", "/v1/graph")["nodes"]
                (kv,) = (node["replicas"][0]["kv"] for node in nodes if node["name"] == "decode")
                if kv["used_blocks"] + kv["cached_blocks"] >= 0.99 * kv["total_blocks"]:
                    return
                list(clients.map(lambda _: self._complete(1024, 1), range(4)))
        raise BenchmarkError("the KV pool never filled")

    def peak_resident_mib(self) -> float:
        (kib,) = re.findall(r"VmHWM:\s*(\d+) kB", Path(f"/proc/{self._process.pid}/status").read_text())
        return int(kib) / 1024

    def _complete(self, prompt_tokens: int, generated: int) -> float:
        """Returns the seconds taken. The prompt is random, so the prefix cache holds none of it."""
        prompt = random.choices(PROMPT_TOKENS, k=prompt_tokens)
        request = {"model": MODEL, "prompt": prompt, "max_tokens": generated, "temperature": 0, "ignore_eos": True}
        started = time.perf_counter()
        usage = self._call("POST", "/v1/completions", json.dumps(request))["usage"]
        seconds = time.perf_counter() - started
        cached = (usage.get("prompt_tokens_details") or {}).get("cached_tokens", 0)
        if (usage["prompt_tokens"], usage["completion_tokens"], cached) != (prompt_tokens, generated, 0):
            raise BenchmarkError(f"the server did other work than was asked: {usage}")
        return seconds

    def _healthy(self) -> bool:
        try:
            self._call("GET", "/health")
        except (OSError, BenchmarkError):
            return False
        return True

    def _call(self, method: str, path: str, body: str | None = None) -> Any:
        connection = http.client.HTTPConnection("127.0.0.1", self._port, timeout=600)
        try:
            connection.request(method, path, body, {"Content-Type": "application/json"})
            response = connection.getresponse()
            text = response.read().decode()
        finally:
            connection.close()
        if response.status != 200:
            raise BenchmarkError(f"{path} answered {response.status}: {text}")
        return json.loads(text)
