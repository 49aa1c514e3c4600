"""What external engines are sent, and what becomes of their faults. The servers here are stand-ins."""

import contextlib
import json
import os
import re
import signal
import subprocess
import sys
import threading
import time
from pathlib import Path

import openai
import pytest
from cluster_harness import Cluster
from graphs import WORKER_ID, Stream, nodes, reload, scale, settled, steady_load, write_graph
from harness import DYNAMO_RUN, MODEL, PATIENCE_S, Server, eventually, is_running
from mock_engine import MockEngine, continuation
from pictures import RED_CIRCLE, image, text

KINDS = ["vllm", "sglang", "trtllm", "openai"]
MOCK = [sys.executable, str(Path(__file__).with_name("mock_engine.py"))]
PROMPT = {"prompt": "Count the waves.", "max_tokens": 40}
PAIRED = ["gateway -> router -> prefill -> decode"]


def node_of(*engines, kind="decode", **keys):
    return {"kind": kind, "engine": engines[0].kind, "model": MODEL, "urls": [each.url for each in engines], **keys}


@pytest.fixture
def stack(real_model):
    with contextlib.ExitStack() as entered:
        yield entered


@pytest.fixture
def mock(stack):
    return lambda kind, **keys: stack.enter_context(MockEngine(kind, **keys))


@pytest.fixture
def serve(stack, tmp_path):
    def start(env=None, **graph):
        return stack.enter_context(Server(write_graph(tmp_path / "g.yaml", **graph), env=env, deaths_expected=True))

    return start


def hold_at(index, *engines):
    """Stops each stream before that token, until the event is set."""
    go_on = threading.Event()

    def wait(at):
        if at == index:
            go_on.wait(PATIENCE_S)

    for engine in engines:
        engine.before_token = wait
    return go_on


def streaming(*engines):
    return eventually(lambda: [engine for engine in engines if engine.streams], "an engine streams")[0]


def launch_of(server):
    line = eventually(lambda: re.search(r'engine=("launched with .*")', server.log()), "the engine starts")[1]
    return json.loads(json.loads(line).split(" ", 2)[2])


def last_failure(server, name="decode"):
    return eventually(lambda: nodes(server)[name]["last_failure"], "a failure is shown")


@pytest.mark.parametrize("kind", KINDS)
def test_a_stream_goes_on_where_its_engine_died(mock, serve, kind):
    engines = [mock(kind), mock(kind)]
    server = serve(decode=node_of(*engines))
    expected = server.complete(**PROMPT).choices[0].text
    eventually(lambda: not any(engine.streams for engine in engines), "the first request is over")
    go_on = hold_at(30, *engines)
    stream = Stream(server, first=1, stream_options={"include_usage": True}, **PROMPT)
    victim = streaming(*engines)
    victim.kill()
    go_on.set()
    assert stream.texts() == [expected]
    assert stream.chunks[-1].usage.completion_tokens == 40
    assert f"the {kind} engine at {victim.url}" in last_failure(server)
    victim.start()
    settled(server, "decode", 2)


@pytest.mark.parametrize("kind", KINDS[:3])
def test_token_ids_go_in_and_out(mock, serve, aggregated, kind):
    engine = mock(kind)
    reply = serve(decode=node_of(engine)).complete([5, 6, 7], max_tokens=4, temperature=0.3, extra_body={"top_k": 9})
    (body,) = engine.bodies()
    sampling = body.get("sampling_params", body)
    assert body.get("input_ids", body.get("prompt")) == [5, 6, 7]
    assert (sampling["temperature"], sampling["top_k"]) == (0.3, 9)
    spelled = aggregated.complete(list(continuation([5, 6, 7], 4)), max_tokens=1, echo=True).choices[0].text
    assert spelled.startswith(reply.choices[0].text) and reply.usage.completion_tokens == 4


def test_a_broken_connection_is_no_failure_of_a_sound_engine(mock, serve):
    engine = mock("vllm")
    server = serve(decode=node_of(engine))
    expected = server.complete(**PROMPT).choices[0].text
    go_on = hold_at(10, engine)
    stream = Stream(server, first=1, **PROMPT)
    engine.cut()
    go_on.set()
    assert stream.texts() == [expected]
    assert nodes(server)["decode"]["restarts"] == 0


def test_a_chat_that_cannot_resume_ends_with_an_error(mock, serve):
    engines = [mock("openai"), mock("openai")]
    server = serve(decode={"kind": "decode", "engine": "openai", "urls": [each.url for each in engines]})
    assert server.chat("Ça va?", max_tokens=9).usage.completion_tokens == 9
    eventually(lambda: not any(engine.streams for engine in engines), "the first request is over")
    go_on = hold_at(5, *engines)
    chunks = iter(server.chat("Hi", stream=True))
    next(chunks)
    streaming(*engines).kill()
    go_on.set()
    with pytest.raises(openai.APIError, match="cannot resume a chat"):
        list(chunks)


def test_images_go_as_files_through_the_chat_route(mock, serve):
    engine = mock("vllm")
    parts = [text("What?"), image(RED_CIRCLE)]
    reply = serve(decode=node_of(engine)).chat([{"role": "user", "content": parts}], max_tokens=3)
    assert len(reply.choices[0].message.content) == 3
    assert engine.bodies()[0]["messages"][0]["content"] == parts


@pytest.mark.parametrize(
    ("kind", "fields", "name"),
    [
        ("openai", {"top_k": 3}, "top_k"),
        ("openai", {"ignore_eos": True}, "ignore_eos"),
        ("trtllm", {"cache_salt": "a"}, "cache_salt"),
        ("sglang", {"nvext": {"agent_hints": {"priority": 2}}}, "nvext.agent_hints.priority"),
        ("vllm", {"nvext": {"cache_control": {"type": "ephemeral"}}}, "nvext.cache_control"),
    ],
)
def test_a_field_that_would_be_dropped_is_refused(mock, serve, kind, fields, name):
    engine = mock(kind)
    with pytest.raises(openai.BadRequestError, match=f"not supported by the {kind} engine") as refusal:
        serve(decode=node_of(engine)).complete(extra_body=fields, **PROMPT)
    assert refusal.value.param == name and not engine.bodies()


def test_an_engines_own_refusal_reaches_the_client_without_its_address(mock, serve):
    engine = mock("vllm")
    server = serve(decode=node_of(engine))
    for status, ours in ((400, 400), (500, 500), (429, 429)):
        engine.refusal = (status, "no <such> thing")
        answer = server.request("/v1/completions", PROMPT)
        assert answer[0] == ours and "no <such> thing" in answer[1] and str(engine.port) not in answer[1]
    assert nodes(server)["decode"]["restarts"] == 0


@pytest.mark.parametrize("kind", ["vllm", "sglang"])
def test_a_client_that_leaves_stops_the_engine(mock, serve, kind):
    engine = mock(kind)
    engine.before_token = lambda _index: time.sleep(0.2)
    server = serve(decode=node_of(engine))
    with server.complete("Go", max_tokens=4000, stream=True) as stream:
        next(iter(stream))
    eventually(lambda: engine.streams == 0 and server.is_idle(), "the stream is closed")
    if kind == "sglang":
        abort = ("/abort_request", {"rid": engine.bodies()[0]["rid"]})
        eventually(lambda: abort in engine.requests, "the request is aborted")


@pytest.mark.parametrize(
    ("garbage", "complaint"),
    [
        (b"data: {oops\n\n", "sends an event that is"),
        (b"<html>\n", "sends something else than server-sent events"),
        (b'data: {"choices":[{"token_ids":[99999999]}]}\n\n', "sends a token that the model does not have"),
    ],
)
def test_an_engine_that_sends_garbage_loses_its_streams_to_another(mock, serve, garbage, complaint):
    sound, broken = mock("vllm"), mock("vllm")
    server = serve(decode=node_of(sound, broken))
    expected = server.complete(**PROMPT).choices[0].text
    broken.before_token = lambda index: garbage if index == 7 else None
    (target,) = (r["id"] for r in settled(server, "decode", 2) if r["engine"]["url"] == broken.url)
    reply = server.complete(extra_body={"nvext": {"backend_instance_id": target}}, **PROMPT)
    assert reply.choices[0].text == expected
    assert f"the vllm engine at {broken.url} {complaint}" in server.log()


def test_an_engine_that_hangs_is_taken_out_and_comes_back(mock, serve):
    sound, slow = mock("vllm"), mock("vllm")
    server = serve(decode=node_of(sound, slow, engine_timeout="500ms"))
    settled(server, "decode", 2)
    with steady_load(server):
        slow.awake.clear()
        eventually(lambda: f"at {slow.url} does not answer" in server.log(), "the slow engine is named")
    slow.awake.set()
    settled(server, "decode", 2)


@pytest.mark.parametrize(
    ("keys", "answers", "complaint"),
    [
        ({"version": "7.0.0"}, {}, "has the unknown version '7.0.0'"),
        ({"model": "acme/other"}, {}, "serves 'acme/other', not"),
        ({}, {"/version": b"<html>"}, "answers /version with '<html>'"),
    ],
)
def test_a_wrong_server_is_named_and_gets_nothing(mock, serve, tmp_path, keys, answers, complaint):
    sound, wrong = mock("vllm"), mock("vllm", **keys)
    wrong.answers |= answers
    alone = write_graph(tmp_path / "alone.yaml", decode=node_of(wrong))
    run = subprocess.run([DYNAMO_RUN, alone, "--http-port", "0"], capture_output=True, text=True, timeout=PATIENCE_S)
    assert run.returncode == 1 and f"the vllm engine at {wrong.url} {complaint}" in run.stderr
    server = serve(decode=node_of(wrong, sound))
    for index in range(4):
        server.complete(f"Number {index}", max_tokens=2)
    assert complaint in last_failure(server) and not wrong.requests


def test_a_replica_goes_on_to_a_spare_server(mock, serve):
    engines = [mock("vllm") for _ in range(3)]
    engines[0].kill()
    server = serve(decode=node_of(*engines, replicas=1))
    for _ in range(2):
        url = settled(server, "decode", 1)[0]["engine"]["url"]
        assert server.complete(**PROMPT).usage.completion_tokens == 40
        next(engine for engine in engines if engine.url == url).kill()
        eventually(lambda url=url: url in (nodes(server)["decode"]["last_failure"] or ""), "the failure is noticed")


def test_a_plain_server_may_send_a_token_in_several_chunks(mock, serve):
    engine = mock("openai")
    server = serve(decode=node_of(engine))
    chunks = [{"choices": [{"text": letter}]} for letter in "Hello"] + [{"choices": [{"finish_reason": "stop"}]}]
    engine.complete = lambda _body: chunks
    choice = server.complete("Hi", max_tokens=3).choices[0]
    assert (choice.text, choice.finish_reason) == ("Hello", "stop")
    chunks[-1]["choices"][0]["finish_reason"] = "content_filter"
    with pytest.raises(openai.BadRequestError, match="content_filter"):
        server.complete("Hi", max_tokens=3)


def test_the_hosts_of_a_replica_meet_and_start_again_together(real_model, tmp_path):
    words = ["{host_rank}", "{leader}:{leader_port}", "{transfer_port}", "{headless}"]
    decode = {"kind": "decode", "engine": "vllm", "model": MODEL, "hosts": 2, "tensor_parallel": 2}
    graph = write_graph(tmp_path / "g.yaml", decode={**decode, "command": [*MOCK, "vllm", "{port}", *words]})
    with Cluster(tmp_path, graph.read_text()) as cluster:
        cluster.etcd.start()
        gateway, *hosts = map(cluster.start, ("gateway,router", "decode", "decode"))
        gateway.model = MODEL
        gateway.await_ready(decode=1)
        first, second = sorted(launch_of(host)["words"] for host in hosts)
        assert (first[0], second) == ("0", ["1", *first[1:], "--headless"])
        os.kill(gateway.replicas("decode")[0]["engine"]["pid"], signal.SIGKILL)
        assert gateway.complete(**PROMPT).usage.completion_tokens == 40


def test_a_key_comes_from_the_environment_and_stays_out_of_the_log(mock, serve):
    engine = mock("vllm")
    engine.key = "s3cret-key"
    server = serve(env={"ENGINE_KEY": engine.key}, decode=node_of(engine, api_key_env="ENGINE_KEY"))
    assert server.complete(**PROMPT).usage.completion_tokens == 40
    assert engine.key not in server.log() + server.request("/v1/graph")[1]


def test_streams_take_no_thread_each(mock, serve):
    engine = mock("vllm")
    server = serve(decode=node_of(engine))
    go_on = hold_at(3, engine)
    streams = [Stream(server, first=1, **PROMPT) for _ in range(20)]
    before = len(list(Path(f"/proc/{server.process.pid}/task").iterdir()))
    streams += [Stream(server, first=1, **PROMPT) for _ in range(100)]
    assert engine.streams == 120
    assert len(list(Path(f"/proc/{server.process.pid}/task").iterdir())) < before + 10
    go_on.set()
    assert len({stream.texts()[0] for stream in streams}) == 1


def test_the_load_of_other_clients_is_avoided(mock, serve):
    idle, loaded = mock("vllm"), mock("vllm")
    loaded.answers["/metrics"] = b'vllm:num_requests_running{engine="0"} 50.0\n'
    server = serve(router={"kind": "router", "policy": "least-loaded"}, decode=node_of(idle, loaded))

    def all_go_to_the_idle_one():
        before = len(loaded.bodies())
        for index in range(12):
            server.complete(f"Number {index}", max_tokens=1)
        return len(loaded.bodies()) == before

    eventually(all_go_to_the_idle_one, "the loaded engine is avoided")


@pytest.mark.parametrize("placement", ["thread", "process"])
def test_a_command_is_launched_scaled_drained_and_ended(serve, tmp_path, placement):
    words = ["a b", "$(touch x); `y`", '{"json": {"n": 1}}', "--model={model}"]
    decode = {"kind": "decode", "engine": "vllm", "model": MODEL, "placement": placement, "device": "cpu"}
    server = serve(decode={**decode, "command": [*MOCK, "vllm", "{port}", *words]})
    assert launch_of(server) == {"words": [*words[:3], f"--model={MODEL}"], "gpus": ""}

    fields = {**PROMPT, "max_tokens": 300}
    assert scale(server, "decode", 2) == 200
    both = settled(server, "decode", 2)
    streams = [Stream(server, extra_body={"nvext": {"backend_instance_id": r["id"]}}, **fields) for r in both]
    assert scale(server, "decode", 1) == 200
    assert streams[0].texts() == streams[1].texts()
    (left,) = settled(server, "decode", 1)
    (gone,) = (r["engine"]["pid"] for r in both if r["id"] != left["id"])
    eventually(lambda: not is_running(gone), "the drained engine ends")
    assert nodes(server)["decode"]["restarts"] == 0

    server.process.kill()
    eventually(lambda: not is_running(left["engine"]["pid"]), "the engine ends with its supervisor")


def test_each_replica_gets_gpus_of_its_own(serve):
    decode = {"kind": "decode", "engine": "vllm", "model": MODEL, "replicas": 2, "tensor_parallel": 2}
    server = serve(env={"CUDA_VISIBLE_DEVICES": "4,5,6,7"}, decode={**decode, "command": [*MOCK, "vllm", "{port}"]})
    assert sorted(re.findall(r'gpus\\": \\"([\d,]+)', server.log())) == ["4,5", "6,7"]


@pytest.mark.parametrize(
    ("command", "complaint"),
    [
        (["no-such-engine", "{port}"], "cannot run 'no-such-engine'"),
        (["sh", "-c", "echo out of memory; exit 3", "{port}"], "exited with status 3, after 'out of memory'"),
    ],
)
def test_a_command_that_fails_ends_the_start(real_model, tmp_path, command, complaint):
    decode = {"kind": "decode", "engine": "vllm", "model": MODEL, "command": command}
    graph = write_graph(tmp_path / "g.yaml", decode=decode)
    run = subprocess.run([DYNAMO_RUN, graph, "--http-port", "0"], capture_output=True, text=True, timeout=PATIENCE_S)
    assert run.returncode == 1 and complaint in run.stderr.splitlines()[-1]


def test_a_reload_moves_to_other_urls_with_no_failed_request(mock, serve, tmp_path):
    old, new = mock("vllm"), mock("vllm")
    server = serve(decode=node_of(old))
    with steady_load(server):
        write_graph(tmp_path / "g.yaml", decode=node_of(new))
        assert "reloaded" in reload(server)
        eventually(lambda: [r["engine"]["url"] for r in server.replicas("decode")] == [new.url], "the old one has left")
    assert scale(server, "decode", 2) == 400


def pair(mock, kind):
    modes = [{"disaggregation_mode": mode} if kind == "sglang" else {} for mode in ("prefill", "decode")]
    return mock(kind, **modes[0]), mock(kind, **modes[1])


@pytest.mark.parametrize("kind", KINDS[:3])
def test_prefill_hands_over_by_the_engines_own_handshake(mock, serve, kind):
    prefill, decode = pair(mock, kind)
    server = serve(edges=PAIRED, prefill=node_of(prefill, kind="prefill"), decode=node_of(decode))
    reply = server.complete(extra_body=WORKER_ID, **PROMPT)
    workers = reply.nvext["worker_id"]
    assert reply.usage.completion_tokens == 40 and workers["prefill_worker_id"] != workers["decode_worker_id"]
    (first,), (second,) = eventually(prefill.bodies, "prefill is asked"), decode.bodies()
    if kind == "vllm":
        assert first["max_tokens"] == 1 and first["kv_transfer_params"]["do_remote_decode"]
        assert second["kv_transfer_params"] == {"do_remote_prefill": True, "remote_port": prefill.port}
    elif kind == "trtllm":
        assert first["disaggregated_params"] == {"request_type": "context_only"}
        assert second["disaggregated_params"]["request_type"] == "generation_only"
        assert second["disaggregated_params"]["ctx_request_id"] == prefill.port
    else:
        meeting = [[body[f"bootstrap_{part}"] for part in ("host", "port", "room")] for body in (first, second)]
        assert meeting[0] == meeting[1] and meeting[0][:2] == ["127.0.0.1", 8998]
    eventually(server.is_idle, "nothing is held")


@pytest.mark.parametrize("kind", KINDS[:3])
def test_no_request_fails_when_either_side_of_a_pair_dies(mock, serve, kind):
    prefills, decodes = zip(pair(mock, kind), pair(mock, kind), strict=True)
    server = serve(edges=PAIRED, prefill=node_of(*prefills, kind="prefill"), decode=node_of(*decodes))
    with steady_load(server):
        for name, victim in (("prefill", prefills[0]), ("decode", decodes[0])):
            victim.kill()
            assert victim.url in last_failure(server, name)
    eventually(server.is_idle, "nothing is held")


def test_decode_computes_a_prompt_that_prefill_fails_at(mock, serve):
    prefill, decode = pair(mock, "vllm")
    server = serve(edges=PAIRED, prefill=node_of(prefill, kind="prefill"), decode=node_of(decode))
    prefill.refusal = (500, "the connector is broken")
    assert server.complete(**PROMPT).usage.completion_tokens == 40
    assert "kv_transfer_params" not in decode.bodies()[0]
