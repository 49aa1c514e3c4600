"""SIGHUP and the graph file."""

import os
import pty
import shutil
import signal
import socket
import subprocess

import openai
import pytest
from graphs import SIM, Stream, ids, reload, scale, settled, steady_load, texts, write_graph
from harness import BUILD, DYNAMO_RUN, PATIENCE_S, Server, eventually

PAIRED = ["gateway -> router -> prefill -> decode"]
TWO_MODELS = ["gateway -> router -> decode", "router -> other"]


def models(server):
    return [model.id for model in server.client.models.list().data]


def pair(**keys):
    return {"prefill": {**SIM, "kind": "prefill", "replicas": 2, **keys}, "decode": {**SIM, "replicas": 2, **keys}}


def test_only_changed_nodes_are_rolled_and_no_request_fails(tmp_path):
    graph = write_graph(tmp_path / "graph.yaml", PAIRED, **pair())

    def roll(changed, **new_nodes):
        before = ids(server)
        write_graph(graph, PAIRED, **new_nodes)
        assert "reloaded" in reload(server)
        for name in changed:
            settled(server, name, len(before[name]), without=before[name])
        assert {name for name, now in ids(server).items() if now != before[name]} == set(changed)

    with Server(graph) as server, steady_load(server):
        roll([], **pair(), gateway={"kind": "gateway", "max_choices": 2})
        with pytest.raises(openai.BadRequestError, match="max_choices"):
            server.complete("Hello", n=3)
        roll(["decode"], **{**pair(), "decode": {**pair()["decode"], "max_batch": 8}})
        roll(["prefill", "decode"], **pair(block_size=32))
        roll(["router"], **pair(block_size=32), router={"kind": "router", "placement": "process"})


def test_a_count_from_the_api_lasts_until_the_file_changes_it(tmp_path):
    graph = write_graph(tmp_path / "graph.yaml", decode=SIM)
    with Server(graph) as server:
        scale(server, "decode", 3)
        before = [replica["id"] for replica in settled(server, "decode", 3)]
        write_graph(graph, decode={**SIM, "max_batch": 8})
        reload(server)
        settled(server, "decode", 3, without=before)
        write_graph(graph, decode={**SIM, "max_batch": 8, "replicas": 2})
        reload(server)
        settled(server, "decode", 2)


def test_a_model_comes_and_goes_under_load(tmp_path):
    graph = write_graph(tmp_path / "graph.yaml", decode=SIM)
    fields = {"model": "second", "prompt": "Hello", "max_tokens": 200, "seed": 1}
    with Server(graph) as server, steady_load(server):
        before = ids(server)
        write_graph(graph, TWO_MODELS, decode=SIM, other={**SIM, "served_name": "second", "max_batch": 1})
        assert "reloaded" in reload(server)
        assert models(server) == ["sim", "second"]
        running, queued = (server.client.completions.create(stream=True, **fields) for _ in range(2))

        write_graph(graph, decode=SIM)
        assert "reloaded" in reload(server)
        assert models(server) == ["sim"]
        with pytest.raises(openai.NotFoundError):
            server.client.completions.create(**fields)
        first, second = ("".join(chunk.choices[0].text for chunk in stream) for stream in (running, queued))
        assert first == second
        assert len(first) == 200
        eventually(lambda: "has drained" in server.log(), "the worker ends")
        eventually(lambda: ids(server) == before, "the gateway sees it leave")


def test_requests_that_are_being_tokenized_outlast_a_change_of_their_model(real_model, tmp_path):
    def serving(folder):
        worker = {**SIM, "placement": "thread", "model": folder, "served_name": "same", "sim_prefill_rate": 10**8}
        return write_graph(tmp_path / "graph.yaml", decode=worker)

    for name in ("m0", "m1"):
        (tmp_path / name).symlink_to(real_model)
    prompts = ["count the waves " * 2000] * 8
    with Server(serving("./m0")) as server, steady_load(server, clients=3, prompt=prompts, max_tokens=1):
        for turn in range(1, 9):
            serving(f"./m{turn % 2}")
            assert "reloaded" in reload(server)


@pytest.mark.parametrize("placement", ["thread", "process"])
def test_a_load_that_hangs_fails_the_reload_and_does_not_hold_up_the_stop(real_model, tmp_path, placement):
    stuck = tmp_path / "stuck"
    shutil.copytree(real_model, stuck, ignore=shutil.ignore_patterns("*.safetensors"))
    os.mkfifo(stuck / "model.safetensors.index.json")
    graph = write_graph(tmp_path / "graph.yaml", decode=SIM)
    # A child that stopped answering while it loads would be failed for its heartbeat first.
    keys = {"model": str(stuck), "placement": placement, "heartbeat_timeout": "1s", "start_timeout": "1500ms"}
    with Server(graph) as server:
        write_graph(graph, TWO_MODELS, decode=SIM, other={"kind": "decode", **keys})
        assert "other cannot start: it has not loaded within its start_timeout" in reload(server)
        assert server.complete("Hello", max_tokens=2).choices


def test_a_stage_comes_and_goes_under_load(tmp_path):
    graph = write_graph(tmp_path / "graph.yaml", decode=SIM)
    guard = {"kind": "guardrail", "refuse": "codes", "redact": "bird"}
    with Server(graph, program=BUILD / "examples/guardrail") as server, steady_load(server):
        write_graph(graph, ["gateway -> guard -> router -> decode"], guard=guard, decode=SIM)
        assert "reloaded" in reload(server)
        assert server.request("/v1/completions", {"prompt": "the codes"})[0] == 403
        write_graph(graph, decode=SIM)
        assert "reloaded" in reload(server)
        eventually(lambda: server.request("/v1/completions", {"prompt": "the codes"})[0] == 200, "the stage is gone")


def test_a_new_model_is_served_while_the_stages_that_do_not_know_it_are_rolled(tmp_path):
    guard = {"kind": "guardrail", "refuse": "codes", "redact": "bird", "replicas": 8, "placement": "process"}
    chain = "gateway -> guard -> router -> decode"
    graph = write_graph(tmp_path / "graph.yaml", [chain], guard=guard, decode=SIM)
    with Server(graph, program=BUILD / "examples/guardrail") as server:
        before = ids(server)
        write_graph(graph, [chain, "router -> other"], guard=guard, decode=SIM, other={**SIM, "engine": "echo"})
        assert "reloaded" in reload(server)
        with steady_load(server, model="echo", prompt="a bird"):
            settled(server, "guard", 8, without=before["guard"])
        assert texts(server.client.completions.create(model="echo", prompt="a bird")) == ["a [redacted]"]


def test_a_graph_that_cannot_run_leaves_all_as_it_is(real_model, tmp_path):
    damaged = tmp_path / "damaged"
    shutil.copytree(real_model, damaged, ignore=shutil.ignore_patterns("*.safetensors"))
    with (real_model / "model.safetensors").open("rb") as weights:
        (damaged / "model.safetensors").write_bytes(weights.read(1 << 20))
    graph = write_graph(tmp_path / "graph.yaml", decode=SIM)
    changed = {**SIM, "max_batch": 8}
    native = {"kind": "decode", "placement": "process"}

    def assert_refused(cause):
        outcome = reload(server)
        assert "reload failed" in outcome
        assert cause in outcome
        eventually(lambda: ids(server) == before, "what the trial started has ended")
        assert models(server) == ["sim"]

    with Server(graph, env={"HF_HUB_OFFLINE": "1"}) as server, steady_load(server, clients=2):
        before = ids(server)
        graph.write_text("version: 1\nnodes: [")
        assert_refused(str(graph))
        graph.unlink()
        assert_refused("cannot read")
        for model, cause in [("nobody/nothing", "nobody/nothing"), (str(damaged), "truncated")]:
            write_graph(graph, TWO_MODELS, decode=changed, other={**native, "model": model})
            assert_refused(cause)
        write_graph(graph, decode={**SIM, "kv_cache": "1KiB"})
        assert_refused("decode cannot start")
        write_graph(graph, decode=changed, gateway={"kind": "gateway", "max_body": "1MiB"})
        assert_refused("gateway.max_body")
        second = {"kind": "gateway", "http": False}
        write_graph(graph, ["gateway -> router -> decode", "second -> router"], decode=changed, second=second)
        assert_refused("'second'")

        write_graph(graph, decode=changed)
        assert "reloaded" in reload(server)
        settled(server, "decode", 1, without=before["decode"])


def test_a_real_stream_keeps_its_tokens_through_a_roll(real_model, aggregated, tmp_path):
    worker = {"kind": "decode", "model": str(real_model), "kv_cache": "64MiB"}
    fields = {"prompt": "Once upon a time", "seed": 3, "max_tokens": 80, "extra_body": {"ignore_eos": True}}
    graph = write_graph(tmp_path / "graph.yaml", decode=worker)
    with Server(graph) as server:
        before = ids(server)
        stream = Stream(server, **fields)
        write_graph(graph, decode={**worker, "block_size": 32})
        assert "reloaded" in reload(server)
        assert stream.texts() == texts(aggregated.complete(**fields))
        settled(server, "decode", 1, without=before["decode"])


@pytest.fixture
def silent_hub(tmp_path):
    """A listener that never answers, and the variables that make it the model hub."""
    with socket.create_server(("127.0.0.1", 0)) as listener:
        listener.settimeout(PATIENCE_S)
        endpoint = f"http://127.0.0.1:{listener.getsockname()[1]}"
        yield listener, {"HF_ENDPOINT": endpoint, "HF_HUB_CACHE": str(tmp_path), "HF_HUB_OFFLINE": "0", "no_proxy": "*"}


def test_a_sighup_during_a_reload_is_applied_after_it_and_sigterm_cuts_one_short(tmp_path, silent_hub):
    listener, env = silent_hub
    graph = write_graph(tmp_path / "graph.yaml", decode=SIM)

    def begin_endless_reload():
        write_graph(graph, decode={**SIM, "model": "somebody/something"})
        server.process.send_signal(signal.SIGHUP)
        connection, _ = listener.accept()
        connection.recv(4096)
        return connection

    with Server(graph, env=env) as server:
        with begin_endless_reload() as connection:
            write_graph(graph, decode={**SIM, "replicas": 2})
            server.process.send_signal(signal.SIGHUP)
            connection.sendall(b"HTTP/1.1 403 Forbidden\r\nContent-Length: 0\r\nConnection: close\r\n\r\n")
        settled(server, "decode", 2)
        with begin_endless_reload():
            server.process.send_signal(signal.SIGTERM)
            assert server.process.wait(PATIENCE_S) == 0
        assert "shutting down" in server.log()


def test_a_sighup_during_the_start_does_not_end_the_program(tmp_path, silent_hub):
    listener, env = silent_hub
    graph = write_graph(tmp_path / "graph.yaml", decode={**SIM, "model": "somebody/something"})
    command = [DYNAMO_RUN, graph, "--http-port", "0"]
    with subprocess.Popen(command, env={**os.environ, **env}, stderr=subprocess.PIPE, text=True) as process:
        with listener.accept()[0] as connection:
            connection.recv(4096)
            process.send_signal(signal.SIGHUP)
            connection.sendall(b"HTTP/1.1 403 Forbidden\r\nContent-Length: 0\r\nConnection: close\r\n\r\n")
        assert "403" in process.communicate(timeout=PATIENCE_S)[1]
        assert process.returncode == 1


def test_sighup_ends_a_generated_graph_and_a_chat_on_a_terminal(tmp_path):
    with Server("in=http", "out=echo", deaths_expected=True) as server:
        server.process.send_signal(signal.SIGHUP)
        assert server.process.wait(PATIENCE_S) == -signal.SIGHUP

    ours, theirs = pty.openpty()
    command = [DYNAMO_RUN, write_graph(tmp_path / "graph.yaml", decode=SIM), "in=text"]
    with os.fdopen(ours), subprocess.Popen(command, stdin=theirs, stderr=subprocess.PIPE, text=True) as chat:
        os.close(theirs)
        next(line for line in chat.stderr if "Ctrl-D" in line)
        chat.send_signal(signal.SIGHUP)
        assert chat.wait(PATIENCE_S) == -signal.SIGHUP
