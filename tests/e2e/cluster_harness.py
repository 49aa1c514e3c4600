"""A real etcd, the hosts of a graph as real processes, and network namespaces to put them in."""

import base64
import contextlib
import ctypes
import json
import os
import re
import shutil
import signal
import socket
import subprocess
import urllib.request
import uuid
from pathlib import Path

import openai
import pytest
from harness import DYNAMO_RUN, PATIENCE_S, Server, eventually, find_program

CLONE_NEWNET = 0x40000000


def make_certificates(folder):
    subprocess.run([DYNAMO_RUN, "certs", folder], check=True, stdout=subprocess.DEVNULL)
    return folder


def encoded(data):
    return base64.b64encode(data).decode()


class Etcd:
    """One member, which is down until `start`. It is on loopback unless `place` is a namespace."""

    def __init__(self, folder, place=None):
        self.program = find_program("etcd")
        self.folder, self.place, self.process = folder, place, None
        # Sockets that are bound but do not listen keep the ports for etcd while it is down.
        self.reservations = [socket.socket(), socket.socket()]
        for each in self.reservations:
            each.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            each.bind(("127.0.0.1", 0))
        port, self.peer_port = (each.getsockname()[1] for each in self.reservations)
        self.endpoint = f"{place.address if place else '127.0.0.1'}:{port}"

    def start(self):
        clients, peers = f"http://{self.endpoint}", f"http://127.0.0.1:{self.peer_port}"
        flags = {
            "data-dir": self.folder / "etcd",
            "listen-client-urls": clients,
            "advertise-client-urls": clients,
            "listen-peer-urls": peers,
            "initial-advertise-peer-urls": peers,
            "initial-cluster": f"default={peers}",
            "heartbeat-interval": 10,
            "election-timeout": 100,
        }
        command = [*(self.place.enter if self.place else []), self.program, *(f"--{k}={v}" for k, v in flags.items())]
        with (self.folder / "etcd.log").open("a") as log:
            self.process = subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=log, stderr=log)
        eventually(self._answers, "etcd starts")

    def _answers(self):
        assert self.process.poll() is None, (self.folder / "etcd.log").read_text()
        with contextlib.suppress(OSError):
            return self.records() is not None

    def kill(self):
        if self.process:
            self.process.kill()
            self.process.wait()

    def forget(self):
        shutil.rmtree(self.folder / "etcd")

    def close(self):
        self.kill()
        for each in self.reservations:
            each.close()

    def call(self, path, **fields):
        opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        with opener.open(f"http://{self.endpoint}/v3/{path}", json.dumps(fields).encode(), PATIENCE_S) as reply:
            return json.load(reply)

    def records(self):
        reply = self.call("kv/range", key=encoded(b"/dynamo/hosts/"), range_end=encoded(b"/dynamo/hosts0"))
        return [base64.b64decode(pair["value"]) for pair in reply.get("kvs", [])]


class Host(Server):
    """One `dynamo-run --only`. It starts at once, and `wait` returns when its own nodes are up."""

    def __init__(self, command, folder, env):
        self.model, self.url, self.client, self.was_killed = "sim", None, None, False
        folder.mkdir()
        self.stdout, self.stderr = folder / "stdout", folder / "stderr"
        with self.stdout.open("w") as out, self.stderr.open("w") as err:
            self.process = subprocess.Popen(
                command, stdin=subprocess.DEVNULL, stdout=out, stderr=err, env={**os.environ, **env}
            )

    def wait(self):
        def greeting():
            assert self.process.poll() is None, self.log()
            return re.search(r"^(?:Listening on (\S+)|Running .*)\n", self.stdout.read_text(), re.MULTILINE)

        self.url = eventually(greeting, "the host starts")[1]
        if self.url and not self.client:
            self.client = openai.OpenAI(base_url=f"{self.url}/v1", api_key="unused", max_retries=0, timeout=PATIENCE_S)
        return self

    def kill(self):
        self.was_killed = True
        self.process.kill()
        self.process.wait()

    def stop(self):
        self.process.send_signal(signal.SIGTERM)
        assert self.process.wait(PATIENCE_S) == 0 or self.was_killed, self.log()

    def ready(self, *kinds):
        """The replicas that this host's gateway can use, by id."""
        return {replica["id"]: replica for replica in self.replicas(*kinds) if replica["state"] == "ready"}

    def await_ready(self, **counts):
        self.wait()
        eventually(lambda: all(len(self.ready(k)) == n for k, n in counts.items()), f"the gateway sees {counts}")

    def await_log(self, pattern):
        return eventually(lambda: re.search(pattern, self.log()), f"the log has {pattern!r}")


class Cluster:
    """Starts hosts on one graph file. At the end of a `with` block, each that was not killed must stop cleanly."""

    def __init__(self, folder, graph, place=None):
        self.folder, self.hosts = folder, []
        self.graph = folder / "graph.yaml"
        self.graph.write_text(graph)
        self.etcd = Etcd(folder, place)

    def command(self, only, *flags, place=None):
        words = [DYNAMO_RUN, self.graph, "--only", only, "--discovery", f"etcd://{self.etcd.endpoint}", *flags]
        return [*(place.enter if place else []), *map(str, words), "--http-port", "0"]

    def start(self, only, *flags, place=None, env=None):
        host = Host(self.command(only, *flags, place=place), self.folder / f"{len(self.hosts)}-{only}", env or {})
        self.hosts.append(host)
        return host

    def __enter__(self):
        return self

    def __exit__(self, kind, *_):
        try:
            if kind is None:
                for host in self.hosts:
                    if host.process.poll() is None:
                        host.wait()
                    host.stop()
                    assert not re.search("Sanitizer|runtime error|assertion failed", host.log())
        finally:
            for host in self.hosts:
                host.kill()
                if host.client:
                    host.client.close()
                print(f"--- {host.stderr.parent.name}\n{host.log()}")
            self.etcd.close()


def ip(*words):
    return subprocess.run(["ip", *words], check=True, capture_output=True, text=True).stdout


class Namespace:
    def __init__(self, name, address):
        self.name, self.address = name, address
        self.enter = ["ip", "netns", "exec", name]

    def sent_bytes(self):
        (link,) = json.loads(ip("-n", self.name, "-json", "-stats", "link", "show", "eth0"))
        return link["stats64"]["tx"]["bytes"]

    @contextlib.contextmanager
    def visited(self):
        """Puts the calling thread, and those that it starts, inside."""

        def move_to(file):
            assert ctypes.CDLL(None, use_errno=True).setns(file.fileno(), CLONE_NEWNET) == 0, ctypes.get_errno()

        with Path("/proc/thread-self/ns/net").open() as home, Path("/run/netns", self.name).open() as inside:
            move_to(inside)
            try:
                yield
            finally:
                move_to(home)


class Switch(contextlib.ExitStack):
    """A bridge in a namespace of its own, with a namespace on each port. The machine's network is left as it is."""

    def __init__(self):
        super().__init__()
        self.name = f"dynamo-test-{uuid.uuid4().hex[:12]}"
        self.ports = []
        try:
            self._add_namespace(self.name)
            ip("-n", self.name, "link", "add", "bridge0", "up", "type", "bridge")
            self.first = self.add()
        except (OSError, subprocess.CalledProcessError) as failure:
            self.close()
            # Not the harness's skip: this takes a privilege, which no script can install.
            pytest.skip(f"cannot make network namespaces: {getattr(failure, 'stderr', failure)}")

    def _add_namespace(self, name):
        ip("netns", "add", name)
        self.callback(ip, "netns", "delete", name)

    def add(self):
        number = len(self.ports) + 1
        place = Namespace(f"{self.name}-{number}", f"192.0.2.{number}")
        self._add_namespace(place.name)
        self.ports.append(place)
        ip("-n", self.name, "link", "add", self._port(place), "up", "type", "veth", "peer", "eth0", "netns", place.name)
        self.heal(place)
        ip("-n", place.name, "address", "add", f"{place.address}/24", "dev", "eth0")
        for device in ("lo", "eth0"):
            ip("-n", place.name, "link", "set", device, "up")
        return place

    def _port(self, place):
        return f"port{self.ports.index(place)}"

    def cut(self, place):
        """Its link stays up and its packets vanish, so that nothing tells either side."""
        ip("-n", self.name, "link", "set", self._port(place), "nomaster")

    def heal(self, place):
        ip("-n", self.name, "link", "set", self._port(place), "master", "bridge0")
