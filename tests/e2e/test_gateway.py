"""Several models, pinning, overload, scaling, metrics and logs, on workers that need no model."""

import json
import os
import signal
import subprocess
import urllib.error
import urllib.request

import openai
import pytest
from harness import DYNAMO_RUN, PATIENCE_S, ROOT, Server, eventually, settings
from prometheus_client.parser import text_string_to_metric_families

SIM = ROOT / "configs/sim.yaml"
ODD_NAME = 'a "b" \\ é'
ENDLESS = {"stream": True, "max_tokens": 100_000, "extra_body": {"ignore_eos": True}}


@pytest.fixture(scope="module")
def two_models(tmp_path_factory):
    graph = tmp_path_factory.mktemp("graph") / "graph.json"
    nodes = {
        "gateway": {"kind": "gateway"},
        "router": {"kind": "router"},
        "prefill": {"kind": "prefill", "engine": "sim", "replicas": 2, "served_name": "sim"},
        "decode": {"kind": "decode", "engine": "sim", "replicas": 2, "served_name": "sim"},
        "mirror": {"kind": "decode", "engine": "echo", "served_name": ODD_NAME},
    }
    edges = ["gateway -> router -> prefill -> decode", "router -> decode", "router -> mirror"]
    graph.write_text(json.dumps({"version": 1, "nodes": nodes, "edges": edges}))
    with Server(graph, env={"DYNAMO_LOG_FORMAT": "json"}) as server:
        yield server


def node_of(server, name):
    return next(node for node in json.loads(server.request("/v1/graph")[1])["nodes"] if node["name"] == name)


def ids_of(server, name):
    return [replica["id"] for replica in node_of(server, name)["replicas"]]


def patch(server, name, replicas):
    body = json.dumps({"replicas": replicas}).encode()
    request = urllib.request.Request(f"{server.url}/v1/graph/nodes/{name}", body, method="PATCH")
    try:
        with urllib.request.urlopen(request, timeout=PATIENCE_S) as reply:
            return reply.status, json.load(reply)
    except urllib.error.HTTPError as reply:
        return reply.code, json.load(reply)


def samples(server):
    return [s for family in text_string_to_metric_families(server.request("/metrics")[1]) for s in family.samples]


def total(server, name, **labels):
    return sum(s.value for s in samples(server) if s.name == f"dynamo_{name}" and labels.items() <= s.labels.items())


def nvext_of(server, prompt="hello", headers=None, **nvext):
    body = {"nvext": {"extra_fields": ["worker_id", "routing", "timing"], **nvext}}
    return server.complete(prompt, max_tokens=2, extra_body=body, extra_headers=headers).nvext


def workers_of(server, **request):
    workers = nvext_of(server, **request)["worker_id"]
    return workers["prefill_worker_id"], workers["decode_worker_id"]


def test_each_model_has_its_own_workers(two_models):
    assert [model.id for model in two_models.client.models.list()] == ["sim", ODD_NAME]
    assert node_of(two_models, "mirror")["model"] == ODD_NAME
    assert two_models.client.completions.create(model=ODD_NAME, prompt="back").choices[0].text == "back"
    assert workers_of(two_models)[1] in ids_of(two_models, "decode")
    with pytest.raises(openai.NotFoundError, match="sim"):
        two_models.client.completions.create(model="other", prompt="a")


def test_pins_choose_the_workers(two_models):
    prefills, decodes = ids_of(two_models, "prefill"), ids_of(two_models, "decode")
    for decode in decodes:
        assert workers_of(two_models, backend_instance_id=decode) == (decode, decode)
        assert workers_of(two_models, decode_worker_id=decode)[1] == decode
        for prefill in prefills:
            assert workers_of(two_models, prefill_worker_id=prefill, decode_worker_id=decode) == (prefill, decode)
    headers = {"x-dynamo-worker-instance-id": str(decodes[0]), "x-prefill-instance-id": str(prefills[1])}
    assert workers_of(two_models, headers=headers, decode_worker_id=decodes[1]) == (prefills[1], decodes[0])
    for unfit in (12345, prefills[0], *ids_of(two_models, "mirror")):
        with pytest.raises(openai.BadRequestError, match=str(unfit)):
            workers_of(two_models, decode_worker_id=unfit)


def test_routing_shows_every_candidate_and_its_overlap(two_models):
    prompt = "a prompt of several blocks " * 8
    warm = ids_of(two_models, "decode")[0]
    nvext_of(two_models, prompt, backend_instance_id=warm)

    def once_indexed():
        nvext = nvext_of(two_models, prompt)
        return any(c["worker_id"] == warm and c["overlap_blocks"] > 0 for c in nvext["routing"]["candidates"]) and nvext

    nvext = eventually(once_indexed, "the router knows the blocks")
    routing, workers = nvext["routing"], nvext["worker_id"]
    assert (routing["policy"], [routing["router_id"]]) == ("cost", ids_of(two_models, "router"))
    everyone = {*ids_of(two_models, "prefill"), *ids_of(two_models, "decode")}
    assert {c["worker_id"] for c in routing["candidates"]} == everyone
    chosen = {c["worker_id"] for c in routing["candidates"] if c["chosen"]}
    assert chosen == {workers["prefill_worker_id"], workers["decode_worker_id"]}
    assert {"aggregated_seconds", "disaggregated_seconds"} <= routing.keys()
    assert nvext["timing"]["router_queue_depth"] == 0


def test_metrics_parse_and_follow_the_requests(two_models):
    names = ["frontend_requests_total", "frontend_output_tokens_total", "frontend_time_to_first_token_seconds_count"]
    before = [total(two_models, name, model=ODD_NAME) for name in names]
    two_models.client.completions.create(model=ODD_NAME, prompt="12345")
    assert [total(two_models, name, model=ODD_NAME) - old for name, old in zip(names, before, strict=True)] == [1, 5, 1]
    assert total(two_models, "router_overhead_total_ms_count") > 0
    assert total(two_models, "component_total_blocks", node="mirror") > 0
    eventually(lambda: total(two_models, "component_requests_total", model=ODD_NAME) > 0, "the worker has counted it")
    series = [(s.name, *sorted(s.labels.items())) for s in samples(two_models)]
    assert len(series) == len(set(series))
    assert {"0.001", "0.002", "0.005", "0.1"} <= {s.labels.get("le") for s in samples(two_models)}

    with two_models.complete("a", **ENDLESS) as stream:
        next(stream)
        assert total(two_models, "frontend_active_requests") == 1
    eventually(lambda: total(two_models, "frontend_model_cancellation_total") == 1, "the client is seen to leave")


def test_the_log_is_json_with_request_ids_and_no_prompt(two_models):
    reply = two_models.chat("a secret", max_tokens=3, extra_headers={"x-request-id": 'mine "1"'})
    assert reply._request_id == 'mine "1"'
    lines = [json.loads(line) for line in two_models.log().splitlines()]
    [fields] = [line["fields"] for line in lines if line["fields"].get("request_id") == 'mine "1"']
    assert (fields["model"], fields["status"], fields["completion_tokens"]) == ("sim", "success", 3)
    assert fields["decode_worker"] in ids_of(two_models, "decode")
    assert "secret" not in two_models.log()


def test_errors_metrics_and_the_log_name_what_an_operator_looks_for():
    keys = settings("prefill.replicas=1", "decode.replicas=1")
    with Server(SIM, *keys, env={"DYNAMO_LOG_FORMAT": "json"}) as server:
        fields = {"node": "decode", "replica_id": ids_of(server, "decode")[0]}
        assert "prefill, decode" in patch(server, "decoder", 0)[1]["error"]["message"]
        zeros = {s.name for s in samples(server) if s.value == 0 and s.labels.get("model") == "sim"}
        assert {f"dynamo_frontend_model_{what}_total" for what in ("cancellation", "rejection")} <= zeros
        patch(server, "prefill", 0)
        patch(server, "decode", 0)
        eventually(lambda: not ids_of(server, "prefill") + ids_of(server, "decode"), "the workers have gone")
        assert "the node 'decode' has no replica" in server.request("/health")[1]
        assert fields in [json.loads(line)["fields"] for line in server.log().splitlines() if "has drained" in line]


def test_requests_from_the_console_are_not_logged():
    result = subprocess.run([DYNAMO_RUN, "in=stdin", "out=echo"], input="a", capture_output=True, text=True, check=True)
    assert (result.stdout, "request ended" in result.stderr) == ("a\n", False)


def test_a_full_queue_refuses_a_stream_before_its_headers():
    keys = settings("gateway.overload_status=529", "router.max_queue=0", "decode.max_batch=1")
    with Server("in=http", "out=sim", *keys) as server, server.complete("a", **ENDLESS) as running:
        next(running)
        with pytest.raises(openai.APIStatusError) as refusal:
            server.complete("b", stream=True)
        assert (refusal.value.status_code, refusal.value.code) == (529, "overloaded")
        assert int(refusal.value.response.headers["retry-after"]) >= 1
        assert total(server, "frontend_model_rejection_total") == 1
        eventually(lambda: total(server, "frontend_router_queue_backpressure_total") == 1, "the router has counted it")


def test_scaling_and_deaths_show_in_the_graph_and_the_metrics():
    with Server(SIM, *settings("prefill.replicas=1", "decode.replicas=1"), deaths_expected=True) as server:
        assert [patch(server, *wrong)[0] for wrong in (("other", 1), ("decode", 100_000))] == [404, 400]
        [first] = node_of(server, "decode")["replicas"]
        with server.complete("a", **ENDLESS) as stream:
            next(stream)
            status, node = patch(server, "decode", 2)
            assert (status, node["name"], node["wanted"]) == (200, "decode", 2)
            eventually(lambda: total(server, "graph_replicas", node="decode", state="ready") == 2, "a second replica")
            os.kill(first["pid"], signal.SIGKILL)
            ongoing = {"migration_type": "ongoing_request"}
            eventually(lambda: next(stream) and total(server, "frontend_model_migration_total", **ongoing), "failover")

        eventually(lambda: total(server, "graph_restarts_total", node="decode") == 1, "the restart is counted")
        node = node_of(server, "decode")
        assert (node["restarts"], node["crash_loop"], bool(node["last_failure"])) == (1, False, True)
        assert str(first["id"]) not in server.request("/metrics")[1]
