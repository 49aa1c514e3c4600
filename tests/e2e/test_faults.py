"""Clients that leave, stalled transfers, stops, and starts that cannot work."""

import json
import os
import random
import shutil
import signal
import socket
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from urllib.parse import urlsplit

import openai
import pytest
from harness import (
    AGGREGATED,
    DISAGGREGATED,
    DYNAMO_RUN,
    PATIENCE_S,
    Server,
    eventually,
    is_running,
    settings,
    user,
)

ECHO = settings("prefill.engine=echo", "decode.engine=echo")
ENDLESS = {"temperature": 0, "max_tokens": 4000, "extra_body": {"ignore_eos": True}}


def send_raw(server, path, **body):
    """Returns the open connection."""
    data = json.dumps({"model": server.model, **body}).encode()
    address = urlsplit(server.url)
    connection = socket.create_connection((address.hostname, address.port), timeout=PATIENCE_S)
    connection.sendall(f"POST {path} HTTP/1.1\r\nHost: test\r\nContent-Length: {len(data)}\r\n\r\n".encode() + data)
    return connection


def test_no_block_stays_in_use_after_a_thousand_requests_with_a_third_cancelled(real_model):
    def one_request(number):
        draw = random.Random(number)
        prompt = [100 + draw.randrange(4)] * draw.randrange(40) + [draw.randrange(100, 9000) for _ in range(4)]
        if number % 3 != 0:
            return server.complete(prompt, max_tokens=2, extra_body={"ignore_eos": True}).usage.completion_tokens
        fields = {"stream": draw.random() < 0.7, "n": draw.choice([1, 1, 2]), "max_tokens": 4000, "ignore_eos": True}
        with send_raw(server, "/v1/completions", prompt=prompt, **fields) as connection:
            if fields["stream"] and draw.random() < 0.4:
                connection.recv(1)
            time.sleep(draw.choice([0, 0.002, 0.02, 0.2]) * draw.random())
        return 0

    with Server(DISAGGREGATED, *settings("prefill.kv_cache=8MiB", "decode.kv_cache=8MiB")) as server:
        with ThreadPoolExecutor(16) as pool:
            assert sum(pool.map(one_request, range(1000))) == 2 * 666
        eventually(server.is_idle, "every block and booking is released")
        assert all(replica["kv"]["cached_blocks"] > 0 for replica in server.replicas("prefill", "decode"))


@pytest.mark.parametrize("stream", [True, False])
@pytest.mark.parametrize(("kind", "words"), [("prefill", 7000), ("decode", 1)])
def test_a_client_that_disconnects_frees_its_work(disaggregated, stream, kind, words):
    def blocks():
        return sum(r["kv"]["cached_blocks"] for r in disaggregated.replicas(kind))

    before = blocks()
    fields = {"prompt": f"{stream}" + " word" * words, "max_tokens": 1000, "ignore_eos": True, "stream": stream}
    with send_raw(disaggregated, "/v1/completions", **fields):
        eventually(lambda: any(r["kv"]["used_blocks"] for r in disaggregated.replicas(kind)), "the work begins")
    eventually(disaggregated.is_idle, "the work is freed")
    # Work that had run to its end would have left its blocks in the cache.
    assert blocks() - before < max(words, 1000) // 16 * 0.8


def test_a_stream_that_may_not_be_tried_again_ends_with_an_error_and_done(real_model):
    keys = settings("decode.placement=process", "gateway.max_attempts=1")
    with Server(AGGREGATED, *keys, deaths_expected=True) as server:
        create = server.client.chat.completions.with_streaming_response.create
        with create(model=server.model, messages=user("Tell a story."), stream=True, **ENDLESS) as response:
            frames = (line.removeprefix("data: ") for line in response.iter_lines() if line)
            for _ in range(5):
                next(frames)
            os.kill(server.replicas("decode")[0]["pid"], signal.SIGKILL)
            *_, error, done = frames
        assert "died" in json.loads(error)["error"]["message"]
        assert done == "[DONE]"
        assert server.chat("Hi", max_tokens=1).choices


def test_decode_computes_the_prompt_when_prefill_freezes(aggregated):
    fields = {"prompt": "The tide comes in. " * 200, "temperature": 0, "max_tokens": 8}
    keys = settings("decode.kv_lease=500ms", "prefill.prefill_chunk=16", "prefill.heartbeat_timeout=1h")
    with Server(DISAGGREGATED, *keys) as server, ThreadPoolExecutor(1) as pool:
        reply = pool.submit(server.complete, extra_body={"nvext": {"extra_fields": ["worker_id"]}}, **fields)
        (prefill,) = server.replicas("prefill")
        eventually(lambda: server.replicas("prefill")[0]["kv"]["used_blocks"], "prefill begins")
        os.kill(prefill["pid"], signal.SIGSTOP)
        assert reply.result().choices[0].text == aggregated.complete(**fields).choices[0].text
        assert reply.result().nvext["worker_id"]["prefill_worker_id"] != prefill["id"]
        os.kill(prefill["pid"], signal.SIGCONT)
        eventually(server.is_idle, "every block is released")
        assert server.complete("Hello there, how are you", max_tokens=1).choices


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGTERM, signal.SIGINT])
def test_no_child_outlives_its_supervisor_even_if_frozen(real_model, number):
    with Server(DISAGGREGATED, *ECHO, *settings("router.placement=process"), deaths_expected=True) as s:
        assert "Hello" in s.chat("Hello").choices[0].message.content
        children = [replica["pid"] for replica in s.replicas("router", "prefill", "decode")]
        assert len(set(children)) == 4
        os.kill(children[-1], signal.SIGSTOP)
        s.process.send_signal(number)
        s.process.wait(PATIENCE_S)
        eventually(lambda: not any(map(is_running, children)), "the children end")


@pytest.mark.parametrize(("drain_timeout", "max_tokens"), [("100s", 60), ("100ms", 4000)])
def test_sigterm_lets_streams_finish_within_the_drain_timeout(real_model, drain_timeout, max_tokens):
    with Server(
        DISAGGREGATED, *settings(f"gateway.drain_timeout={drain_timeout}"), deaths_expected=max_tokens > 60
    ) as server:
        stream = iter(server.chat("Tell a story.", stream=True, **{**ENDLESS, "max_tokens": max_tokens}))
        next(stream)
        # As systemd does it.
        for pid in {replica["pid"] for replica in server.replicas()}:
            os.kill(pid, signal.SIGTERM)
        if max_tokens == 60:
            assert list(stream)[-1].choices[0].finish_reason == "length"
        else:
            with pytest.raises(openai.APIError, match=r"shutting down|died"):
                list(stream)
        assert server.process.wait(PATIENCE_S) == 0


def test_sigterm_waits_for_a_slow_reader_of_a_finished_reply(real_model):
    with Server(DISAGGREGATED, *ECHO, *settings("gateway.drain_timeout=100s")) as server:
        with send_raw(server, "/v1/completions", prompt="word " * 4000, n=64, logprobs=1) as connection:
            reply = connection.recv(1)
            server.process.send_signal(signal.SIGTERM)
            time.sleep(1.5)  # Longer than replies are given once the drain is over.
            reply += connection.makefile("rb").read()
        assert len(json.loads(reply.partition(b"\r\n\r\n")[2])["choices"]) == 64
        assert server.process.wait(PATIENCE_S) == 0


def test_nothing_listens_beyond_loopback(disaggregated):
    pids = {replica["pid"] for replica in disaggregated.replicas()}
    disaggregated.chat("Move some blocks. " * 10, max_tokens=1)
    sockets = {str(fd.readlink()) for pid in pids for fd in Path(f"/proc/{pid}/fd").iterdir() if fd.is_socket()}
    tables = [path for path in (Path("/proc/net/tcp"), Path("/proc/net/tcp6")) if path.exists()]
    rows = [line.split() for table in tables for line in table.read_text().splitlines()[1:]]
    addresses = [row[1].split(":")[0] for row in rows if row[3] == "0A" and f"socket:[{row[9]}]" in sockets]
    assert len(addresses) >= len(pids)
    assert set(addresses) == {"0100007F"}


@pytest.mark.parametrize("node", ["prefill", "decode"])
def test_a_prompt_too_large_for_a_pool_is_refused_in_one_sentence(real_model, node):
    with Server(DISAGGREGATED, *settings(f"{node}.kv_cache=2MiB")) as server:
        with pytest.raises(openai.BadRequestError, match=r"KV pool holds only 80; .* kv_cache"):
            server.complete(["Hello", "word " * 100], stream=True)
        reply = server.complete("Once upon a time", max_tokens=200, extra_body={"ignore_eos": True})
        assert reply.usage.total_tokens == (81 if node == "decode" else 204)


def failed_start(*arguments):
    command = [DYNAMO_RUN, DISAGGREGATED, "--http-port", "0", *arguments]
    env = {**os.environ, "DYNAMO_LOG": "warn", "HF_HUB_OFFLINE": "1"}
    result = subprocess.run(command, capture_output=True, text=True, env=env, timeout=PATIENCE_S, check=False)
    assert result.returncode == 1, result.stderr
    (sentence,) = result.stderr.splitlines()
    return sentence


def test_a_port_in_use_is_one_sentence():
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = str(taken.getsockname()[1])
        assert port in failed_start("--http-port", port)


def test_a_missing_model_is_one_sentence(tmp_path):
    assert "nobody/nothing" in failed_start("--model", "nobody/nothing")
    assert str(tmp_path) in failed_start("--model", tmp_path)


def test_a_damaged_or_unsupported_model_is_one_sentence(real_model, tmp_path):
    folder = tmp_path / "model"
    shutil.copytree(real_model, folder, ignore=shutil.ignore_patterns("*.safetensors"))
    with (real_model / "model.safetensors").open("rb") as weights:
        (folder / "model.safetensors").write_bytes(weights.read(1 << 20))
    assert "truncated" in failed_start("--model", folder)
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps({**config, "model_type": "mamba", "architectures": ["Mamba"]}))
    assert "mamba" in failed_start("--model", folder).lower()


def test_a_pool_too_small_for_one_block_is_one_sentence(real_model):
    assert "kv_cache" in failed_start(*settings("decode.kv_cache=1KiB"))
