"""API keys, HTTPS and CORS."""

import hashlib
import json
import re
import socket
import ssl
import subprocess
from urllib.parse import urlsplit

import anthropic
import openai
import pytest
from agents import anthropic_client
from graphs import SIM, Stream, write_graph
from harness import DYNAMO_RUN, Server, eventually, find_program, settings, user
from prometheus_client.parser import text_string_to_metric_families

ODD_NAME = 'b"\\<ö>'
KEYS = f"""\ufeffversion 1\r
# Who may ask.\r
\r
key-a name=a max_priority=5  # Trusted\r
sha256:{hashlib.sha256(b"key-b").hexdigest()} name={ODD_NAME}\r
key-slow name=slow requests_per_minute=2\r
key-poor name=poor tokens_per_minute=10\r
key-s1 cache=shared\r
key-s2 cache=shared\r
"""
ADMIN = {"Authorization": "Bearer boss"}


@pytest.fixture(scope="module")
def keys(tmp_path_factory):
    path = tmp_path_factory.mktemp("access") / "keys"
    path.write_text(KEYS, newline="")
    return path


@pytest.fixture(scope="module")
def server(keys):
    gateway = {"kind": "gateway", "api_keys": "keys", "max_sequences": 8, "overload_status": 529}
    gateway["cors_origins"] = "https://app.example.com"
    graph = write_graph(keys.with_name("graph.json"), gateway=gateway, decode=SIM)
    env = {"DYNAMO_ADMIN_KEY": "boss", "DYNAMO_API_KEYS": "key-env name=env, key-env2 name=env"}
    with Server(graph, env=env, key="key-a") as running:
        yield running
        assert not re.search(r"key-(a|b|env|new)\b|boss", running.log())


def ask(server, key, prompt="Hi", **fields):
    client = server.client.with_options(api_key=key)
    return client.completions.create(model=server.model, prompt=prompt, **{"max_tokens": 1, **fields})


def status_for(server, key):
    return server.exchange("/v1/models", headers={"x-api-key": key})[0]


def usage(server, tenant):
    families = text_string_to_metric_families(server.exchange("/metrics", headers=ADMIN)[2])
    samples = [sample for family in families for sample in family.samples if sample.labels.get("tenant") == tenant]
    return {sample.labels.get("reason", sample.name.split("_")[2]): sample.value for sample in samples}


def test_each_route_needs_its_key(server):
    for path, statuses in {
        "/v1/models": [401, 200, 401],
        "/metrics": [401, 401, 200],
        "/v1/graph": [401, 401, 200],
        "/v1/activity": [401, 401, 200],
        "/health": [200] * 3,
        "/": [200] * 3,
    }.items():
        senders = [{}, {"Authorization": "bearer key-env2"}, ADMIN]
        assert [server.exchange(path, headers=headers)[0] for headers in senders] == statuses, path
    with pytest.raises(openai.AuthenticationError):
        ask(server, "sha256:" + hashlib.sha256(b"key-b").hexdigest())
    with anthropic_client(server, "wrong") as client, pytest.raises(anthropic.AuthenticationError):
        client.messages.create(model=server.model, messages=user("Hi"), max_tokens=1)


def test_a_strangers_large_body_is_refused_before_its_end(server):
    with socket.create_connection(("127.0.0.1", urlsplit(server.url).port)) as link:
        link.sendall(b"POST /v1/completions HTTP/1.1\r\nContent-Length: 9000000\r\n\r\n" + b" " * 300_000)
        assert link.recv(12) == b"HTTP/1.1 401"


def test_rates_and_quotas_are_kept_and_usage_is_counted(server):
    ask(server, "key-slow")
    ask(server, "key-slow")
    with pytest.raises(openai.RateLimitError, match="2 requests a minute") as caught:
        ask(server, "key-slow")
    assert caught.value.code == "rate_limit_exceeded"
    assert 1 < int(caught.value.response.headers["Retry-After"]) <= 30
    with pytest.raises(openai.BadRequestError):
        ask(server, "key-poor", "a" * 100, extra_body={"nvext": {"backend_instance_id": 1}})
    ask(server, "key-poor", "a" * 20, max_tokens=30, extra_body={"ignore_eos": True})
    with pytest.raises(openai.RateLimitError, match="10 tokens a minute"):
        ask(server, "key-poor")
    assert usage(server, "poor") == {
        **{"requests": 2, "prompt": 20, "completion": 30},
        **{"requests_per_minute": 0, "tokens_per_minute": 1, "share": 0},
    }


def test_each_key_has_its_own_cache_unless_it_shares(server):
    def cached(key, **fields):
        return ask(server, key, "tide " * 40, **fields).usage.prompt_tokens_details.cached_tokens > 0

    assert [cached(key) for key in ["key-a", "key-b", "key-s1", "key-a", "key-s2"]] == [False] * 3 + [True] * 2
    assert not cached("key-s1", extra_headers={"x-tenant-id": "a"})
    assert usage(server, ODD_NAME)["prompt"] == 200
    assert json.loads(server.exchange("/v1/activity", headers=ADMIN)[2])["requests"][2]["tenant"] == "a"


def test_a_flood_leaves_room_for_others(server):
    flood = [Stream(server, 1, {"ignore_eos": True}, prompt="a", max_tokens=4000) for _ in range(6)]
    with pytest.raises(openai.APIStatusError, match="its share") as caught:
        ask(server, "key-a")
    assert caught.value.status_code == 529
    assert ask(server, "key-b").choices
    for stream in flood:
        stream.rest.close()


def test_the_key_file_is_followed(server, keys):
    keys.write_text(KEYS.replace("key-s2", "key-new"))
    eventually(lambda: status_for(server, "key-new") == 200, "the new key works")
    assert status_for(server, "key-s2") == 401
    keys.write_text(KEYS + "key-new rate=1\n")
    eventually(lambda: "keys:10: word 2 is none of" in server.log(), "the fault is logged")
    assert status_for(server, "key-new") == 200


def test_cors_admits_only_the_listed_origins_and_only_to_the_api(server):
    def preflight(path, origin):
        headers = {"Origin": origin, "Access-Control-Request-Headers": "authorization"}
        status, reply, _ = server.exchange(path, headers=headers, method="OPTIONS")
        return status, reply["Access-Control-Allow-Origin"], reply["Access-Control-Allow-Headers"]

    good = "https://app.example.com"
    assert preflight("/v1/chat/completions", good) == (200, good, "authorization")
    assert preflight("/v1/chat/completions", good + ".test") == preflight("/v1/graph", good) == (405, None, None)
    assert server.exchange("/v1/models", headers={"Origin": good})[1]["Access-Control-Allow-Origin"] == good


@pytest.mark.parametrize(
    ("arguments", "env", "cause"),
    [
        ([], {"DYNAMO_API_KEYS": " "}, "holds no API key"),
        ([], {"DYNAMO_API_KEYS": "a share=0"}, "DYNAMO_API_KEYS:1: share must be"),
        (settings("gateway.api_keys=/nowhere"), {}, "/nowhere"),
        (settings("gateway.tls_key=/dev/null"), {}, "needs both"),
        (settings("gateway.tls_key=/dev/null", "gateway.tls_certificate=/dev/null"), {}, "tls_certificate: cannot use"),
    ],
)
def test_bad_credentials_stop_the_start(arguments, env, cause):
    command = [DYNAMO_RUN, "in=http", "out=echo", "--http-port", "0", *arguments]
    result = subprocess.run(command, env=env, capture_output=True, text=True, timeout=60, check=False)
    assert result.returncode > 0
    assert cause in result.stderr


def issue_certificate(folder):
    subprocess.run(
        [
            *[find_program("openssl"), "req", "-x509", "-newkey", "ec", "-pkeyopt", "ec_paramgen_curve:P-256"],
            *["-nodes", "-subj", "/CN=test", "-addext", "subjectAltName=IP:127.0.0.1"],
            *["-keyout", folder / "key.pem", "-out", folder / "cert.pem"],
        ],
        check=True,
        capture_output=True,
    )
    return (folder / "cert.pem").read_text()


def test_https_serves_large_streams_and_follows_its_certificate(tmp_path):
    first = issue_certificate(tmp_path)
    files = settings(f"gateway.tls_certificate={tmp_path}/cert.pem", f"gateway.tls_key={tmp_path}/key.pem")
    with Server("in=http", "out=echo", *files, authority=tmp_path / "cert.pem") as server:
        address = ("127.0.0.1", urlsplit(server.url).port)
        text = "grüß " * 30_000
        assert server.complete(text, extra_body={"padding": text}).choices[0].text == text
        assert server.request("/v1/completions", {"prompt": "ab", "stream": True})[1].endswith("[DONE]\n\n")
        assert "Access-Control-Allow-Origin" not in server.exchange("/v1/models", headers={"Origin": "http://a"})[1]
        with socket.create_connection(address) as link:
            link.sendall(b"GET /live HTTP/1.1\r\n\r\n")
            assert b"speaks HTTPS" in link.recv(1000)
        with socket.create_connection(address) as link:
            link.sendall(b"\x16\x03\x01\x00\x04\x01\x00\x00\x00")
            assert link.recv(1) == b"\x15"  # An alert.

        stream = Stream(server, prompt=text[:30_000])
        (tmp_path / "key.pem").write_text("broken")
        eventually(lambda: "the certificate stays as it was" in server.log(), "the fault is logged")
        assert ssl.get_server_certificate(address) == first
        second = issue_certificate(tmp_path)
        eventually(lambda: ssl.get_server_certificate(address) == second, "the new certificate is served")
        assert stream.texts() == [text[:30_000]]
