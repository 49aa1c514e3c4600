"""The live page in a real browser, and the Grafana dashboard."""

import json
import re
import shutil
from contextlib import contextmanager

import pytest
from graphs import nodes, settled, write_graph
from harness import PATIENCE_S, ROOT, Server, eventually, skip
from prometheus_client.parser import text_string_to_metric_families

try:
    from playwright.sync_api import expect, sync_playwright
except ImportError:
    sync_playwright = None

NAME = "<i>echo</i>"
MARKUP = '<img src="x" onerror="alert(1)"><script>alert(2)</script> &amp; <i>there</i>'
CONDITIONAL = ("gateway -> router -> prefill -> decode", "router -> decode")
SIM = {"kind": "decode", "engine": "sim"}
# Shortens the wait between polls, which would be most of these tests' time.
HURRY = "{ const later = setTimeout; window.setTimeout = (action, ms) => later(action, ms / 4); }"


@pytest.fixture(scope="module")
def browser():
    program = shutil.which("chromium")
    if program is None or sync_playwright is None:
        skip("this needs chromium and the packages of scripts/requirements/browser.txt")
    expect.set_options(timeout=PATIENCE_S * 1000)
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=program)


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    """Two models: an echo, and a simulated one with both pools and a host tier."""
    graph = write_graph(
        tmp_path_factory.mktemp("page") / "g.yaml",
        (*CONDITIONAL, "router -> echo"),
        prefill={**SIM, "kind": "prefill"},
        decode={**SIM, "replicas": 9, "kv_cache": "16MiB", "host_cache": "16MiB"},
        echo={"kind": "decode", "engine": "echo", "served_name": NAME, "replicas": 2},
    )
    with Server(graph) as running:
        settled(running, "decode", 9)
        settled(running, "echo", 2)
        yield running


@contextmanager
def visit(browser, server, guard=None):
    """The server's page, which may neither log an error nor ask any other host for anything.

    `guard` stands before the API, and the requests that it fails are no fault.
    """
    faults = []

    def logged(message):
        excused = guard and message.text.startswith("Failed to load resource")
        if message.type == "error" and not excused:
            faults.append(message.text)

    def requested(request):
        if not request.url.startswith((f"{server.url}/", "data:")):
            faults.append(request.url)

    with browser.new_context(reduced_motion="reduce") as context:
        page = context.new_page()
        page.set_default_timeout(PATIENCE_S * 1000)
        page.on("console", logged)
        page.on("request", requested)
        page.on("pageerror", lambda error: faults.append(str(error)))
        page.add_init_script(HURRY)
        if guard:
            page.route(re.compile("/v1/|/metrics$"), guard)
        page.goto(server.url)
        yield page
    assert faults == []


def say(page, model, text):
    page.get_by_label("Model", exact=True).select_option(model)
    page.get_by_label("Message").fill(text)
    page.get_by_label("Message").press("Enter")
    return page.locator(".turn.assistant").last


def test_the_graph_is_drawn_and_a_node_lists_its_replicas(browser, server):
    with visit(browser, server) as page:
        expect(page.locator("#status")).to_have_text("Live")
        expect(page.locator(".edge")).to_have_count(5)
        drawn = {name: page.locator(f".node[data-key={name}]") for name in nodes(server)}
        for name, node in nodes(server).items():
            expect(drawn[name].locator(".replica.ready")).to_have_count(len(node["replicas"]))
        lefts = [drawn[name].bounding_box()["x"] for name in ("gateway", "router", "prefill", "decode")]
        assert lefts == sorted(set(lefts))

        drawn["decode"].press("Enter")
        ids = [str(replica["id"]) for replica in nodes(server)["decode"]["replicas"]]
        assert sorted(page.locator("#replicas td:first-child").all_inner_texts()) == sorted(ids)

        page.set_viewport_size({"width": 360, "height": 700})
        eventually(lambda: page.evaluate("document.documentElement.scrollWidth") <= 360, "the page fits a phone")


def test_a_chat_stays_text_and_shows_in_the_charts_and_the_requests(browser, server):
    with visit(browser, server) as page:
        reply = say(page, NAME, MARKUP)
        expect(reply.locator(".content")).to_contain_text(MARKUP)
        expect(reply.locator(".hint")).to_contain_text(NAME)
        reply = say(page, NAME, "And again")
        expect(reply.locator(".hint")).to_contain_text("tokens")
        expect(reply.locator(".content")).to_contain_text(re.compile("onerror.*And again", re.DOTALL))

        expect(page.locator("[data-key=ttft] .trace").first).to_have_attribute("d", re.compile(r"^M\d"))
        expect(page.locator("[data-key=tiers] .legend")).to_contain_text("host")
        expect(page.locator("button.request").nth(1)).to_contain_text(NAME)
        request = page.locator("button.request").first
        expect(request.locator(".bar")).to_have_attribute("aria-label", re.compile(r"(prefill|decode) \S+ m?s"))
        request.click()
        expect(page.locator(".reason")).to_contain_text(re.compile(r"echo #\d+ (had|tied for) the lowest predicted"))
        expect(page.get_by_label("Candidates").locator("tbody tr")).to_have_count(2)
        expect(page.locator("tr.chosen")).to_have_count(1)
        expect(page.locator(".node[data-key=echo] > title")).to_contain_text(NAME)
        expect(page.locator("body :is(img, script, i)")).to_have_count(0)


def test_a_stream_can_be_stopped_and_traffic_shows_on_the_edges(browser, server):
    with visit(browser, server) as page:
        page.get_by_label("Max tokens").fill("30000")
        reply = say(page, "sim", "Go on")
        expect(reply.locator(".content")).not_to_be_empty()
        page.get_by_role("button", name="Stop").click()
        expect(reply.locator(".hint")).to_contain_text("stopped")
        eventually(server.is_idle, "the worker lets go of the request")

        def traffic_shows():
            server.client.completions.create(model="sim", prompt="Count the waves.", max_tokens=20)
            return page.locator(".edge.busy", has_text="gateway → router").count()

        eventually(traffic_shows, "an edge has traffic")


def test_keys_are_asked_for_and_sent_and_an_outage_is_shown(browser, server):
    def guard(route):
        key = "user" if route.request.url.endswith(("/models", "/completions")) else "admin"
        if route.request.headers.get("authorization") != f"Bearer {key}":
            route.fulfill(status=401)
        elif route.request.method == "POST":
            chunks = [{"choices": [{"delta": delta}]} for delta in ({"reasoning_content": MARKUP}, {"content": "Yes"})]
            route.fulfill(body="".join(f"data: {data}\n\n" for data in (*map(json.dumps, chunks), "[DONE]")))
        else:
            route.continue_()

    with visit(browser, server, guard) as page:
        expect(page.locator("#graph")).to_have_text("This needs the admin key.")
        page.get_by_label("Admin key").fill("admin")
        page.get_by_label("API key").fill("user")
        page.get_by_role("button", name="Use keys").click()
        expect(page.locator("#status")).to_have_text("Live")
        reply = say(page, "sim", "Think")
        expect(reply.locator("details p")).to_have_text(MARKUP)
        expect(reply.locator(".content")).to_have_text("Yes")
        assert page.evaluate("localStorage.length + document.cookie.length") == 0

        page.route("**", lambda route: route.abort())
        expect(page.locator("#status")).to_have_text("Disconnected")
        expect(page.locator(".node")).to_have_count(len(nodes(server)))
        page.unroute("**")
        expect(page.locator("#status")).to_have_text("Live")


def test_a_planners_decision_is_listed(browser, tmp_path):
    graph = write_graph(
        tmp_path / "g.yaml",
        gateway={"kind": "gateway", "slo_ttft": "10s", "slo_itl": "1s"},
        planner={"kind": "planner", "interval": "100ms", "scale_down_delay": "200ms"},
        decode={**SIM, "replicas": 2},
    )
    with Server(graph) as planned, visit(browser, planned) as page:
        expect(page.locator("#decisions")).to_contain_text("scales decode from 2 to 1")


def test_the_dashboard_queries_only_metrics_that_exist(server):
    server.client.completions.create(model="sim", prompt="Count the waves.", max_tokens=2)
    families = text_string_to_metric_families(server.request("/metrics")[1])
    exposed = {sample.name for family in families for sample in family.samples}
    documented = set(re.findall(r"`(dynamo_\w+)", (ROOT / "docs/observability.md").read_text()))

    dashboard = json.loads((ROOT / "deploy/grafana.json").read_text())
    panels = [panel for panel in dashboard["panels"] if panel["type"] != "row"]
    source, *variables = dashboard["templating"]["list"]
    assert (source["name"], source["type"]) == ("datasource", "datasource")
    assert {each["datasource"]["uid"] for each in panels + variables} == {"${datasource}"}
    queries = [target["expr"] for panel in panels for target in panel["targets"]]
    queries += [variable["query"] for variable in variables]
    queried = [set(re.findall(r"\w+(?=\{)|\bdynamo_\w+", query)) for query in queries]
    assert all(queried)
    assert set().union(*queried) - exposed - documented == set()
