"""`dynamo-run profile` on real workers."""

import json
import subprocess

import pytest
from graphs import SIM, write_graph
from harness import AGGREGATED, DYNAMO_RUN, PATIENCE_S, settings


def run(folder, *words):
    command = [DYNAMO_RUN, *map(str, words)]
    return subprocess.run(command, cwd=folder, capture_output=True, text=True, timeout=PATIENCE_S, check=False)


def test_a_profile_of_the_real_model_is_one_that_the_simulator_takes(real_model, tmp_path):
    own_profile = settings("decode.profile=profile.json")
    done = run(tmp_path, "profile", AGGREGATED, *own_profile, *settings("decode.threads=1"), "--duration", "1s")
    assert done.returncode == 0, done.stderr
    assert "--set decode.profile=profile.json" in done.stdout
    profile = json.loads((tmp_path / "profile.json").read_text())
    assert profile["description"].endswith("native engine with 1 thread")
    assert profile["start"] > 0

    done = run(tmp_path, "simulate", AGGREGATED, *own_profile, "--requests", 3, "--isl", 50, "--osl", 5)
    assert done.returncode == 0, done.stderr
    assert profile["description"] in done.stdout


def test_the_named_node_is_timed_within_its_own_limits(tmp_path):
    slow = {**SIM, "kind": "prefill", "sim_step": "10ms", "sim_prefill_rate": 2000, "max_batch": 2}
    graph = write_graph(tmp_path / "g.yaml", ["gateway -> router -> first -> decode"], first=slow, decode=SIM)
    done = run(tmp_path, "profile", graph, "--node", "first", "--duration", "1s", "--output", "p.json", "--json")
    assert done.returncode == 0, done.stderr
    report = json.loads(done.stdout)
    assert report["profile"] == json.loads((tmp_path / "p.json").read_text())
    assert {point["streams"] for point in report["points"]} == {0, 1, 2}
    # A busy host can only add to the time that the sim engine waits. The decode node would take half of it at most.
    for point in report["points"]:
        assert point["measured_ms"] > 0.7 * (10 + point["prompt_tokens"] / 2)


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ([], "profile.json exists already"),
        (["--output", "p.json", "--node", "router"], "only an encode, prefill or decode node has a profile"),
        (["--output", "p.json", "--node", "decod"], "did you mean 'decode'"),
        (["--output", "g.yaml"], "would overwrite the input"),
        (["--output", "p.json", "--set", "decode.kv_cache=32KiB"], "too small to time"),
    ],
)
def test_a_mistake_is_named_and_no_file_is_written(tmp_path, flags, cause):
    write_graph(tmp_path / "g.yaml", decode=SIM)
    (tmp_path / "profile.json").write_text("mine")
    done = run(tmp_path, "profile", "g.yaml", *flags)
    assert (done.returncode, cause in done.stderr) == (2, True), done.stderr
    assert (tmp_path / "profile.json").read_text() == "mine"
    assert not (tmp_path / "p.json").exists()
