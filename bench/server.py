"""The real server, driven over HTTP on loopback."""

import copy
import http.client
import json
import os
import re
import signal
import socket
import subprocess
import tempfile
import time
from collections.abc import Callable, Generator, Iterator
from contextlib import closing, contextmanager, suppress
from pathlib import Path
from typing import Any, Self

from common import BUILD, USER_CACHE, BenchmarkError

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
PROGRAM = BUILD / "dynamo-run"
PROMPT_TOKENS = range(100, 49000)  # Ordinary tokens of the model's vocabulary.
SILENCE_LIMIT_SECONDS = 180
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


@contextmanager
def other_server(command: list[str | Path], is_ready: Callable[[], bool], env: dict[str, str]) -> Iterator[int]:
    """Runs a peer, and gives its pid."""
    with tempfile.NamedTemporaryFile("w") as log:
        process = subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=log, stderr=log, env=os.environ | env)
        try:
            deadline = time.monotonic() + SILENCE_LIMIT_SECONDS
            while not is_ready():
                if process.poll() is not None or time.monotonic() > deadline:
                    raise BenchmarkError(f"{command} did not become ready:\n{Path(log.name).read_text()[-2000:]}")
                time.sleep(0.1)
            yield process.pid
        finally:
            process.kill()
            process.wait()


def page_of(port: int, path: str) -> str:
    """Empty unless the status is 200."""
    with closing(http.client.HTTPConnection("127.0.0.1", port, timeout=5)) as connection, suppress(OSError):
        connection.request("GET", path)
        response = connection.getresponse()
        return response.read().decode() if response.status == 200 else ""
    return ""


class RefusalError(BenchmarkError):
    def __init__(self, path: str, response: http.client.HTTPResponse) -> None:
        super().__init__(f"{path} answered {response.status}: {response.read().decode()}")
        self.status = response.status
        self.retry_after = response.getheader("Retry-After")


class Server:
    """A graph file with `--set` applied, running for the length of a `with` block."""

    def __init__(self, graph: Path, *settings: str) -> None:
        if not PROGRAM.exists():
            raise BenchmarkError(f"{PROGRAM} is missing; build it with `scripts/run.sh --version`")
        self.port = free_port()
        self.headers = {"Content-Type": "application/json"}
        self._command = [str(PROGRAM), str(graph), "--http-port", str(self.port)]
        self._command += [word for setting in settings for word in ("--set", setting)]

    def __enter__(self) -> Self:
        self._log = tempfile.NamedTemporaryFile("w")
        started = time.perf_counter()
        self._process = subprocess.Popen(self._command, stdin=subprocess.DEVNULL, stdout=self._log, stderr=self._log)
        try:
            while not self._healthy():
                if self._process.poll() is not None or time.perf_counter() - started > START_LIMIT_SECONDS:
                    raise BenchmarkError(f"the server did not become ready:\n{self.log()[-2000:]}")
                time.sleep(0.002)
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

    @property
    def pid(self) -> int:
        return self._process.pid

    def with_key(self, key: str) -> Self:
        """The same server, for a client that has this API key."""
        client = copy.copy(self)
        client.headers = {**self.headers, "Authorization": f"Bearer {key}"}
        return client

    def log(self) -> str:
        return Path(self._log.name).read_text(errors="replace")

    def memory_mib(self, figure: str) -> float:
        """`figure` is a line of the main process's status, such as VmRSS, or VmHWM for its peak."""
        (kib,) = re.findall(rf"{figure}:\s*(\d+) kB", Path(f"/proc/{self._process.pid}/status").read_text())
        return int(kib) / 1024

    def replicas(self, *nodes: str) -> list[dict[str, Any]]:
        graph = self.call("GET", "/v1/graph")["nodes"]
        return [replica for node in graph if not nodes or node["name"] in nodes for replica in node["replicas"]]

    def signal(self, pid: int, number: int) -> bool:
        """Signals a process if it still is a child of the server's."""
        try:
            handle = os.pidfd_open(pid)
        except OSError:
            return False
        try:
            parent = Path(f"/proc/{pid}/stat").read_text().rpartition(") ")[2].split()[1]
            if int(parent) == self._process.pid:
                signal.pidfd_send_signal(handle, number)
            return int(parent) == self._process.pid
        except OSError:
            return False
        finally:
            os.close(handle)

    def stream(self, path: str, body: dict[str, Any], receive_buffer: int = 0) -> Generator[Any, None, None]:
        """The JSON of each event. Closing the generator disconnects."""
        with self._send("POST", path, {**body, "stream": True}, receive_buffer) as response:
            for line in response:
                if line == b"data: [DONE]\n":
                    return
                if line.startswith(b"data: "):
                    yield json.loads(line[6:])
        raise BenchmarkError("a stream ended without [DONE]")

    def call(self, method: str, path: str, body: dict[str, Any] | None = None) -> Any:
        with self._send(method, path, body) as response:
            return json.load(response)

    def _healthy(self) -> bool:
        try:
            self.call("GET", "/health")
        except (OSError, BenchmarkError):
            return False
        return True

    @contextmanager
    def _send(
        self, method: str, path: str, body: dict[str, Any] | None, receive_buffer: int = 0
    ) -> Iterator[http.client.HTTPResponse]:
        with closing(http.client.HTTPConnection("127.0.0.1", self.port)) as connection:
            connection.sock = socket.socket()
            connection.sock.settimeout(SILENCE_LIMIT_SECONDS)
            if receive_buffer:
                connection.sock.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, receive_buffer)
            connection.sock.connect(("127.0.0.1", self.port))
            connection.request(method, path, json.dumps(body) if body else None, self.headers)
            with connection.getresponse() as response:
                if response.status != 200:
                    raise RefusalError(path, response)
                yield response
