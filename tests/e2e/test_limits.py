"""Each limit of a request, just under it and far over it, on a server whose memory is capped."""

import gzip
import http.client
import json
import resource
from contextlib import closing, suppress
from urllib.parse import urlsplit

import pytest
from agents import CITY
from graphs import write_graph
from harness import BUILD, Server, user

MIB = 1 << 20
MEMORY_CAP = 1024 * MIB
CHAT = "/v1/chat/completions"


@pytest.fixture(scope="module")
def capped(tmp_path_factory):
    decode = {"kind": "decode", "engine": "sim", "sim_step": "0s", "sim_prefill_rate": 10**9}
    with Server(write_graph(tmp_path_factory.mktemp("limits") / "graph.json", decode=decode)) as server:
        if "DYNAMO_SANITIZE:STRING=\n" in (BUILD / "CMakeCache.txt").read_text():  # A sanitizer maps terabytes.
            resource.prlimit(server.process.pid, resource.RLIMIT_DATA, (MEMORY_CAP, MEMORY_CAP))
        yield server


def chat(raw="0", **fields):
    body = json.dumps({"messages": user("a"), "max_tokens": 1, **fields})
    return {"body": f'{body[:-1]}, "extra": {raw}}}'.encode()}


def padded(size):
    return chat()["body"].ljust(size)


def shaped(schema):
    return chat(response_format={"type": "json_schema", "json_schema": {"name": "a", "schema": schema}})


def tool(description):
    return [{"type": "function", "function": {"name": "f", "description": description, "parameters": CITY}}]


# The request for a size, the size just under the limit, one far over it, and what the refusal names.
LIMITS = {
    "body": (lambda size: {"body": padded(size)}, 45 * MIB, 200 * MIB, "45MiB"),
    "decompressed": (
        lambda mib: {"body": gzip.compress(padded(mib * MIB), 1), "headers": {"Content-Encoding": "gzip"}},
        45,
        300,
        "45MiB",
    ),
    "nesting": (lambda depth: chat("[" * depth + "]" * depth), 63, 1_000_000, "64"),
    "values": (lambda count: chat("[" + "0," * count + "0]"), 2_097_100, 20_000_000, "2097152"),
    "messages": (lambda count: chat(messages=user("a") * count), 65_536, 600_000, "65536"),
    "choices": (lambda count: chat(n=count), 128, 10**12, "128"),
    "target": (lambda size: {**chat(), "url": f"{CHAT}?{'a' * size}"}, 8100, 60_000, "8KiB"),
    "header": (lambda size: {**chat(), "headers": {"X-A": "a" * size}}, 8100, 60_000, "8KiB"),
    "headers": (lambda count: {**chat(), "headers": {f"X-{i}": "a" * 7000 for i in range(count)}}, 9, 900, "64KiB"),
    "tools": (lambda size: chat(tools=tool("a" * size), tool_choice="auto"), MIB - 400, 40 * MIB, "1MiB"),
    "enum": (lambda count: shaped({"enum": list(range(count))}), 2000, 30_000, "2000"),
    "schema": (lambda size: shaped({"description": "a" * size}), 200_000, 40 * MIB, "limit"),
}


def send(server, request):
    with closing(http.client.HTTPConnection(urlsplit(server.url).netloc)) as link:
        with suppress(ConnectionError):
            link.request("POST", **{"url": CHAT, **request})
        reply = link.getresponse()
        return reply.status, reply.read().decode()


@pytest.mark.parametrize("name", LIMITS)
def test_a_limit_holds_and_is_named(capped, name):
    request, under, over, named = LIMITS[name]
    status, text = send(capped, request(over))
    assert 400 <= status < 500
    assert named in text
    status, text = send(capped, request(under))
    assert status == 200 or "context_length_exceeded" in text
