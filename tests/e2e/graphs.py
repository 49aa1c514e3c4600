"""Writes graph files, and watches and changes the graph of a running server."""

import json
import signal
import threading
import urllib.error
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

from harness import PATIENCE_S, eventually

WORKER_ID = {"nvext": {"extra_fields": ["worker_id"]}}
SIM = {"kind": "decode", "engine": "sim", "placement": "process"}


def write_graph(path, edges=("gateway -> router -> decode",), **nodes):
    """A gateway, a router and `nodes`, which may replace them."""
    nodes = {"gateway": {"kind": "gateway"}, "router": {"kind": "router"}, **nodes}
    draft = path.with_suffix(".draft")
    draft.write_text(json.dumps({"version": 1, "nodes": nodes, "edges": list(edges)}))
    return draft.replace(path)


def nodes(server):
    return {node["name"]: node for node in json.loads(server.request("/v1/graph")[1])["nodes"]}


def ids(server):
    return {name: {replica["id"] for replica in node["replicas"]} for name, node in nodes(server).items()}


def settled(server, name, count, without=()):
    """Waits until the node has exactly `count` replicas, all ready and none of them in `without`, and returns them."""

    def replicas():
        found = nodes(server)[name]["replicas"]
        return len(found) == count and all(r["state"] == "ready" and r["id"] not in without for r in found) and [found]

    return eventually(replicas, f"{name} settles at {count} replicas")[0]


def busy(server, name):
    def working():
        return [r for r in nodes(server)[name]["replicas"] if r["active_requests"] and r["kv"]["used_blocks"]]

    return eventually(working, f"{name} has work")[0]


def scale(server, name, count):
    """Returns the HTTP status."""
    body = json.dumps({"replicas": count}).encode()
    headers = {"Content-Type": "application/json"}
    request = urllib.request.Request(f"{server.url}/v1/graph/nodes/{name}", body, headers, method="PATCH")
    try:
        with urllib.request.urlopen(request, timeout=PATIENCE_S) as reply:
            return reply.status
    except urllib.error.HTTPError as reply:
        return reply.code


def reload(server):
    """Sends SIGHUP, and returns the log line with the outcome."""

    def outcomes():
        return [line for line in server.log().splitlines() if "reloaded" in line or "reload failed" in line]

    earlier = len(outcomes())
    server.process.send_signal(signal.SIGHUP)
    return eventually(lambda: outcomes()[earlier:], "the reload ends")[0]


class Stream:
    """A streamed completion whose first chunks have arrived."""

    def __init__(self, server, first=3, extra_body=None, **fields):
        self.rest = iter(server.complete(stream=True, extra_body={**WORKER_ID, **(extra_body or {})}, **fields))
        self.chunks = [next(self.rest) for _ in range(first)]

    def texts(self):
        """Reads it to its end, and returns the text of each choice."""
        self.chunks += self.rest
        choices = [choice for chunk in self.chunks for choice in chunk.choices]
        return ["".join(c.text for c in choices if c.index == index) for index in sorted({c.index for c in choices})]


def texts(reply):
    return [choice.text for choice in reply.choices]


@contextmanager
def steady_load(server, clients=4, **fields):
    """Repeats one request throughout the block. Each must succeed, with the text that it had before."""
    fields = {"model": server.model, "prompt": "Count the waves. " * 4, "max_tokens": 20, "seed": 1, **fields}
    expected = texts(server.client.completions.create(**fields))
    over = threading.Event()

    def client():
        while True:
            last = over.is_set()
            assert texts(server.client.completions.create(**fields)) == expected
            if last:
                return

    with ThreadPoolExecutor(clients) as pool:
        running = [pool.submit(client) for _ in range(clients)]
        try:
            yield
        finally:
            over.set()
        for each in running:
            each.result()
