"""Real servers behind dynamo-run, against the same servers asked directly. scripts/engine-check.sh runs this."""

import json
import os
import signal
import subprocess
from pathlib import Path

import pytest
from graphs import Stream, nodes, scale, write_graph
from harness import DYNAMO_RUN, MODEL, ROOT, Server, eventually, user
from real_engines import BLOCK, ENVIRONMENT, START_PATIENCE_S, Engine, filled, patiently, programs_of

PORTS = {"vllm": 9100, "sglang": 9200}
GRAPHS = {"vllm": ["vllm", "vllm-disaggregated"], "sglang": ["sglang", "sglang-disaggregated", "nvl72"]}
GREEDY = {"prompt": "One, two, one, two, one, two, one,", "max_tokens": 12, "temperature": 0}
STORY = {**GREEDY, "prompt": "Once upon a time"}
COMMA, END = 28, 2


def commands_of(graph):
    report = json.loads(subprocess.check_output([DYNAMO_RUN, "check", ROOT / f"configs/{graph}.yaml", "--json"]))
    return [node["settings"]["command"] for node in report["nodes"] if "command" in node["settings"]]


@pytest.fixture(scope="module", params=PORTS)
def engine(request):
    with Engine(request.param, commands_of(request.param)[0], PORTS[request.param]) as running:
        yield running


def front(engine, folder, edges=(), deaths_expected=False, **others):
    """The graph does not say where the events are, as the server does."""
    decode = {"kind": "decode", "engine": engine.kind, "urls": [engine.url], "engine_timeout": "60s"}
    graph = write_graph(folder / "graph.yaml", ["gateway -> router -> decode", *edges], decode=decode, **others)
    return Server(graph, "--model", MODEL, env=ENVIRONMENT, deaths_expected=deaths_expected)


@pytest.fixture
def server(engine, tmp_path):
    with front(engine, tmp_path) as running:
        yield running


def ask(server, **body):
    status, reply = server.request("/v1/chat/completions" if "messages" in body else "/v1/completions", body)
    assert status == 200, reply
    return json.loads(reply)


def outcome(reply):
    choice, usage = reply["choices"][0], reply["usage"]
    text = choice["message"]["content"] if "message" in choice else choice["text"]
    return text, choice["finish_reason"], usage["prompt_tokens"], usage["completion_tokens"]


@pytest.mark.parametrize("kind", GRAPHS)
def test_the_engine_takes_every_flag_of_the_shipped_graphs(kind):
    numbers = dict.fromkeys(["tensor_parallel", "data_parallel", "expert_parallel", "gpus", "hosts", "host_rank"], 1)
    ports = dict.fromkeys(["port", "events_port", "replay_port", "transfer_port", "leader_port"], 9000)
    values = {"model": MODEL, "host": "127.0.0.1", "leader": "127.0.0.1", **numbers, **ports}
    lines = [filled(command, **values) for graph in GRAPHS[kind] for command in commands_of(graph)]
    result = subprocess.run(
        [programs_of(kind) / "python", Path(__file__).with_name("parse_flags.py")],
        input=json.dumps([*lines, [*lines[0], "--last-and-wrong"]]),
        env=os.environ | ENVIRONMENT,
        capture_output=True,
        text=True,
        timeout=START_PATIENCE_S,
    )
    assert result.stderr.endswith("unrecognized arguments: --last-and-wrong\n")


def test_greedy_replies_are_the_servers_own(engine, server):
    chat = {"messages": user("What is the capital of France?"), "max_tokens": 40, "temperature": 0}
    japanese = {**GREEDY, "prompt": "猫が好き🐈。猫が好き🐈。猫が好き🐈。", "max_tokens": 15}
    replies = [outcome(ask(server, **fields)) for fields in (STORY, chat, japanese)]
    assert replies == [outcome(engine.ask(**fields)) for fields in (STORY, chat, japanese)]
    assert "Paris" in replies[1][0]
    assert replies[1][1] == "stop"
    assert any(character > "\u3000" for character in replies[2][0].replace("\ufffd", ""))
    assert Stream(server, **japanese).texts() == [replies[2][0]]


@pytest.mark.parametrize(
    ("base", "field"),
    [
        ({}, {"repetition_penalty": 2}),
        ({"max_tokens": 24}, {"frequency_penalty": 2}),
        (STORY | {"max_tokens": 24}, {"presence_penalty": -2}),
        ({}, {"logit_bias": {str(COMMA): -100}}),
        ({}, {"stop_token_ids": [COMMA]}),
        ({}, {"stop": ["one"]}),
        ({"logit_bias": {str(END): 100}}, {"min_tokens": 4}),
        ({"logit_bias": {str(END): 100}}, {"ignore_eos": True}),
    ],
    ids=lambda fields: "-".join(fields) or "plain",
)
def test_a_field_changes_the_reply_as_it_does_on_the_server(engine, server, base, field):
    ours = outcome(ask(server, **GREEDY | base | field))
    assert ours != outcome(ask(server, **GREEDY | base))
    assert ours == outcome(engine.ask(**GREEDY | base | field))


def test_sampling_is_narrowed_and_seeded(engine, server):
    hot = STORY | {"temperature": 2, "seed": 1}
    greedy, drawn = outcome(engine.ask(**STORY)), outcome(ask(server, **hot))
    assert drawn == outcome(ask(server, **hot))
    assert drawn not in (greedy, outcome(ask(server, **hot | {"seed": 2})))
    for narrow in ({"top_k": 1}, {"top_p": 0.0001}, {"min_p": 1}):
        assert outcome(ask(server, **hot | narrow)) == greedy


def test_logprobs_are_the_servers_own(engine, server):
    ours, theirs = (
        reply["choices"][0]["logprobs"] for reply in (ask(server, **STORY, logprobs=3), engine.ask(**STORY, logprobs=3))
    )
    assert ours["tokens"] == theirs["tokens"]
    assert ours["token_logprobs"] == pytest.approx(theirs["token_logprobs"], abs=1e-3)
    assert ours["top_logprobs"] == [pytest.approx(top, abs=1e-3) for top in theirs["top_logprobs"]]


def test_a_priority_is_taken(engine, server):
    hints = {"agent_hints": {"priority": 3, "strict_priority": 2**32 - 1}}
    assert outcome(ask(server, **STORY, nvext=hints)) == outcome(engine.ask(**STORY))


def test_a_client_that_leaves_stops_the_engine(engine, server):
    before = engine.generated_tokens()
    with server.complete("Once", max_tokens=900, stream=True, extra_body={"ignore_eos": True}) as stream:
        for _ in range(5):
            next(stream)
    engine.ask(**STORY)
    assert 5 <= engine.generated_tokens() - before < 800


def blocks(first_token, count):
    """One token more than the blocks hold, as the last is always computed."""
    return {"prompt": list(range(first_token, first_token + count * BLOCK + 1)), "max_tokens": 1}


def cached_blocks(server):
    return nodes(server)["decode"]["replicas"][0]["kv"]["cached_blocks"]


def hit(server, **fields):
    """The blocks that the router expects, and those that the engine then finds."""
    reply = ask(server, **fields, nvext={"extra_fields": ["routing"]})
    expected = reply["nvext"]["routing"]["candidates"][0]["overlap_blocks"]
    return expected, reply["usage"]["prompt_tokens_details"]["cached_tokens"] / BLOCK


def test_the_router_knows_what_other_clients_have_cached_and_evicted(engine, server, tmp_path):
    assert server.replicas("decode")[0]["engine"]["kv_events"]
    engine.clear_cache()
    engine.ask(**blocks(1000, 20))
    eventually(lambda: cached_blocks(server) == 20, "the first prompt is seen")
    assert hit(server, **blocks(1000, 20)) == (20, 20)

    assert hit(server, **blocks(1000, 5), cache_salt="tenant") == (0, 0)
    eventually(lambda: cached_blocks(server) == 25, "the salted prompt is seen")
    assert hit(server, **blocks(1000, 5), cache_salt="tenant") == (5, 5)

    engine.ask(**blocks(3000, 50))
    eventually(lambda: hit(server, **blocks(3000, 50)) == (50, 50), "the long prompt is seen")
    with front(engine, tmp_path) as latecomer:
        eventually(lambda: cached_blocks(latecomer) == cached_blocks(server), "the replay gives the same view")
    expected, found = hit(server, **blocks(1000, 20))
    assert expected == found < 20


def test_a_stream_survives_the_death_of_a_launched_engine(engine, tmp_path):
    fields = STORY | {"max_tokens": 100, "ignore_eos": True}
    expected = outcome(engine.ask(**fields))[0]
    launched = {"kind": "decode", "engine": engine.kind, "command": engine.command, "replicas": 0}
    launched |= {"restart_backoff": "1h", "engine_timeout": "60s"}
    with front(engine, tmp_path, ["router -> launched"], deaths_expected=True, launched=launched) as server:
        assert scale(server, "launched", 1) == 200

        def ready():
            assert nodes(server)["launched"]["last_failure"] is None
            return [replica for replica in nodes(server)["launched"]["replicas"] if replica["state"] == "ready"]

        (victim,) = patiently(ready, "the launched engine is ready")
        nvext = {"backend_instance_id": victim["id"], "extra_fields": ["worker_id"]}
        stream = Stream(server, prompt=fields.pop("prompt"), extra_body=fields | {"nvext": nvext})
        os.kill(victim["engine"]["pid"], signal.SIGKILL)
        assert stream.texts() == [expected]
        assert stream.chunks[-1].nvext["worker_id"]["decode_worker_id"] == nodes(server)["decode"]["replicas"][0]["id"]
