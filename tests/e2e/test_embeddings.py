"""/v1/embeddings with the real model."""

import json
import os
import signal
from concurrent.futures import ThreadPoolExecutor

import openai
import pytest
from graphs import nodes, settled, write_graph
from harness import EMBEDDING_MODEL, ROOT, Server, eventually

CASES = json.loads((ROOT / "tests/data/embeddings.json").read_text())["cases"]
CASES = [case for case in CASES if case["text"]]


@pytest.fixture(scope="module")
def server(real_embedding_model, tmp_path_factory):
    graph = write_graph(
        tmp_path_factory.mktemp("embeddings") / "graph.json",
        ["gateway -> router -> decode", "gateway -> embed"],
        decode={"kind": "decode", "engine": "echo"},
        embed={"kind": "encode", "model": EMBEDDING_MODEL, "replicas": 2, "placement": "process", "threads": 1},
    )
    with Server(graph, deaths_expected=True) as running:
        settled(running, "embed", 2)
        yield running


def embed(server, texts, **fields):
    return server.client.embeddings.create(model=EMBEDDING_MODEL, input=texts, **fields)


@pytest.mark.parametrize(("given", "fields"), [("text", {}), ("text", {"encoding_format": "float"}), ("tokens", {})])
def test_embeddings_match_sentence_transformers(server, given, fields):
    reply = embed(server, [case[given] for case in CASES], **fields)
    for index, (case, found) in enumerate(zip(CASES, reply.data, strict=True)):
        assert found.index == index
        assert found.embedding == pytest.approx(case["embedding"], abs=1e-5)
    assert reply.usage.prompt_tokens == sum(len(case["tokens"]) for case in CASES)


def test_a_long_text_is_refused_or_cut_on_request(server):
    with pytest.raises(openai.BadRequestError, match="256 tokens"):
        embed(server, ["short", "word " * 255])
    cut = embed(server, "word " * 100_000, extra_body={"truncate_prompt_tokens": -1})
    assert cut.data == embed(server, "word " * 254).data


@pytest.mark.parametrize(
    ("texts", "fields", "param"),
    [([], {}, "input"), (["a"] * 2049, {}, "input"), ([[10**6]], {}, "input"), ("a", {"dimensions": 7}, "dimensions")],
)
def test_bad_input_is_named(server, texts, fields, param):
    with pytest.raises(openai.BadRequestError) as caught:
        embed(server, texts, **fields)
    assert caught.value.param == param


def test_each_model_serves_its_own_routes(server):
    assert [each.id for each in server.client.models.list()] == ["echo", EMBEDDING_MODEL]
    with pytest.raises(openai.NotFoundError, match="makes only embeddings"):
        server.client.completions.create(model=EMBEDDING_MODEL, prompt="a")


def test_a_job_outlives_its_worker(server):
    texts = ["word " * 60] * 40
    with ThreadPoolExecutor() as pool:
        reply = pool.submit(embed, server, texts)
        (victim,) = eventually(lambda: [r for r in nodes(server)["embed"]["replicas"] if r["active_requests"]], "work")
        os.kill(victim["pid"], signal.SIGKILL)
        assert [each.embedding for each in reply.result().data] == [embed(server, texts[0]).data[0].embedding] * 40
    assert "starting a job again" in server.log()
