"""Agent hints, pins, tenants and speculative prefill as OpenAI's client sees them, on workers that need no model."""

import json

import openai
import pytest
from graphs import write_graph
from harness import BUILD, PATIENCE_S, Server, eventually, user
from prometheus_client.parser import text_string_to_metric_families

BLOCK = 16
ECHO = {"kind": "decode", "engine": "echo", "block_size": BLOCK}
TEMPLATE = "{% for m in messages %}<{{ m.role }}>{{ m.content }}</>{% endfor %}<assistant>"
SPECULATE = {"agent_hints": {"speculative_prefill": True}}


def graph_in(folder, edges=("gateway -> router -> decode",), max_pin_ttl="10m", **nodes):
    template = folder / "template.jinja"
    template.write_text(TEMPLATE)
    gateway = {"kind": "gateway", "chat_template": str(template), "max_pin_ttl": max_pin_ttl, "max_sequences": 1}
    return write_graph(folder / "graph.yaml", edges, **{"gateway": gateway, "decode": ECHO, **nodes})


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with Server(graph_in(tmp_path_factory.mktemp("graph")), env={"DYNAMO_LOG_FORMAT": "json"}) as running:
        yield running


def total(server, name, **labels):
    samples = [s for family in text_string_to_metric_families(server.request("/metrics")[1]) for s in family.samples]
    return sum(s.value for s in samples if s.name == name and labels.items() <= s.labels.items())


def speculations(server, outcome):
    return total(server, "dynamo_frontend_speculative_prefills_total", outcome=outcome)


def cached(reply):
    return reply.usage.prompt_tokens_details.cached_tokens


def second_turn(server, question, nvext, **fields):
    """Returns what was cached of the second turn, and what its whole blocks before the user's message hold."""
    before = speculations(server, "completed")
    answer = server.chat(question, max_tokens=30, extra_body={"nvext": nvext}, **fields).choices[0].message.content
    if nvext:
        eventually(lambda: speculations(server, "completed") > before, "the speculation is done")
    history = [*user(question), {"role": "assistant", "content": answer}, *user("And then?")]
    shared = len(f"<user>{question}</><assistant>{answer}</><user>")
    return cached(server.chat(history, max_tokens=1, **fields)), shared // BLOCK * BLOCK


def test_hints_change_no_token(server):
    hints = {"priority": -7, "strict_priority": 2, "latency_sensitivity": 0.5, "osl": 1, "prefix_id": "x", "iat": None}
    headers = {"x-dynamo-request-priority": "9", "x-dynamo-request-strict-priority": "1"}
    reply = server.complete("Hello there", extra_body={"nvext": {"agent_hints": hints}}, extra_headers=headers)
    assert reply.choices[0].text == "Hello there"


@pytest.mark.parametrize(
    ("nvext", "headers", "param"),
    [
        ({"agent_hints": {"priority": 2**31}}, {}, "nvext.agent_hints.priority"),
        ({"agent_hints": {"osl": "long"}}, {}, "nvext.agent_hints.osl"),
        ({}, {"x-dynamo-request-strict-priority": "-1"}, "x-dynamo-request-strict-priority"),
        ({"cache_control": {"type": "ephemeral", "ttl": "soon"}}, {}, "nvext.cache_control.ttl"),
        ({"cache_control": {"type": "ephemeral", "ttl": 0}}, {}, "nvext.cache_control.ttl"),
        ({"cache_control": {"type": "forever"}}, {}, "nvext.cache_control.type"),
    ],
)
def test_a_bad_hint_is_refused_by_name(server, nvext, headers, param):
    with pytest.raises(openai.BadRequestError, match=param) as refusal:
        server.chat("Hi", stream=True, extra_body={"nvext": nvext}, extra_headers=headers)
    assert refusal.value.param == param


@pytest.mark.parametrize("route", ["chat", "complete"])
def test_a_gateway_that_allows_no_pins_says_so(tmp_path, route):
    body = {"nvext": {"cache_control": {"type": "ephemeral", "ttl": "30s"}}}
    nothing = {"cache_control": {"type": "ephemeral", "ttl_seconds": 0, "pinned_tokens": 0}}
    with Server(graph_in(tmp_path, max_pin_ttl="0s")) as server:
        ask = getattr(server, route)
        assert ask("x" * 100, extra_body=body).nvext == nothing
        assert list(ask("x" * 100, stream=True, extra_body=body))[-1].nvext == nothing
        assert server.replicas("decode")[0]["kv"]["pinned_blocks"] == 0


def test_a_tenant_finds_only_its_own_prefixes(server):
    def ask(headers=None, **body):
        body.setdefault("nvext", {})["extra_fields"] = ["cache"]
        reply = server.complete("Tenants. " * 10, max_tokens=1, extra_body=body, extra_headers=headers)
        assert reply.nvext["cache"]["device_tokens"] == cached(reply)
        return cached(reply)

    assert ask({"x-tenant-id": "a"}) == 0
    assert ask({"x-tenant-id": "b"}, cache_salt="a", nvext={"cache_salt": "a"}) == 0
    assert ask() == 0
    assert ask(cache_salt="a") == ask({"x-tenant-id": "b"}, cache_salt="c") == 0
    assert ask({"x-tenant-id": "a"}) == ask({"x-tenant-id": "b"}, cache_salt="a") == 80


def test_a_speculation_warms_the_next_turn_of_its_tenant_and_is_no_request(server):
    question = "What comes next, and why?"  # The reply ends 5 tokens before a block does.
    question += "?" * ((BLOCK - 5 - len(f"<user>{question}</><assistant>") - 30) % BLOCK)
    cold, whole = second_turn(server, question, {}, extra_headers={"x-tenant-id": "cold"})
    assert cold == whole - BLOCK

    requests, lines = total(server, "dynamo_frontend_requests_total"), server.log().count("request ended")
    assert second_turn(server, question, SPECULATE, extra_headers={"x-tenant-id": "warm"}) == (whole, whole)
    assert total(server, "dynamo_frontend_requests_total") == requests + 2
    assert server.log().count("request ended") == lines + 2
    assert cached(server.chat(question, max_tokens=1)) == 0
    assert json.loads(server.log().splitlines()[-1])["fields"]["cached_tokens"] == 0


def test_a_speculation_passes_the_stages_and_warms_the_prefill_worker(tmp_path):
    guard = {"kind": "guardrail", "refuse": "</><user>", "redact": "bird"}
    edges = ["gateway -> guard -> router -> prefill -> decode"]
    prefill = {**ECHO, "kind": "prefill"}
    with Server(
        graph_in(tmp_path, edges, guard=guard, prefill=prefill), program=BUILD / "examples/guardrail"
    ) as server:
        server.chat("Tell me of a bird.", max_tokens=30, extra_body={"nvext": SPECULATE})
        eventually(lambda: speculations(server, "refused"), "the stage refuses the speculation")

    graph = graph_in(tmp_path, edges, guard={**guard, "refuse": "codes"}, prefill=prefill)
    with Server(graph, program=BUILD / "examples/guardrail") as server:
        found, whole = second_turn(server, "Tell me of a bird, and take your time.", SPECULATE)
        assert found >= whole


def test_a_running_speculation_takes_no_place_and_holds_up_no_stop(tmp_path):
    sim = {"engine": "sim", "sim_step": "0s", "prefill_chunk": BLOCK}
    nodes = {"prefill": {**sim, "kind": "prefill", "sim_prefill_rate": 100}, "decode": {**sim, "kind": "decode"}}
    with Server(graph_in(tmp_path, ["gateway -> router -> prefill -> decode"], **nodes)) as server:
        server.chat("Hi", max_tokens=3000, extra_body={"ignore_eos": True, "nvext": SPECULATE})
        eventually(lambda: server.replicas("prefill")[0]["kv"]["used_blocks"], "the speculation runs")
        assert server.replicas("gateway")[0]["active_requests"] == 0
        server.process.terminate()
        server.process.wait(PATIENCE_S)
        assert "running sequences have" not in server.log()
