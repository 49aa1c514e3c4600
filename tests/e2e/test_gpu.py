"""GPU workers in real processes, on the stand-in for a GPU of tests/cuda/stand_in."""

import json
import os
import subprocess

import pytest
from graphs import Stream, settled, texts, write_graph
from harness import AGGREGATED, BUILD, DISAGGREGATED, DYNAMO_RUN, PATIENCE_S, Server, eventually, settings, skip
from pictures import RED_CIRCLE, image
from tiny_models import write_tiny_model
from tiny_qwen import write_tiny_qwen

REQUEST = {
    "prompt": "Count the ships in the harbour, and then the gulls.",
    "max_tokens": 8,
    "temperature": 0,
    "logprobs": 1,
}


def built(name):
    if not (BUILD / name).exists():
        skip(f"{name} has not been built; it needs the CUDA Toolkit")
    return str(BUILD / name)


DYNAMO_RUN_ASAN = BUILD / "tests/dynamo-run-asan"


def stand_in(**machine):
    return {
        "DYNAMO_CUDA_MODULE": built("tests/libdynamo_cuda_stand_in.so"),
        "DYNAMO_STAND_IN": ",".join(f"{name}={value}" for name, value in machine.items()),
        "ASAN_OPTIONS": "detect_leaks=0",
    }


def gpu_server(*arguments, deaths_expected=False, **machine):
    return Server(*arguments, program=DYNAMO_RUN_ASAN, env=stand_in(**machine), deaths_expected=deaths_expected)


def keys(node, **values):
    small = {"max_batch": 2, "prefill_chunk": 32, "kv_cache": "1MiB", "heartbeat_timeout": "30s"}
    return settings(*(f"{node}.{key}={value}" for key, value in (small | values).items()))


def run(*command, env):
    return subprocess.run(
        command, capture_output=True, text=True, timeout=PATIENCE_S, env=os.environ | env, check=False
    )


def first_logprob(reply):
    return reply.choices[0].logprobs.token_logprobs[0]


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return ["--model", write_tiny_model(tmp_path_factory.mktemp("models") / "tiny", "qwen3")]


@pytest.fixture(scope="module")
def on_cpu(model):
    with Server(AGGREGATED, *model, *keys("decode", device="cpu")) as server:
        return server.complete(**REQUEST)


THREAD = {"placement": "thread"}


@pytest.mark.parametrize(
    ("path", "prefill", "decode", "machine"),
    [
        ("with CUDA IPC", {"tensor_parallel": 2}, {}, {}),
        ("with peer copies", THREAD, THREAD, {}),
        ("with a fabric memory handle", {}, {}, {"fabric": 1}),
        ("through pinned memory, since the GPU cannot map", {}, {}, {"peers": 0}),
    ],
)
def test_kv_takes_the_best_path_between_gpus(model, on_cpu, path, prefill, decode, machine):
    flags = [*model, *keys("prefill", **prefill), *keys("decode", replicas=1, **decode)]
    with gpu_server(DISAGGREGATED, *flags, **machine) as server:
        assert first_logprob(server.complete(**REQUEST)) == pytest.approx(first_logprob(on_cpu), abs=0.05)
        assert path in server.log()
        assert "cuda:0" in server.log()
        assert "cuda:1" in server.log()
        assert "computing a prompt here" not in server.log()
        assert "switched off" not in server.log()


def test_the_host_tier_gives_back_what_a_gpu_has_evicted(model):
    flags = keys("decode", tensor_parallel=2, kv_cache="30KiB", host_cache="1MiB")
    with gpu_server(AGGREGATED, *model, *flags) as server:
        expected = server.complete(**REQUEST)
        eventually(lambda: server.replicas("decode")[0]["kv"]["tiers"]["host"]["stored_blocks"] >= 3, "it is saved")
        server.complete("x" * 76, max_tokens=1)
        again = server.complete(**REQUEST, extra_body={"nvext": {"extra_fields": ["timing"]}})
        assert again.usage.prompt_tokens_details.cached_tokens == 48
        assert first_logprob(again) == pytest.approx(first_logprob(expected), abs=0.02)
        assert 'tier="host"' in server.request("/metrics")[1]


def test_a_cuda_error_fails_the_stream_over_to_a_new_process(model, tmp_path):
    request = REQUEST | {"max_tokens": 60, "extra_body": {"ignore_eos": True}}
    machine = {"fault": tmp_path / "fault", "memory": 64}
    with gpu_server(AGGREGATED, *model, *keys("decode", kv_cache="auto"), deaths_expected=True, **machine) as server:
        (before,) = server.replicas("decode")
        assert before["pid"] != server.process.pid
        assert before["kv"]["total_blocks"] > 1000
        stream = Stream(server, **request)
        (tmp_path / "fault").touch()
        (text,) = stream.texts()
        assert stream.chunks[-1].choices[0].finish_reason == "length"
        assert text.startswith(texts(server.complete(**REQUEST | {"max_tokens": 3}))[0])
        (after,) = settled(server, "decode", 1, without={before["id"]})
        assert stream.chunks[-1].nvext["worker_id"]["decode_worker_id"] == after["id"]
        assert "an illegal memory access was encountered" in server.log()


def test_an_encoder_on_a_gpu_feeds_a_worker_on_another(tmp_path):
    model = ["--model", write_tiny_qwen(tmp_path / "qwen")]
    content = [{"type": "text", "text": "What?"}, image(RED_CIRCLE)]

    def ask(start, graph, *flags):
        with start(graph, *model, *flags) as server:
            reply = server.chat([{"role": "user", "content": content}], max_tokens=2, temperature=0, logprobs=True)
            return reply.choices[0].logprobs.content[0].logprob

    graph = write_graph(
        tmp_path / "graph.yaml",
        ["gateway -> router -> encode -> decode"],
        encode={"kind": "encode"},
        decode={"kind": "decode"},
    )
    expected = ask(Server, AGGREGATED, *keys("decode", device="cpu"))
    assert ask(gpu_server, graph, *keys("decode")) == pytest.approx(expected, abs=0.05)


def test_a_gpu_that_fails_its_check_stops_the_start(model):
    result = run(DYNAMO_RUN_ASAN, AGGREGATED, *model, "--http-port", "0", env=stand_in(broken="kernels"))
    assert result.returncode == 1
    assert "decode cannot start: GPU 0 fails its check of embeddings and norms" in result.stderr


def test_doctor_reports_gpus_links_and_transports():
    result = run(DYNAMO_RUN_ASAN, "doctor", "--json", env=stand_in(gpus=2, fabric=1))
    report = json.loads(result.stdout)
    assert [gpu["peers"] for gpu in report["gpus"]] == [[1], [0]]
    assert {"gpu": 0, "source": "GPU 1", "path": "peer copies and CUDA IPC"} in report["links"]
    assert "sysv/memory" in report["ucx"]["transports"]
    assert report["cpu"]["simd"]
    assert report["limits"]["shared_memory_segments"] > 0

    result = run(DYNAMO_RUN_ASAN, "doctor", "--check", env=stand_in(gpus=2, peers=0, broken="kernels"))
    assert result.returncode == 1
    assert "reads GPU 1 with UCX through pinned memory" in result.stdout
    assert "sampling: FAILED" in result.stdout


def test_the_real_module_loads_and_the_program_needs_none_of_its_libraries():
    env = {"DYNAMO_CUDA_MODULE": built("libdynamo_cuda.so"), "CUDA_VISIBLE_DEVICES": ""}
    result = run(DYNAMO_RUN, "doctor", "--json", env=env)
    assert json.loads(result.stdout)["cuda"]["problem"].startswith(("CUDA cannot start: ", "CUDA sees no GPU"))
    libraries = run("ldd", DYNAMO_RUN, env={}).stdout
    assert "libucp" in libraries
    assert not any(name in libraries for name in ("libcuda", "libcublas", "libnccl"))


def test_the_benchmark_of_the_gpu_check_runs():
    result = run(BUILD / "tests/gpu_bench-asan", "speed", "--tiny", env=stand_in())
    assert result.returncode == 0, result.stderr
    assert result.stdout.count("(target ") == 4
