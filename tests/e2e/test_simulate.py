"""`dynamo-run simulate`, and the traces that a gateway records for it."""

import gzip
import json
import os
import resource
import shlex
import signal
import subprocess
import time
import xml.etree.ElementTree as ET

import pytest
from harness import AGGREGATED, DYNAMO_RUN, PATIENCE_S, ROOT, Server, eventually, settings

GRAPH = ROOT / "configs/sim-h200-llama8b.yaml"
LOAD = ["--requests", 200, "--isl", 3000, "--osl", 20, "--spread", 0.5]


def run(*args, stdin=b"", **env):
    done = subprocess.run(
        [DYNAMO_RUN, "simulate", *map(str, args)],
        input=stdin,
        capture_output=True,
        timeout=PATIENCE_S,
        env={**os.environ, "DYNAMO_LOG": "", **env},
        check=False,
    )
    return done.returncode, done.stdout.decode(), done.stderr.decode()


def simulate(*args, **options):
    status, out, err = run(*args, "--json", **options)
    assert status == 0, err
    return json.loads(out)


def mooncake(*requests):
    keys = ("timestamp", "input_length", "output_length", "hash_ids")
    return "".join(json.dumps(dict(zip(keys, request, strict=True))) + "\n" for request in requests).encode()


def test_a_trace_from_a_pipe_gives_the_hit_rate_of_its_ids():
    trace = mooncake((0, 1100, 5, [1, 2, 3]), (5000, 1500, 7, [1, 2, 4]), (9000, 600, 1, [5, 6]))
    result = simulate(GRAPH, "--trace", "/dev/stdin", "--speedup", 2, "--set", "decode.replicas=1", stdin=trace)
    assert result["simulated"] is True
    assert (result["requests"], result["attainment"], result["output_tokens"]) == (3, 1, 13)
    assert result["hit_rate"] == pytest.approx(1024 / 3200)
    assert 4.5 < result["gpu_seconds"] == result["seconds"] < 5
    assert result["slo"] == {"ttft_ms": 2000, "ttft_slowdown": 5, "itl_ms": 50}
    for latency in (result["ttft_ms"], result["itl_ms"]):
        assert 0 < latency["p50"] <= latency["p99"] < 200
    assert "capacity_speedup" not in result


def test_a_seed_gives_the_same_bytes_and_the_actors_log_only_when_asked(tmp_path):
    def outputs(seed, **env):
        page = tmp_path / "report.html"
        flags = ["--kill-every", "5s", "--hang-every", "10s", "--seed", seed, "--json", "--report", page]
        status, out, err = run(GRAPH, *LOAD, *flags, **env)
        assert status == 0, err
        return out, page.read_bytes(), [line for line in err.splitlines() if "simulating:" not in line]

    quiet, logged = outputs(7), outputs(7, DYNAMO_LOG="info")
    assert quiet[:2] == logged[:2]
    assert logged[2]
    assert not quiet[2]
    assert json.loads(quiet[0])["faults"]
    assert json.loads(outputs(8)[0])["faults"] != json.loads(quiet[0])["faults"]


def test_the_capacity_that_is_found_passes_and_more_does_not():
    graph = [GRAPH, *LOAD, "--set", "decode.replicas=1"]
    found = simulate(*graph, "--find-capacity")
    again = simulate(*graph, "--speedup", found["capacity_speedup"])
    assert again["attainment"] == found["attainment"] >= 0.9
    assert simulate(*graph, "--speedup", 1.5 * found["capacity_speedup"])["attainment"] < 0.9


def test_copies_clients_and_days_shape_the_load():
    assert simulate(GRAPH, *LOAD, "--copies", 3)["requests"] == 600
    assert simulate(GRAPH, *LOAD, "--clients", 1)["seconds"] > 3 * simulate(GRAPH, *LOAD, "--clients", 8)["seconds"]
    trace = b"TIMESTAMP,ContextTokens,GeneratedTokens\r\n0,10,2\r\n100,20,2\r\n"
    day = simulate(GRAPH, "--trace", "-", "--rate", 2, "--day", 5, "--day-length", "5m", stdin=trace)
    assert day["requests"] == 600
    assert 295 < day["seconds"] < 301


def test_refusals_count_as_misses_and_name_their_cause():
    graph = [GRAPH, *LOAD, "--rate", 5000, "--set", "gateway.max_sequences=50"]
    result = simulate(*graph)
    assert result["refused"] == result["errors"][0]["requests"] > 100
    assert result["attainment"] <= result["served"] / 200
    text = run(*graph)[1]
    assert text.startswith("Simulated 200 requests")
    assert f"{result['refused']}: {result['errors'][0]['cause']}" in text


def test_the_report_is_one_page_in_which_names_stay_text(tmp_path):
    graph, page = tmp_path / "<script>&'.yaml", tmp_path / "report.html"
    graph.write_text(GRAPH.read_text())
    assert run(graph, *LOAD, "--find-capacity", "--kill-every", "1s", "--report", page)[0] == 0
    html = ET.fromstring(page.read_text())
    assert html.findtext("body/h1") == f"Simulation of {graph}"
    assert not [each for each in html.iter() if each.tag == "script" or {"src", "href"} & set(each.attrib)]
    drawn = {plot.get("aria-label") for plot in html.iter("svg") if plot.find("*[@class='line c0']") is not None}
    assert drawn >= {"Time to first token", "Load", "Attainment", "Hit rate", "Replicas", "Queue"}
    assert "simulated" in html.findtext("body/p")
    assert shlex.split(html.findtext("body/pre"))[:3] == ["dynamo-run", "simulate", str(graph)]


def test_a_planners_decisions_are_listed_with_their_reasons(tmp_path):
    graph, page = tmp_path / "graph.yaml", tmp_path / "report.html"
    graph.write_text(GRAPH.read_text().replace("nodes:\n", "nodes:\n  planner: { kind: planner }\n"))
    result = simulate(graph, "--rate", 0.1, "--requests", 200, "--osl", 5, "--report", page)
    first = result["decisions"][0]
    assert (first["node"], first["before"]) == ("decode", 8)
    assert result["pools"][0]["least_ready"] <= first["after"] < result["pools"][0]["most_ready"] == 8
    assert first["reason"] in [cell.text for cell in ET.fromstring(page.read_text()).iter("td")]


def test_a_real_worker_that_has_no_profile_draws_a_warning(real_model):
    load = ["--requests", 3, "--isl", 50, "--osl", 5]
    assert "Warning: the timing of 'decode' is a guess" in run(AGGREGATED, *load)[1]
    assert "Warning" not in run(GRAPH, *load)[1]


def test_a_report_overwrites_no_input_and_is_checked_before_the_run(tmp_path):
    graph, trace, link = tmp_path / "graph.yaml", tmp_path / "trace.jsonl", tmp_path / "link.html"
    graph.write_text(GRAPH.read_text())
    trace.write_text("not a trace")
    link.symlink_to(trace)
    for page, cause in [
        (graph, "would overwrite"),
        (link, "would overwrite"),
        (tmp_path, "Is a directory"),
        (tmp_path / "none/report.html", "No such file"),
        (tmp_path / "report.html", "trace.jsonl:1:"),
    ]:
        status, out, err = run(graph, "--trace", trace, "--report", page)
        assert (status, out) == (2, "")
        assert cause in err
    assert set(tmp_path.iterdir()) == {graph, trace, link}
    assert (graph.read_text(), trace.read_text()) == (GRAPH.read_text(), "not a trace")


@pytest.mark.parametrize(
    ("flags", "stdin", "cause"),
    [
        ([], b"", "expected a load"),
        (["--trace", "absent.jsonl"], b"", "cannot read the trace absent.jsonl"),
        (["--trace", "-"], mooncake((0, 1, 1, [])) + b"\n{", "/dev/stdin:3: not valid JSON"),
        (["--trace", "-"], gzip.compress(b"{}", mtime=0), "compressed with gzip"),
        (["--trace", "-", "--isl", 5], b"", "--isl does not go with --trace"),
        (["--rate", 1, "--speedup", 2, "--find-capacity"], b"", "--speedup does not go with --find-capacity"),
        (["--rate", 1, "--speedup", 0], b"", "--speedup must be a number"),
        (["--rate", "nan"], b"", "--rate must be a number"),
        (["--rate", 1, "--kill-every", 5], b"", "--kill-every needs a unit"),
        (["--rate", 1, "--seed", "-1"], b"", "--seed must be a whole number"),
        (["--rate", 1e6, "--day", 5], b"", "the limit is"),
    ],
)
def test_bad_usage_is_named(flags, stdin, cause):
    status, out, err = run(GRAPH, *flags, stdin=stdin)
    assert (status, out) == (2, "")
    assert cause in err


def recorded(file):
    return [json.loads(line) for line in file.read_text().splitlines(keepends=True) if line.endswith("\n")]


def test_a_recorded_run_simulates_with_the_hit_rate_that_it_had(tmp_path):
    file = tmp_path / "trace.jsonl"
    graph = ["out=sim", *settings(f"gateway.record_trace={file}")]
    document = "A confidential document. " * 20
    prompts = [(document + "Why?", ""), (document + "How so?" * 9, ""), ("Else" * 30, ""), (document + "?", "tenant")]
    usages = []
    with Server(*graph) as server:
        for count, (prompt, salt) in enumerate(prompts, 2):
            usages.append(server.complete(prompt, max_tokens=count, extra_body={"cache_salt": salt}).usage)
            time.sleep(0.05)
        assert server.request("/v1/completions", {"prompt": ""})[0] == 400
    lengths = [(line["input_length"], line["output_length"]) for line in recorded(file)]
    assert lengths == [(usage.prompt_tokens, usage.completion_tokens) for usage in usages]
    assert "confidential" not in file.read_text()

    before = file.read_bytes()
    live = sum(usage.prompt_tokens_details.cached_tokens for usage in usages) / sum(n for n, _ in lengths)
    assert simulate(*graph, "--trace", file)["hit_rate"] == pytest.approx(live)
    assert live > 0.25
    assert file.read_bytes() == before


def test_recording_goes_on_after_a_kill_a_full_disk_and_a_rotation(tmp_path):
    file = tmp_path / "trace.jsonl"
    graph = ["out=echo", *settings(f"gateway.record_trace={file}")]
    prompt = "x" * 20_000

    def ask(server, lines):
        server.complete(prompt, max_tokens=1)
        eventually(lambda: file.exists() and len(recorded(file)) == lines, "the request is recorded")

    def logged(server, text, times):
        eventually(lambda: server.log().count(text) == times, f"the log says {text}")

    with Server(*graph, deaths_expected=True) as server:
        ask(server, 1)
        server.process.send_signal(signal.SIGKILL)
    file.write_bytes(file.read_bytes() + file.read_bytes()[:100])
    with Server(*graph) as server:
        ask(server, 2)
        # A limit on the size of files cuts a write short, as a full disk does.
        limits = resource.prlimit(server.process.pid, resource.RLIMIT_FSIZE)
        for lines, room in enumerate([100, 0], 2):
            resource.prlimit(server.process.pid, resource.RLIMIT_FSIZE, (file.stat().st_size + room, limits[1]))
            ask(server, lines)
            logged(server, "left out of the trace", lines - 1)
            resource.prlimit(server.process.pid, resource.RLIMIT_FSIZE, limits)
            ask(server, lines + 1)
            logged(server, "lost_requests=1", lines - 1)
        older = file.rename(tmp_path / "trace.1.jsonl")
        ask(server, 1)
    lines = recorded(older) + recorded(file)
    assert [line["hash_ids"] for line in lines] == 5 * [lines[0]["hash_ids"]]
