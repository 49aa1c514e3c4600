"""Starts the real program and talks to it as a client does."""

import json
import os
import re
import shutil
import signal
import ssl
import subprocess
import tempfile
import time
import urllib.error
import urllib.request
from pathlib import Path

import openai
import pytest

ROOT = Path(__file__).resolve().parents[2]
BUILD = ROOT / os.environ.get("DYNAMO_BUILD", "build")
DYNAMO_RUN = BUILD / "dynamo-run"
SHARED = Path(os.environ.get("DYNAMO_SHARED", ROOT.parent / "shared"))
MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
VISION_MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct"
EMBEDDING_MODEL = "sentence-transformers/all-MiniLM-L6-v2"
AGGREGATED = ROOT / "configs/aggregated.yaml"
DISAGGREGATED = ROOT / "configs/disaggregated.yaml"
PATIENCE_S = int(os.environ.get("DYNAMO_TEST_PATIENCE", "120"))


def skip(reason):
    if os.environ.get("DYNAMO_TEST_STRICT") == "1":
        pytest.fail(f"this test may not be skipped here: {reason}")
    pytest.skip(reason)


def find_program(name):
    found = shutil.which(name, path=f"{ROOT / '.cache/bin'}:{os.environ['PATH']}")
    if not found:
        skip(f"{name} is neither in .cache/bin nor on the PATH")
    return found


def torch_python():
    """The interpreter that has PyTorch, diffusers and gguf."""
    program = ROOT / ".cache/diffusers/bin/python"
    if not program.exists():
        skip("there is no environment with PyTorch in .cache/diffusers")
    return program


def eventually(condition, what):
    """Returns the first true result of `condition`. The deadline only keeps a failing test from hanging."""
    deadline = time.monotonic() + PATIENCE_S
    while not (result := condition()):
        assert time.monotonic() < deadline, f"never happened: {what}"
        time.sleep(0.01)
    return result


def is_running(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(") ")[2][0] != "Z"
    except (FileNotFoundError, ProcessLookupError):
        return False


def settings(*pairs):
    return [word for pair in pairs for word in ("--set", pair)]


def user(content):
    return [{"role": "user", "content": content}]


class Server:
    """`dynamo-run ARGUMENTS` on a free port, ready to serve inside a `with` block."""

    key = "unused"
    tls = None

    def __init__(self, *arguments, env=None, program=DYNAMO_RUN, deaths_expected=False, key="unused", authority=None):
        self.key = key
        self.tls = authority and ssl.create_default_context(cafile=authority)
        self.deaths_expected = deaths_expected
        self.command = [str(program), *map(str, arguments), "--http-port", "0"]
        self.env = {**os.environ, **(env or {})}

    def __enter__(self):
        self.folder = tempfile.TemporaryDirectory()
        self.stdout, self.stderr = (Path(self.folder.name) / name for name in ("stdout", "stderr"))
        with self.stdout.open("w") as out, self.stderr.open("w") as err:
            self.process = subprocess.Popen(
                self.command, stdin=subprocess.DEVNULL, stdout=out, stderr=err, env=self.env
            )
        try:
            self.url = eventually(self._announced_url, "the server starts")
        except BaseException:
            self.process.kill()
            raise
        self.client = openai.OpenAI(
            base_url=f"{self.url}/v1",
            api_key=self.key,
            max_retries=0,
            timeout=PATIENCE_S,
            http_client=self.tls and openai.DefaultHttpxClient(verify=self.tls),
        )
        self.model = self.client.models.list().data[0].id
        return self

    def __exit__(self, kind, *_):
        self.client.close()
        self.process.send_signal(signal.SIGTERM)
        try:
            status = self.process.wait(PATIENCE_S)
        finally:
            self.process.kill()
            log = self.log()
            print(log)
            self.folder.cleanup()
        if kind is None:
            assert self.deaths_expected or (status == 0 and " is lost" not in log)
            assert not re.search("Sanitizer|runtime error|assertion failed", log)

    def _announced_url(self):
        assert self.process.poll() is None, self.log()
        match = re.search(r"Listening on (https?://\S+)\n", self.stdout.read_text())
        return match and match[1]

    def log(self):
        return self.stderr.read_text(errors="replace")

    def exchange(self, path, body=None, headers=None, method=None):
        """Returns the status, the headers and the text of the reply."""
        data = None if body is None else json.dumps({"model": self.model, **body}).encode()
        headers = {"Content-Type": "application/json", **(headers or {})}
        request = urllib.request.Request(self.url + path, data, headers, method=method)
        try:
            with urllib.request.urlopen(request, timeout=PATIENCE_S, context=self.tls) as reply:
                return reply.status, reply.headers, reply.read().decode()
        except urllib.error.HTTPError as reply:
            return reply.code, reply.headers, reply.read().decode()

    def request(self, path, body=None):
        """Returns the status and the text of the reply."""
        return self.exchange(path, body)[::2]

    def chat(self, content, **fields):
        messages = user(content) if isinstance(content, str) else content
        return self.client.chat.completions.create(model=self.model, messages=messages, **fields)

    def complete(self, prompt, **fields):
        return self.client.completions.create(model=self.model, prompt=prompt, **fields)

    def replicas(self, *kinds):
        nodes = json.loads(self.request("/v1/graph")[1])["nodes"]
        return [replica for node in nodes if not kinds or node["kind"] in kinds for replica in node["replicas"]]

    def is_idle(self):
        return all(replica["active_requests"] == replica["kv"]["used_blocks"] == 0 for replica in self.replicas())
