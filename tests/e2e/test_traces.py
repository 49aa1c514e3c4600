"""OTLP traces and the record of recent requests."""

import json
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import openai
import pytest
from graphs import SIM, write_graph
from harness import Server, eventually

TRACE, PARENT = "4bf92f3577b34da6a3ce929d0e0e4736", "00f067aa0ba902b7"


class Collector(BaseHTTPRequestHandler):
    def do_POST(self):
        (resource,) = json.loads(self.rfile.read(int(self.headers["Content-Length"])))["resourceSpans"]
        self.server.seen.add((self.path, self.headers["x-token"], json.dumps(resource["resource"])))
        self.server.spans += resource["scopeSpans"][0]["spans"]
        self.send_response(200)
        self.end_headers()

    def log_message(self, *_):
        pass


@pytest.fixture
def collector():
    with HTTPServer(("127.0.0.1", 0), Collector) as server:
        server.spans, server.seen = [], set()
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        yield server
        server.shutdown()


def traced(folder, port, **keys):
    gateway = {"kind": "gateway", "otlp_endpoint": f"http://127.0.0.1:{port}", **keys}
    env = {"OTEL_EXPORTER_OTLP_HEADERS": "x-token=a%20b", "OTEL_SERVICE_NAME": "shop"}
    return Server(write_graph(folder / "graph.json", gateway=gateway, decode=SIM), env=env)


def attributes(span):
    return {each["key"]: next(iter(each["value"].values())) for each in span["attributes"]}


def test_spans_join_the_callers_trace_and_are_sent_before_the_end(collector, tmp_path):
    with traced(tmp_path, collector.server_port) as server:
        for name, parent in {
            "joined": f"00-{TRACE}-{PARENT}-01",
            "unsampled": f"00-{TRACE}-{PARENT}-00",
            "malformed": f"00-{TRACE}-{'0' * 16}-01",
        }.items():
            headers = {"traceparent": parent, "tracestate": "a=1", "x-request-id": name}
            server.complete("a secret", max_tokens=4, extra_headers=headers)
        with pytest.raises(openai.BadRequestError):
            server.complete("a secret", top_p=7, extra_headers={"x-request-id": "wrong"})
        assert f"trace_id={TRACE}" in server.log()
    roots = {attributes(span)["dynamo.request_id"]: span for span in collector.spans if span["kind"] == 2}
    assert roots.keys() == {"joined", "malformed", "wrong"}
    joined = roots["joined"]
    assert (joined["traceId"], joined["parentSpanId"], joined["traceState"]) == (TRACE, PARENT, "a=1")
    assert attributes(joined)["gen_ai.usage.output_tokens"] == "4"
    assert roots["malformed"]["traceId"] != TRACE
    assert roots["wrong"]["status"]["code"] == 2
    phases = [span for span in collector.spans if span["parentSpanId"] == joined["spanId"]]
    assert {"prefill", "decode"} <= {span["name"] for span in phases}
    for span in phases:
        times = [
            joined["startTimeUnixNano"],
            span["startTimeUnixNano"],
            span["endTimeUnixNano"],
            joined["endTimeUnixNano"],
        ]
        assert times == sorted(times)
    ((path, token, resource),) = collector.seen
    assert (path, token) == ("/v1/traces", "a b")
    assert "shop" in resource
    assert "secret" not in json.dumps(collector.spans)


def test_sampling_spares_only_the_traces_that_start_here(collector, tmp_path):
    with traced(tmp_path, collector.server_port, otlp_sample=0) as server:
        server.complete("a", max_tokens=1)
        server.complete("a", max_tokens=1, extra_headers={"traceparent": f"00-{TRACE}-{PARENT}-01"})
    assert {span["traceId"] for span in collector.spans} == {TRACE}


def test_a_collector_that_is_down_costs_no_request(tmp_path):
    with HTTPServer(("127.0.0.1", 0), Collector) as closed:
        port = closed.server_port
    with traced(tmp_path, port) as server:
        assert server.complete("a", max_tokens=1).choices
        eventually(lambda: "the collector has missed some traces" in server.log(), "the loss is logged")
