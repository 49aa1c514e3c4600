"""A real S3 server on loopback that checks signatures. Ask for the fixture `bucket`."""

import contextlib
import hashlib
import hmac
import signal
import socket
import subprocess
import time
import urllib.parse
import urllib.request
import uuid
from xml.etree import ElementTree

import pytest
from harness import PATIENCE_S, ROOT, eventually, find_program

ACCESS_KEY, SECRET_KEY, REGION = "tester", "not-a-real-secret", "us-east-1"
BUCKET = "/blocks"  # Each bucket takes volumes of its own, so tests differ by prefix.
PORT_FLAGS = [f"{part}.port{kind}" for part in ("master", "volume", "filer", "s3") for kind in ("", ".grpc")]


def signed_headers(method, host, path, query):
    """Signature Version 4, for a path and a query that are in canonical form."""
    now = time.strftime("%Y%m%dT%H%M%SZ", time.gmtime())
    headers = {"host": host, "x-amz-content-sha256": "UNSIGNED-PAYLOAD", "x-amz-date": now}
    names, scope = ";".join(headers), f"{now[:8]}/{REGION}/s3/aws4_request"
    request = [method, path, query, *(f"{k}:{v}" for k, v in headers.items()), "", names, "UNSIGNED-PAYLOAD"]
    digest = hashlib.sha256("\n".join(request).encode()).hexdigest()
    key = f"AWS4{SECRET_KEY}".encode()
    for part in [*scope.split("/"), f"AWS4-HMAC-SHA256\n{now}\n{scope}\n{digest}"]:
        key = hmac.digest(key, part.encode(), "sha256")
    proof = f"Credential={ACCESS_KEY}/{scope}, SignedHeaders={names}, Signature={key.hex()}"
    return {**headers, "authorization": f"AWS4-HMAC-SHA256 {proof}"}


class Seaweed:
    """One SeaweedFS process, which is down until `start`."""

    def __init__(self, folder):
        self.program = find_program("weed")
        self.folder, self.process = folder, None
        # Sockets that are bound but do not listen keep the ports for the server while it is down.
        self.ports = {flag: socket.socket() for flag in PORT_FLAGS}
        for each in self.ports.values():
            each.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            each.bind(("127.0.0.1", 0))
        self.host = f"127.0.0.1:{self.ports['s3.port'].getsockname()[1]}"

    def start(self):
        """Returns once the server stores objects. Does nothing if it runs."""
        if self.process and self.process.poll() is None:
            return
        data = ROOT / "tests/data/seaweedfs"
        ports = [f"-{flag}={each.getsockname()[1]}" for flag, each in self.ports.items()]
        command = [self.program, "server", f"-options={data / 'options'}", f"-s3.config={data / 's3.json'}", *ports]
        with (self.folder / "log").open("a") as log:
            self.process = subprocess.Popen(command, cwd=self.folder, stdin=subprocess.DEVNULL, stdout=log, stderr=log)
        eventually(self._stores, "SeaweedFS starts")

    def _stores(self):
        assert self.process.poll() is None, (self.folder / "log").read_text()
        with contextlib.suppress(OSError):
            self.call("PUT", BUCKET)
        with contextlib.suppress(OSError):
            return self.call("PUT", f"{BUCKET}/probe", body=bytes(4096)) is not None

    def kill(self):
        if self.process:
            self.process.kill()
            self.process.wait()

    def close(self):
        self.kill()
        for each in self.ports.values():
            each.close()

    def call(self, method, path, query=None, body=None):
        query = urllib.parse.urlencode(sorted((query or {}).items()), quote_via=urllib.parse.quote)
        headers = {**signed_headers(method, self.host, path, query), "content-type": "application/octet-stream"}
        request = urllib.request.Request(f"http://{self.host}{path}?{query}", body, headers, method=method)
        with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request, timeout=PATIENCE_S) as reply:
            return reply.read()


class Bucket:
    """`url` is for `object_cache_url`, and `env` holds the credentials. `server` can be killed and started again."""

    def __init__(self, server):
        self.server, self.prefix = server, f"{uuid.uuid4().hex}/"
        self.url = f"http://{server.host}{BUCKET}/{self.prefix}"
        self.env = {"AWS_ACCESS_KEY_ID": ACCESS_KEY, "AWS_SECRET_ACCESS_KEY": SECRET_KEY, "AWS_SESSION_TOKEN": ""}
        self.env["no_proxy"] = "127.0.0.1"

    @property
    def pid(self):
        return self.server.process.pid

    def objects(self):
        """Their sizes, by key below the prefix."""
        sizes, query = {}, {"list-type": "2", "prefix": self.prefix}
        while True:
            page = ElementTree.fromstring(self.server.call("GET", BUCKET, query))
            for each in page.iterfind("{*}Contents"):
                sizes[each.findtext("{*}Key").removeprefix(self.prefix)] = int(each.findtext("{*}Size"))
            if page.findtext("{*}IsTruncated") != "true":
                return sizes
            query["start-after"] = self.prefix + next(reversed(sizes))

    def total_bytes(self):
        return sum(self.objects().values())

    def get(self, key):
        return self.server.call("GET", f"{BUCKET}/{self.prefix}{key}")

    def put(self, key, content):
        self.server.call("PUT", f"{BUCKET}/{self.prefix}{key}", body=content)


@pytest.fixture(scope="session")
def seaweed(tmp_path_factory):
    with contextlib.closing(Seaweed(tmp_path_factory.mktemp("seaweedfs"))) as server:
        yield server


@pytest.fixture
def bucket(seaweed):
    """An empty part of a bucket. The test may leave the server stopped or killed."""
    seaweed.start()
    yield Bucket(seaweed)
    seaweed.process.send_signal(signal.SIGCONT)
