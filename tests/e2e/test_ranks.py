"""Replicas of several processes, on one host and across two."""

import json
import os
import signal
import subprocess
from concurrent.futures import ThreadPoolExecutor

import pytest
from cluster_harness import Cluster, Switch, make_certificates
from graphs import Stream, busy, nodes, scale, settled, texts
from harness import AGGREGATED, DISAGGREGATED, DYNAMO_RUN, PATIENCE_S, Server, eventually, is_running, settings
from tiny_models import write_tiny_model

PROMPTS = ["Hi", "Count the ships in the harbour. " * 5, "Describe a storm at sea. " * 3, "Why?  " * 9]
LONG = {"prompt": "Once upon a time", "max_tokens": 1500, "temperature": 0}


def keys(node, **values):
    return settings(
        *(f"{node}.{key}={value}" for key, value in ({"kv_dtype": "f32", "device": "cpu"} | values).items())
    )


def answers(server, prompts=PROMPTS, **extra):
    def answer(prompt):
        return server.complete(prompt, max_tokens=12, temperature=0, logprobs=1, extra_body=extra)

    with ThreadPoolExecutor(len(prompts)) as pool:
        return list(pool.map(answer, prompts))


def assert_alike(replies, expected):
    for reply, other in zip(replies, expected, strict=True):
        assert texts(reply) == texts(other)
        logprobs = other.choices[0].logprobs.token_logprobs
        assert reply.choices[0].logprobs.token_logprobs == pytest.approx(logprobs, abs=1e-3)


class Model:
    """With what one rank answers."""

    def __init__(self, folder, name):
        self.folder = write_tiny_model(folder / name, name)
        self.flags = ["--model", self.folder]
        with Server(AGGREGATED, *self.flags, *keys("decode")) as server:
            self.answers = answers(server)


@pytest.fixture(scope="module")
def moe(tmp_path_factory):
    return Model(tmp_path_factory.mktemp("models"), "qwen3_moe")


@pytest.fixture(scope="module")
def deepseek(tmp_path_factory):
    return Model(tmp_path_factory.mktemp("models"), "deepseek")


@pytest.mark.parametrize(
    ("name", "layout", "ranks"),
    [
        ("moe", {"tensor_parallel": 2}, 2),
        ("moe", {"tensor_parallel": 4, "expert_parallel": 4}, 4),
        ("deepseek", {"tensor_parallel": 2, "data_parallel": 2, "expert_parallel": 4}, 4),
    ],
)
def test_ranks_answer_as_one_does(request, name, layout, ranks):
    model = request.getfixturevalue(name)
    with Server(AGGREGATED, *model.flags, *keys("decode", **layout)) as server:
        assert_alike(answers(server), model.answers)
        again = answers(server)
        assert_alike(again, model.answers)
        assert again[1].usage.prompt_tokens_details.cached_tokens > 0
        (replica,) = server.replicas("decode")
        assert len(set(replica["rank_pids"])) == ranks
        assert replica["rank_pids"][0] == replica["pid"]
    assert not any(map(is_running, replica["rank_pids"]))


def test_the_real_model_on_three_ranks(real_model):
    def run(**layout):
        with Server(AGGREGATED, *keys("decode", **layout)) as server:
            return answers(server, PROMPTS[:2])

    assert_alike(run(tensor_parallel=3), run())


@pytest.mark.parametrize(
    ("name", "prefill", "decode", "env"),
    [
        ("moe", {"tensor_parallel": 2}, {}, {}),
        ("moe", {}, {"tensor_parallel": 4}, {"UCX_TLS": "tcp"}),
        ("deepseek", {"tensor_parallel": 2}, {"data_parallel": 2, "expert_parallel": 2}, {}),
    ],
)
def test_kv_is_laid_out_anew_between_prefill_and_decode(request, name, prefill, decode, env):
    model = request.getfixturevalue(name)
    flags = [*model.flags, *keys("prefill", **prefill), *keys("decode", replicas=1, **decode)]
    with Server(DISAGGREGATED, *flags, env=env) as server:
        replies = answers(server, nvext={"extra_fields": ["worker_id"]})
        assert_alike(replies, model.answers)
        assert replies[1].nvext["worker_id"]["prefill_worker_id"] == server.replicas("prefill")[0]["id"]
        assert "reading from" in server.log()
        assert "computing a prompt here" not in server.log()


def test_blocks_on_disk_serve_another_layout(moe, tmp_path):
    tiers = {"host_cache": "4MiB", "disk_cache": "16MiB", "disk_cache_dir": tmp_path}
    prompts = ["All the tides of the year, in order. " * 60]
    with Server(AGGREGATED, *moe.flags, *keys("decode", tensor_parallel=2, **tiers)) as server:
        expected = answers(server, prompts)
        blocks = expected[0].usage.prompt_tokens // 16
        eventually(
            lambda: server.replicas("decode")[0]["kv"]["tiers"]["disk"]["stored_blocks"] >= blocks, "it is saved"
        )
    with Server(AGGREGATED, *moe.flags, *keys("decode", tensor_parallel=2, data_parallel=2, **tiers)) as server:
        restored = answers(server, prompts)
    assert_alike(restored, expected)
    assert restored[0].usage.prompt_tokens_details.cached_tokens > 0


def test_a_rank_that_dies_or_freezes_fails_the_stream_over(moe):
    flags = keys("decode", tensor_parallel=2, heartbeat_timeout="1s")
    with Server(AGGREGATED, *moe.flags, *flags, deaths_expected=True) as server:
        expected = texts(server.complete(**LONG))
        for rank, harm in ((1, signal.SIGKILL), (0, signal.SIGKILL), (1, signal.SIGSTOP)):
            stream = Stream(server, **LONG)
            victim = busy(server, "decode")
            os.kill(victim["rank_pids"][rank], harm)
            assert stream.texts() == expected
            (successor,) = settled(server, "decode", 1, without={victim["id"]})
            assert stream.chunks[-1].nvext["worker_id"]["decode_worker_id"] == successor["id"]
            eventually(lambda pids=victim["rank_pids"]: not any(map(is_running, pids)), "all its ranks have ended")
        assert nodes(server)["decode"]["restarts"] == 3


@pytest.mark.parametrize(
    ("layout", "status", "reason"),
    [
        ({"tensor_parallel": 3}, 2, "tensor_parallel 3 does not divide the 4 attention heads"),
        ({"data_parallel": 3, "expert_parallel": 3}, 2, "expert_parallel 3 does not divide the 8 experts"),
        ({"tensor_parallel": 2, "kv_cache": "1KiB"}, 1, "too small for one block"),
        ({"tensor_parallel": 2, "hosts": 2}, 2, "only with --discovery"),
        ({"device": "cuda"}, 1, "has 'device: cuda', but no GPU can be used: "),
    ],
)
def test_a_layout_that_cannot_work_is_refused(moe, layout, status, reason):
    command = [DYNAMO_RUN, AGGREGATED, *moe.flags, *keys("decode", **layout), "--http-port", "0"]
    env = os.environ | {"CUDA_VISIBLE_DEVICES": ""}
    result = subprocess.run(command, capture_output=True, text=True, timeout=PATIENCE_S, env=env, check=False)
    assert (result.returncode, reason in result.stderr) == (status, True), result.stderr


def spanning_graph(model, **layout):
    decode = {"kind": "decode", "hosts": 2, "kv_dtype": "f32", "device": "cpu", **layout}
    front = {"gateway": {"kind": "gateway", "served_name": "sim"}, "router": {"kind": "router"}}
    edges = ["gateway -> router -> decode"]
    return json.dumps({"version": 1, "model": str(model.folder), "nodes": front | {"decode": decode}, "edges": edges})


def test_one_replica_across_network_namespaces(moe, tmp_path):
    graph = spanning_graph(moe, tensor_parallel=4, expert_parallel=2)
    secure = ["--certs", make_certificates(tmp_path / "certificates")]
    with Switch() as switch, switch.first.visited(), Cluster(tmp_path, graph, switch.first) as cluster:
        cluster.etcd.start()
        front = cluster.start("gateway,router", *secure, place=switch.first)
        places = [switch.add(), switch.add()]
        hosts = [cluster.start("decode", *secure, place=place) for place in places]
        front.await_ready(decode=1)
        assert_alike(answers(front), moe.answers)
        assert nodes(front)["decode"]["wanted"] == 1
        assert "over UCX (tcp/eth0)" in hosts[0].log()

        request = LONG | {"max_tokens": 300}
        expected = texts(front.complete(**request))
        stream = Stream(front, **request)
        victim = busy(front, "decode")
        os.kill(victim["rank_pids"][3], signal.SIGKILL)
        assert stream.texts() == expected
        (successor,) = settled(front, "decode", 1, without={victim["id"]})

        # The host that does not lead leaves, and another takes its place.
        cluster.start("decode", *secure, place=switch.add())
        stream = Stream(front, **request)
        hosts[[place.address for place in places].index(successor["host"]) - 1].stop()
        assert stream.texts() == expected
        settled(front, "decode", 1, without={successor["id"]})


def test_hosts_agree_on_the_replica_to_give_up(moe, tmp_path):
    with Cluster(tmp_path, spanning_graph(moe, tensor_parallel=2, replicas=2)) as cluster:
        cluster.etcd.start()
        front = cluster.start("gateway,router")
        workers = [cluster.start("decode") for _ in range(2)]
        front.await_ready(decode=2)
        for turn in range(5):
            before = {replica["id"] for replica in settled(front, "decode", 2)}
            # A host gives up first what it has not yet heard to be ready.
            for host in workers:
                host.wait()
                eventually(lambda host=host, turn=turn: host.log().count(" is ready ") == turn, "both have heard")
            assert scale(front, "decode", 1) < 300
            assert settled(front, "decode", 1)[0]["id"] in before
            assert scale(front, "decode", 2) < 300
        settled(front, "decode", 2)
        assert not any(" is lost" in host.log() for host in cluster.hosts)
