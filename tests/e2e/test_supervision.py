"""Replicas that die, freeze, hang, drain and scale, while clients notice nothing."""

import json
import os
import re
import shutil
import signal
import time
from concurrent.futures import ThreadPoolExecutor

import openai
import pytest
from graphs import SIM, WORKER_ID, Stream, busy, ids, nodes, scale, settled, steady_load, texts, write_graph
from harness import AGGREGATED, BUILD, DISAGGREGATED, PATIENCE_S, Server, eventually, is_running, settings

FAULTS = pytest.mark.parametrize("fault", [signal.SIGKILL, signal.SIGSTOP], ids=["kill", "freeze"])
CAUSES = {signal.SIGKILL: "signal 9", signal.SIGSTOP: "heartbeat_timeout"}
STORY = {
    "prompt": "Once upon a time",
    "seed": 1,
    "max_tokens": 80,
    "frequency_penalty": 0.5,
    "extra_body": {"ignore_eos": True},
}


def assert_replaced(server, name, count, victim, cause):
    settled(server, name, count, without=[victim["id"]])
    assert cause in nodes(server)[name]["last_failure"]
    assert f"{name} {victim['id']} is lost" in server.log()
    eventually(lambda: not is_running(victim["pid"]), "its process is gone")
    eventually(server.is_idle, "every block is released")


@pytest.fixture(scope="module")
def watched(real_model):
    keys = settings("prefill.heartbeat_timeout=2s", "decode.heartbeat_timeout=2s", "prefill.prefill_chunk=16")
    with Server(DISAGGREGATED, *keys, deaths_expected=True) as server:
        yield server


@pytest.fixture(scope="module")
def stories(aggregated):
    """The two choices of STORY when nothing goes wrong."""
    return texts(aggregated.complete(n=2, **STORY))


@FAULTS
def test_a_stream_outlives_its_decode_worker_with_the_same_tokens(watched, stories, fault):
    resumed = watched.log().count("resuming a sequence")
    stream = Stream(watched, n=2, **STORY)
    victim = busy(watched, "decode")
    os.kill(victim["pid"], fault)
    assert stream.texts() == stories
    assert watched.log().count("resuming a sequence") > resumed
    assert_replaced(watched, "decode", 2, victim, CAUSES[fault])


@FAULTS
def test_a_stream_outlives_its_prefill_worker_with_the_same_tokens(watched, aggregated, fault):
    fields = {"prompt": f"{fault}. " + "The tide comes in. " * 80, "seed": 2, "n": 2, "max_tokens": 8}
    with ThreadPoolExecutor(1) as pool:
        reply = pool.submit(lambda: Stream(watched, **fields).texts())
        victim = busy(watched, "prefill")
        os.kill(victim["pid"], fault)
        assert reply.result() == texts(aggregated.complete(**fields))
    assert_replaced(watched, "prefill", 1, victim, CAUSES[fault])


def test_a_stream_waits_for_the_restart_of_the_only_worker(stories):
    keys = settings("decode.placement=process", "decode.heartbeat_timeout=2s")
    with Server(AGGREGATED, *keys, deaths_expected=True) as server:
        stream = Stream(server, n=2, **STORY)
        for fault, cause in CAUSES.items():
            victim = busy(server, "decode")
            os.kill(victim["pid"], fault)
            settled(server, "decode", 1, without=[victim["id"]])
            assert cause in nodes(server)["decode"]["last_failure"]
        assert stream.texts() == stories
        assert nodes(server)["decode"]["restarts"] == 2


def test_sigterm_and_scaling_move_a_stream_with_its_kv(stories):
    def assert_moved(stream, leaving, staying):
        assert stream.texts() == stories[:1]
        assert stream.chunks[-1].nvext["worker_id"]["decode_worker_id"] == staying["id"]
        # The new worker names the old one as its prefill worker only if the KV came from there.
        ending = rf"{stream.chunks[0].id} .* prefill_worker={leaving['id']} .* failovers=0 moves=1"
        eventually(lambda: re.search(ending, server.log()), "the move is logged")

    def pinned_to(worker):
        nvext = {"extra_fields": ["worker_id"], "backend_instance_id": worker["id"]}
        return Stream(server, **{**STORY, "extra_body": {"ignore_eos": True, "nvext": nvext}})

    with Server(AGGREGATED, *settings("decode.placement=process", "decode.replicas=2")) as server:
        leaving, staying = server.replicas("decode")
        stream = pinned_to(leaving)
        os.kill(leaving["pid"], signal.SIGTERM)
        assert_moved(stream, leaving, staying)

        (newest,) = (r for r in settled(server, "decode", 2, without=[leaving["id"]]) if r["id"] != staying["id"])
        stream = pinned_to(newest)
        assert scale(server, "decode", 1) == 200
        assert_moved(stream, newest, staying)
        settled(server, "decode", 1, without=[newest["id"]])
        eventually(server.is_idle, "every block is released")


@FAULTS
@pytest.mark.parametrize("name", ["router", "guard"])
def test_requests_outlive_a_router_or_a_stage(tmp_path, name, fault):
    watch = {"placement": "process", "heartbeat_timeout": "1s"}
    graph = write_graph(
        tmp_path / "graph.yaml",
        ["gateway -> guard -> router -> decode"],
        guard={"kind": "guardrail", "refuse": "codes", "redact": "bird", **watch},
        router={"kind": "router", **watch},
        decode=SIM,
    )
    with Server(graph, program=BUILD / "examples/guardrail", deaths_expected=True) as server:
        (victim,) = settled(server, name, 1)
        with steady_load(server):
            busy(server, "decode")
            os.kill(victim["pid"], fault)
            settled(server, name, 1, without=[victim["id"]])
        assert_replaced(server, name, 1, victim, CAUSES[fault])


def test_a_supervisor_that_was_stopped_does_not_blame_its_children(tmp_path):
    with Server(write_graph(tmp_path / "graph.yaml", decode={**SIM, "heartbeat_timeout": "1500ms"})) as server:
        before = ids(server)
        server.process.send_signal(signal.SIGSTOP)
        time.sleep(2)
        server.process.send_signal(signal.SIGCONT)
        assert server.complete("Hello", max_tokens=50).usage.completion_tokens == 50
        assert ids(server) == before


def test_a_crash_loop_is_reported_and_retried(real_model, tmp_path):
    model = tmp_path / "model"
    shutil.copytree(real_model, model, ignore=shutil.ignore_patterns("*.safetensors"))
    graph = write_graph(tmp_path / "graph.yaml", decode={**SIM, "model": str(model), "restart_backoff": "2ms"})
    with Server(graph, deaths_expected=True) as server:
        (model / "config.json").rename(model / "hidden")
        os.kill(server.replicas("decode")[0]["pid"], signal.SIGKILL)
        eventually(lambda: nodes(server)["decode"]["crash_loop"], "the loop is reported")
        assert "config.json" in nodes(server)["decode"]["last_failure"]
        assert any("decode is in a crash loop" in line and "config.json" in line for line in server.log().splitlines())
        assert (server.request("/live")[0], server.request("/health")[0]) == (200, 503)
        status, reply = server.request("/v1/completions", {"prompt": "Hello"})
        assert status == 503
        assert "'decode'" in json.loads(reply)["error"]["message"]

        (model / "hidden").rename(model / "config.json")
        settled(server, "decode", 1)
        assert server.complete("Hello", max_tokens=2).choices


@pytest.mark.parametrize("placement", ["thread", "process"])
def test_a_request_that_hangs_workers_fails_while_others_go_on(tmp_path, placement):
    slow = {"replicas": 2, "placement": placement, "sim_prefill_rate": 100, "step_timeout": "1s", "prefill_chunk": 4096}
    graph = write_graph(tmp_path / "graph.yaml", gateway={"kind": "gateway", "max_attempts": 2}, decode={**SIM, **slow})
    with Server(graph, deaths_expected=True) as server:
        with steady_load(server, prompt="Hi", max_tokens=10), pytest.raises(openai.APIError, match="max_attempts"):
            server.complete("poison " * 500)
        settled(server, "decode", 2)
        assert nodes(server)["decode"]["restarts"] == 2
        assert "step_timeout" in nodes(server)["decode"]["last_failure"]
        eventually(server.is_idle, "every block is released")


@pytest.mark.parametrize("placement", ["thread", "process"])
def test_scaling_under_load_fails_no_request(tmp_path, placement):
    worker = {**SIM, "placement": placement}
    graph = write_graph(
        tmp_path / "graph.yaml",
        ["gateway -> router -> prefill -> decode"],
        prefill={**worker, "kind": "prefill"},
        decode=worker,
    )
    with Server(graph) as server:
        with steady_load(server):
            for name, count in [("decode", 3), ("prefill", 2), ("router", 2), ("decode", 1), ("prefill", 1)]:
                assert scale(server, name, count) == 200
                settled(server, name, count)
            assert scale(server, "router", 1) == 200
            settled(server, "router", 1)
        assert [scale(server, *wrong) for wrong in [("nowhere", 1), ("gateway", 2), ("decode", 1025)]] == [
            404,
            400,
            400,
        ]
        scale(server, "decode", 0)
        settled(server, "decode", 0)
        assert server.request("/v1/completions", {"prompt": "Hello"})[0] == 503
        scale(server, "decode", 1)
        settled(server, "decode", 1)
        assert server.complete("Hello", max_tokens=2).choices


def test_the_only_worker_is_replaced_on_sigterm_and_ignores_sighup(tmp_path):
    with Server(write_graph(tmp_path / "graph.yaml", decode=SIM)) as server:
        (leaving,) = server.replicas("decode")
        os.kill(leaving["pid"], signal.SIGHUP)
        assert server.complete("Hi", extra_body=WORKER_ID).nvext["worker_id"]["decode_worker_id"] == leaving["id"]
        with steady_load(server):
            os.kill(leaving["pid"], signal.SIGTERM)
            settled(server, "decode", 1, without=[leaving["id"]])
        eventually(lambda: not is_running(leaving["pid"]), "it ends")
        assert nodes(server)["decode"]["restarts"] == 0


@pytest.mark.parametrize("signalled", ["server", "all", "children first"])
def test_a_stop_closes_admission_and_then_serves_all_that_was_queued(tmp_path, signalled):
    graph = write_graph(
        tmp_path / "graph.yaml",
        gateway={"kind": "gateway", "drain_timeout": "100s"},
        router={"kind": "router", "placement": "process"},
        decode={**SIM, "max_batch": 1},
    )
    with Server(graph) as server, ThreadPoolExecutor(8) as pool:
        (router,), (worker,) = server.replicas("router"), server.replicas("decode")
        # Until it is cancelled, this one keeps the others waiting.
        blocker = server.complete("Hello", max_tokens=100_000, stream=True)
        replies = [pool.submit(server.complete, "Hello", max_tokens=10) for _ in range(8)]
        eventually(lambda: server.replicas("gateway")[0]["active_requests"] == 9, "all are admitted")
        for child in [] if signalled == "server" else [router, worker]:
            os.kill(child["pid"], signal.SIGTERM)
        if signalled == "children first":
            eventually(lambda: f"{worker['id']} is draining" in server.log(), "a replacement is launched")
        server.process.send_signal(signal.SIGTERM)
        eventually(lambda: server.request("/health")[0] == 503, "admission closes")
        assert server.request("/v1/completions", {"prompt": "Hello"})[0] == 503
        blocker.close()
        assert [reply.result().usage.completion_tokens for reply in replies] == [10] * 8
        assert server.process.wait(PATIENCE_S) == 0
