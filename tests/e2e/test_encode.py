"""The encode stage in real processes: the same bits in every graph, also when an encoder is killed."""

import itertools
import json
import os
import random
import re
import signal
import subprocess
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
from graphs import ids, reload, scale, settled, write_graph
from harness import AGGREGATED, DYNAMO_RUN, PATIENCE_S, ROOT, VISION_MODEL, Server, eventually, settings, user
from pictures import BLUE_SQUARE, RED_CIRCLE, image, saved, text
from PIL import Image
from tiny_qwen import write_tiny_qwen

EPD = ROOT / "configs/epd.yaml"
ONE_TILE = settings("gateway.max_image_tokens=64")


def noise(seed, width=160, height=96):
    return saved(Image.frombytes("RGB", (width, height), random.Random(seed).randbytes(3 * width * height)))


CHATS = [
    [text("Only words.")],
    [image(noise(1)), text("What is this?")],
    [image(noise(2)), text("What is this?")],
    [text("Compare "), image(noise(3, 70, 400)), text(" with "), image(noise(1)), image(noise(4, 640, 480))],
]


def generate(server, parts, salt="", max_tokens=12):
    """Returns the exact output, and how its images were served."""
    extra = {"ignore_eos": True, "nvext": {"cache_salt": salt, "extra_fields": ["timing"]}}
    reply = server.chat(user(parts), seed=3, max_tokens=max_tokens, logprobs=True, top_logprobs=2, extra_body=extra)
    return reply.choices[0].logprobs.model_dump(), reply.nvext["timing"].get("encoding")


def generate_all(server, salt=""):
    with ThreadPoolExecutor(len(CHATS)) as pool:
        return [output for output, _ in pool.map(lambda parts: generate(server, parts, salt), CHATS)]


def metric(server, name):
    return sum(map(float, re.findall(rf"^{name}{{.*}} (\S+)$", server.request("/metrics")[1], re.MULTILINE)))


def graph_of(folder, stages, **keys):
    nodes = {name: {"kind": name, "placement": "process", "threads": 1, **keys.get(name, {})} for name in stages}
    return write_graph(folder / "graph.yaml", [" -> ".join(["gateway", "router", *stages])], **nodes)


@pytest.fixture(scope="module")
def qwen(tmp_path_factory):
    return ["--model", write_tiny_qwen(tmp_path_factory.mktemp("qwen"))]


@pytest.fixture(scope="module")
def expected(qwen):
    """Aggregated, alone and cold."""
    with Server(AGGREGATED, *qwen) as server:
        outputs = [generate(server, parts, str(index))[0] for index, parts in enumerate(CHATS)]
    assert outputs[1] != outputs[2]
    return outputs


@pytest.mark.parametrize(
    ("stages", "keys", "env"),
    [
        pytest.param(["prefill", "decode"], {}, {}, id="EP/D"),
        pytest.param(["encode", "decode"], {"decode": {"prefill_chunk": 7, "block_size": 4}}, {}, id="E/PD"),
        pytest.param(["encode", "prefill", "decode"], {"encode": {"replicas": 2}}, {}, id="E/P/D"),
        pytest.param(["encode", "decode"], {}, {"UCX_TLS": "tcp"}, id="UCX over TCP"),
        pytest.param(["encode", "decode"], {}, {"UCX_TLS": "sysv,self"}, id="UCX over shared memory"),
    ],
)
def test_every_graph_gives_the_same_bits_batched_cold_and_cached(qwen, expected, tmp_path, stages, keys, env):
    with Server(graph_of(tmp_path, stages, **keys), *qwen, env=env) as server:
        assert generate_all(server) == generate_all(server) == expected
        assert metric(server, "dynamo_encoder_images_total") == 4
        assert "cannot come from an encoder" not in server.log()
        eventually(server.is_idle, "all is freed")


def test_encoders_share_a_request_and_are_scaled_and_reloaded_while_serving(qwen, expected, tmp_path):
    stages = ["encode", "decode"]
    with Server(graph_of(tmp_path, stages), *qwen) as server:
        assert generate(server, CHATS[0])[1] is None
        assert scale(server, "encode", 3) < 300
        encoders = {replica["id"] for replica in settled(server, "encode", 3)}
        output, encoding = generate(server, CHATS[3])
        assert (output, set(encoding["encoder_ids"])) == (expected[3], encoders)
        output, encoding = generate(server, CHATS[1])
        assert (output, encoding["cached_images"]) == (expected[1], 1)
        assert metric(server, "dynamo_embedding_cache_hits_total") == 1

        graph_of(tmp_path, stages, encode={"embedding_cache": "1MiB"})
        assert "reloaded" in reload(server)
        assert generate_all(server, "during") == expected


def test_a_reload_that_removes_or_adds_the_encode_node_fails_no_request(qwen, expected, tmp_path):
    keys = {"decode": {"replicas": 3, "max_batch": 1}}
    over = threading.Event()

    def keep_asking():
        for salt in itertools.count():
            assert generate_all(server, str(salt)) == expected
            if over.is_set():
                return

    with Server(graph_of(tmp_path, ["encode", "decode"], **keys), *qwen) as server, ThreadPoolExecutor(1) as pool:
        asking = pool.submit(keep_asking)
        try:
            for stages in (["decode"], ["encode", "decode"]):
                old = ids(server)["decode"]
                graph_of(tmp_path, stages, **keys)
                assert "reloaded" in reload(server)
                settled(server, "decode", 3, without=old)
                encoders = stages.count("encode")
                eventually(lambda count=encoders: len(server.replicas("encode")) == count, "the encoders settle")
        finally:
            over.set()
        asking.result()


def test_the_shipped_graph_answers_as_an_aggregated_one_although_its_encoder_is_killed(real_vision_model):
    parts = [image(RED_CIRCLE), image(BLUE_SQUARE), text("What color is the first image?")]
    with Server(AGGREGATED, "--model", VISION_MODEL, *ONE_TILE) as server:
        expected, _ = generate(server, parts, max_tokens=6)
    with Server(EPD, *ONE_TILE, deaths_expected=True) as server, ThreadPoolExecutor(1) as pool:
        (encoder,) = server.replicas("encode")
        answer = pool.submit(generate, server, parts, max_tokens=6)
        eventually(lambda: server.replicas("encode")[0]["encoder"]["queued_images"], "the encoder is at work")
        os.kill(encoder["pid"], signal.SIGKILL)
        output, encoding = answer.result()
        assert output == expected
        assert set(encoding["encoder_ids"]) - {encoder["id"]}
        assert "cannot come from an encoder" in server.log()


def test_an_encode_node_refuses_a_text_model(real_model):
    done = subprocess.run(
        [DYNAMO_RUN, "check", EPD, "--model", real_model],
        capture_output=True,
        text=True,
        timeout=PATIENCE_S,
        check=False,
    )
    assert (done.returncode, "takes no images" in done.stderr) == (2, True), done.stderr


def test_a_profile_and_a_recording_with_images_drive_the_simulator(qwen, tmp_path):
    graph = graph_of(tmp_path, ["encode", "decode"])
    trace, profile = tmp_path / "trace.jsonl", tmp_path / "profile.json"
    with Server(graph, *qwen, *settings(f"gateway.record_trace={trace}")) as server:
        generate_all(server)

    def tool(name, *words):
        return json.loads(
            subprocess.check_output([DYNAMO_RUN, name, graph, *qwen, *words, "--json"], timeout=PATIENCE_S)
        )

    measured = tool("profile", "--node", "encode", "--duration", "1s", "--output", profile)["profile"]
    assert measured["image_token"] > 0
    profile.write_text(json.dumps({**measured, "image_token": 0.1}))
    result = tool("simulate", "--trace", trace, *settings(f"encode.profile={profile}"))
    images = {(each["id"], each["tokens"]) for line in trace.open() for each in json.loads(line).get("images", [])}
    assert (len(images), result["served"]) == (4, len(CHATS))
    assert result["ttft_ms"]["max"] == pytest.approx(100 * sum(tokens for _, tokens in images), rel=0.05)
