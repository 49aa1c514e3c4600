"""How to run vLLM and SGLang on a CPU from their released packages, which hold kernels for GPUs only."""

import contextlib
import json
import os
import shlex
import signal
import subprocess
import time
import urllib.request
from pathlib import Path

from harness import MODEL, PATIENCE_S, ROOT
from prometheus_client.parser import text_string_to_metric_families

BLOCK = 16
POOL_BLOCKS = 64
START_PATIENCE_S = 900
ENVIRONMENT = {
    "CUDA_VISIBLE_DEVICES": "",
    "HF_HUB_OFFLINE": "1",
    "OMP_NUM_THREADS": "1",
    "PYTHONPATH": str(Path(__file__).with_name("stand_ins")),
    "SGLANG_USE_CPU_ENGINE": "1",
    "TORCHDYNAMO_DISABLE": "1",
    "VLLM_CPU_OMP_THREADS_BIND": "nobind",
    "VLLM_HOST_IP": "127.0.0.1",
    "VLLM_NO_USAGE_STATS": "1",
    "VLLM_SERVER_DEV_MODE": "1",
    "VLLM_TARGET_DEVICE": "cpu",
}
# Each server runs one request at a time, so a reply shows that the requests before it are over.
CPU_FLAGS = {
    "vllm": f"""--worker-cls plain_worker.Worker --enforce-eager --max-num-seqs 1 --max-model-len 1000
        --block-size {BLOCK} --num-gpu-blocks-override {POOL_BLOCKS}""",
    "sglang": f"""--device cpu --attention-backend torch_native --sampling-backend pytorch --disable-overlap-schedule
        --dtype float32 --max-running-requests 1 --context-length 1000 --max-total-tokens {POOL_BLOCKS * BLOCK}
        --enable-metrics""",
}


def programs_of(kind):
    return ROOT / ".cache/engines" / kind / "bin"


def filled(command, **values):
    for name, value in values.items():
        command = command.replace(f"{{{name}}}", str(value))
    return shlex.split(command)


class Engine:
    """A server that the command of a shipped graph has launched, with the flags for a CPU added."""

    def __init__(self, kind, shipped_command, port):
        self.kind, self.url = kind, f"http://127.0.0.1:{port}"
        self.command = " ".join([f"{shlex.quote(str(programs_of(kind)))}/{shipped_command}", *CPU_FLAGS[kind].split()])
        ports = {"port": port, "events_port": port + 1, "replay_port": port + 2}
        self.words = filled(self.command, model=MODEL, tensor_parallel=1, **ports)

    def __enter__(self):
        self.process = subprocess.Popen(self.words, env=os.environ | ENVIRONMENT, start_new_session=True)
        try:
            patiently(self.is_healthy, f"{self.kind} starts")
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_):
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self.process.pid, signal.SIGKILL)
        self.process.wait()

    def is_healthy(self):
        assert self.process.poll() is None
        with contextlib.suppress(OSError):
            return self.request("/health") is not None
        return False

    def request(self, path, body=None):
        data = None if body is None else json.dumps(body).encode()
        request = urllib.request.Request(self.url + path, data, {"Content-Type": "application/json"})
        with urllib.request.urlopen(request, timeout=PATIENCE_S) as reply:
            return reply.read().decode()

    def ask(self, **fields):
        path = "/v1/chat/completions" if "messages" in fields else "/v1/completions"
        return json.loads(self.request(path, {"model": MODEL, **fields}))

    def clear_cache(self):
        self.request("/reset_prefix_cache" if self.kind == "vllm" else f"/flush_cache?timeout={PATIENCE_S}", {})

    def generated_tokens(self):
        samples = [s for family in text_string_to_metric_families(self.request("/metrics")) for s in family.samples]
        if self.kind == "vllm":
            return sum(s.value for s in samples if s.name == "vllm:generation_tokens_total")
        return sum(
            s.value for s in samples if s.name == "sglang:realtime_tokens_total" and s.labels["mode"] == "decode"
        )


def patiently(condition, what):
    """As `eventually`, for the start of an engine."""
    deadline = time.monotonic() + START_PATIENCE_S
    while not (result := condition()):
        assert time.monotonic() < deadline, f"never happened: {what}"
        time.sleep(0.5)
    return result
