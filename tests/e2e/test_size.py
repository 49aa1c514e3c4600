"""`dynamo-run size`, and the graphs that it writes."""

import json
import os
import random
import shlex
import subprocess

import pytest
from harness import DYNAMO_RUN, MODEL, PATIENCE_S, Server

SMALL = ["--model", "Llama-3.1-70B", "--gpu", "h200", "--gpus", "4", "--isl", "2000", "--osl", "60"]
PROFILE = {"version": 1, "step": 0.012, "stream": 0.002, "prompt_token": 0.001, "threads": 1}
CONFIG = {
    "model_type": "llama",
    "num_hidden_layers": 32,
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "vocab_size": 32000,
    "max_position_embeddings": 8192,
}


@pytest.fixture
def run(tmp_path):
    """Runs the program in an empty folder, with no network."""

    def call(*arguments, status=0):
        done = subprocess.run(
            [DYNAMO_RUN, *map(str, arguments)],
            cwd=tmp_path,
            env={**os.environ, "HF_HUB_OFFLINE": "1"},
            capture_output=True,
            text=True,
            timeout=PATIENCE_S,
        )
        assert done.returncode == status, done.stderr
        return done

    return call


def size(run, *arguments):
    return json.loads(run("size", *arguments, "--json").stdout)


def check(run, answer, *more):
    result = json.loads(run(*answer["check"], *more, "--json").stdout)
    assert result["slo"] == answer["slo"]
    return result


def is_within_capacity(result):
    return result["attainment"] >= 0.9 and result["starved"] == 0


@pytest.mark.parametrize(
    "question",
    [
        "--model Llama-3.1-70B --gpu h200 --gpus 4 --isl 2000 --osl 60 --ttft 1s --itl 40",
        "--model Qwen3-32B --gpu h100 --gpus 7 --isl 8000 --osl 100 --ttft 1500 --itl 15ms",
        "--model DeepSeek-R1 --gpu h200 --gpus 128 --isl 3000 --osl 80 --ttft 1s --itl 20ms",
    ],
)
def test_the_winner_sustains_its_figures(run, question):
    answer = size(run, *question.split())
    best = answer["best"]
    assert answer["simulated"] and best["gpus"] <= answer["gpus"]
    rates = [each["requests_per_second"] for each in answer["candidates"]]
    assert rates == sorted(rates, reverse=True) and rates[0] == best["requests_per_second"]
    assert is_within_capacity(check(run, answer))

    longer = check(run, answer, "--requests", 10 * int(answer["check"][answer["check"].index("--requests") + 1]))
    assert is_within_capacity(longer)
    claimed = best["tokens_per_second_per_gpu"] * answer["gpus"] / best["gpus"]
    assert longer["output_tokens"] / longer["gpu_seconds"] == pytest.approx(claimed, rel=0.12)


def test_a_trace_is_sized_at_its_capacity_with_its_shared_prefixes(run, tmp_path):
    draw = random.Random(1)
    rows = [
        {
            "timestamp": 1000 * index + draw.randrange(1000),
            "input_length": 3072 + draw.randrange(1024),
            "output_length": 10 + draw.randrange(40),
            "hash_ids": [*range(6), 100 + index, 10000 + index],
        }
        for index in range(600)
    ]
    (tmp_path / "my trace.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    answer = size(run, *SMALL[:6], "--trace", "my trace.jsonl", "--ttft", "1s", "--itl", "40ms")
    assert answer["best"]["hit_rate"] > 0.8
    assert is_within_capacity(check(run, answer))
    assert not is_within_capacity(check(run, answer, "--speedup", 1.3 * answer["best"]["speedup"]))


def test_a_short_trace_under_a_loose_target_is_sized_at_what_is_served_and_not_what_arrives(run, tmp_path):
    rows = [{"timestamp": 1000 * index, "input_length": 2000, "output_length": 60} for index in range(60)]
    (tmp_path / "t.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    targets = ["--ttft", "10m", "--itl", "100ms"]
    traced = size(run, *SMALL[:6], "--trace", "t.jsonl", *targets)
    assert is_within_capacity(check(run, traced))
    steady = size(run, *SMALL, *targets)["best"]["requests_per_second"]
    assert traced["best"]["requests_per_second"] == pytest.approx(steady, rel=0.25)


def test_a_simulated_winner_serves_and_names_stay_text(run, tmp_path):
    folder = tmp_path / 'it\'s "a": #model <b>'
    folder.mkdir()
    (folder / "config.json").write_text(json.dumps(CONFIG))
    graph = "a $(graph); 'x'.yaml"
    text = run("size", *SMALL, "--model", folder, "--itl", "8", "--output", graph, "--report", "page.html").stdout
    assert "Pareto frontier" in text and "they take the predicted time" in text
    command = shlex.split(text.partition("Check it: ")[2].splitlines()[0])
    assert command[:3] == ["dynamo-run", "simulate", graph]
    run(*command[1:])
    page = (tmp_path / "page.html").read_text()
    assert "<svg" in page and "<b>" not in page
    with Server(tmp_path / graph) as server:
        assert server.complete("Hello", max_tokens=5).usage.completion_tokens == 5


def test_a_native_winner_runs_the_real_model(run, tmp_path, real_model):
    (tmp_path / "cpu.json").write_text(json.dumps(PROFILE))
    load = ["--isl", "200", "--osl", "50", "--ttft", "2s", "--itl", "100ms", "--kv-cache", "64MiB"]
    answer = size(run, "--model", MODEL, "--profile", "cpu.json", "--gpus", "2", *load)
    assert answer["engine"] == "native" and answer["best"]["gpus"] == 2
    assert is_within_capacity(check(run, answer))
    assert "    threads: 1\n" in (tmp_path / answer["graph"]).read_text()
    with Server(tmp_path / answer["graph"]) as server:
        assert len(server.replicas("prefill", "decode")) == 2
        reply = server.chat("What is the capital of France?", max_tokens=12, temperature=0)
        assert "Paris" in reply.choices[0].message.content


def test_a_native_winner_for_gpus_is_a_graph_of_ranks(run, tmp_path):
    large = {"num_hidden_layers": 80, "hidden_size": 8192, "intermediate_size": 28672, "num_attention_heads": 64}
    (tmp_path / "model").mkdir()
    for name, content in {"config.json": CONFIG | large, "tokenizer.json": {}, "model.safetensors": {}}.items():
        (tmp_path / "model" / name).write_text(json.dumps(content))
    answer = size(run, *SMALL, "--model", "./model", "--engine", "native")
    graph = (tmp_path / answer["graph"]).read_text()
    assert all(key in graph for key in ("engine: native", "device: cuda", "tensor_parallel: "))
    assert "sim_model" not in graph
    run("check", answer["graph"])


def test_only_a_named_file_is_overwritten_and_answers_repeat(run, tmp_path):
    (tmp_path / "sized.yaml").write_text("mine")
    first = size(run, *SMALL)
    assert first["graph"] == "sized-2.yaml" and (tmp_path / "sized.yaml").read_text() == "mine"
    again = size(run, *SMALL, "--output", "sized.yaml")
    run("check", "sized.yaml")
    assert again["candidates"] == first["candidates"] and again["frontier"] == first["frontier"]


@pytest.mark.parametrize(
    ("flags", "status", "cause"),
    [
        ("--gpus 1", 1, "the weights take 131GiB"),
        ("--ttft 5", 1, "the fastest TTFT is"),
        ("--itl 1ms", 1, "the fastest ITL"),
        ("--isl 200000", 1, "the context of Llama-3.1-70B holds 131072"),
        ("--engine vllm", 2, "vllm cannot be sized"),
        ("--engine native", 2, "give its hub name"),
        ("--gpu cpu", 2, "give its hub name"),
        ("--gpu cpu --model config.json", 2, "needs tokenizer.json and safetensors weights"),
        ("--gpu h300", 2, "unknown gpu 'h300'"),
        ("--gpus 0", 2, "--gpus must be"),
        ("--itl soon", 2, "--itl must be"),
        ("--trace t.jsonl", 2, "does not go with --trace"),
        ("--model . --output config.json", 2, "would overwrite"),
        ("--output same --report ./same", 2, "would both be written"),
        ("--output absent/graph.yaml", 2, "cannot write"),
    ],
)
def test_a_refusal_names_its_cause_and_writes_nothing(run, tmp_path, flags, status, cause):
    (tmp_path / "config.json").write_text(json.dumps(CONFIG))
    done = run("size", *SMALL, *flags.split(), "--json", status=status)
    assert cause in done.stderr
    assert [path.name for path in tmp_path.iterdir()] == ["config.json"]
    if status == 1:
        answer = json.loads(done.stdout)
        assert not answer["fits"] and cause in answer["reason"]
