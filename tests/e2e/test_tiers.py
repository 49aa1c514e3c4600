"""The real model's tokens and logprobs do not depend on the tier or peer that a prefix came from, or its faults."""

import os
import resource
import shutil
import signal
from concurrent.futures import ThreadPoolExecutor

import pytest
from graphs import settled
from harness import AGGREGATED, DISAGGREGATED, ROOT, Server, eventually, settings

TIERED, AGENTS = ROOT / "configs/tiered.yaml", ROOT / "configs/agents.yaml"
PROMPT = list(range(1000, 1145))
BLOCKS, REUSABLE = 9, 144
# The pool holds 11 blocks, so one other prompt pushes this one out.
SMALL = ["decode.kv_cache=4MiB", "decode.eviction=lru"]


def ask(server, prompt=PROMPT, **nvext):
    """Returns the exact output, and the reply's `nvext`."""
    extra = {"ignore_eos": True, "nvext": {"extra_fields": ["cache"], **nvext}}
    reply = server.complete(prompt, seed=3, max_tokens=6, logprobs=2, extra_body=extra)
    return reply.choices[0].logprobs.model_dump(), reply.nvext


def push_out(server, **nvext):
    ask(server, list(range(5000, 5168)), cache_salt=os.urandom(8).hex(), **nvext)


def sources(nvext):
    return {key.removesuffix("_tokens"): n for key, n in nvext["cache"].items() if key.endswith("_tokens") and n}


def tier(server, name):
    return server.replicas("decode")[0]["kv"]["tiers"][name]


def wait_for_writes(server, name, blocks=BLOCKS):
    eventually(lambda: tier(server, name)["written_blocks"] >= blocks, f"the {name} tier is written")


def block_files(folder):
    return [path for path in folder.rglob("*") if path.is_file() and path.stat().st_size > 300_000]


def tiered(folder, *keys, **options):
    base = [*SMALL, "decode.replicas=1", "decode.host_cache=0", f"decode.disk_cache_dir={folder}"]
    return Server(TIERED, *settings(*base, *keys), **options)


def in_bucket(bucket):
    keys = [*SMALL, "decode.object_cache=64MiB", f"decode.object_cache_url={bucket.url}"]
    return Server(AGGREGATED, *settings(*keys), env=bucket.env)


@pytest.fixture(scope="module")
def expected(aggregated):
    output, nvext = ask(aggregated, cache_salt="reference")
    assert sources(nvext) == {}
    return output


@pytest.fixture
def check(expected):
    """Asks for the prompt, checks the output, and returns its cached tokens by source."""

    def checked(server, **nvext):
        output, reply = ask(server, **nvext)
        assert output == expected
        return sources(reply)

    return checked


def test_host_then_disk_after_a_restart_and_never_under_another_salt(check, tmp_path):
    with tiered(tmp_path, "decode.host_cache=64MiB") as server:
        assert check(server) == {}
        push_out(server)
        assert check(server) == {"host": REUSABLE}
        wait_for_writes(server, "disk")
        assert f"}} {BLOCKS}\n" in next(
            line
            for line in server.request("/metrics")[1].splitlines(True)
            if line.startswith("kvbm_onboard_blocks_h2d")
        )
    with tiered(tmp_path) as server:
        assert check(server, cache_salt="tenant") == {}
        push_out(server)
        assert check(server) == {"disk": REUSABLE}


def test_damaged_file(check, tmp_path):
    with tiered(tmp_path) as server:
        check(server)
        wait_for_writes(server, "disk")
    victim = block_files(tmp_path)[0]
    content = bytearray(victim.read_bytes())
    content[len(content) // 2] ^= 1
    victim.write_bytes(content)
    with tiered(tmp_path) as server:
        assert check(server).get("disk", 0) < REUSABLE
        assert server.log().count("KV block is damaged") == 1


def test_changed_weights_under_the_same_name(real_model, tmp_path):
    model = shutil.copytree(real_model, tmp_path / "model")
    keys = settings(*SMALL, "decode.disk_cache=64MiB", f"decode.disk_cache_dir={tmp_path / 'kv'}")
    with Server(AGGREGATED, "--model", model, *keys) as server:
        ask(server)
        wait_for_writes(server, "disk")
    with (model / "model.safetensors").open("r+b") as weights:
        byte = weights.seek(150_000_000) and weights.read(1)
        weights.seek(150_000_000)
        weights.write(bytes([byte[0] ^ 1]))
    with Server(AGGREGATED, "--model", model, *keys) as server:
        assert sources(ask(server)[1]) == {}


def test_sigkill_in_the_middle_of_a_write(check, tmp_path):
    """A pipe in the place of the unfinished file holds the worker inside its write of the sixth block."""
    with tiered(tmp_path, deaths_expected=True) as server, ThreadPoolExecutor(1) as pool:
        server.complete(PROMPT[:81], max_tokens=1)
        wait_for_writes(server, "disk", 5)
        worker = settled(server, "decode", 1)[0]
        unfinished = block_files(tmp_path)[0].with_name("unfinished")
        os.mkfifo(unfinished)
        answer = pool.submit(check, server)
        with unfinished.open("rb") as pipe:
            assert len(pipe.read(100_000)) == 100_000
            os.kill(worker["pid"], signal.SIGKILL)
        answer.result()
        settled(server, "decode", 1, without=[worker["id"]])
        assert sum(check(server).values()) >= 80
        assert tier(server, "disk")["restored_blocks"] == 5
        wait_for_writes(server, "disk", BLOCKS - 5)
        assert not unfinished.exists()
    with tiered(tmp_path) as server:
        assert check(server) == {"disk": REUSABLE}


def test_full_disk(check, tmp_path):
    with tiered(tmp_path, "decode.snapshot=false") as server:
        resource.prlimit(settled(server, "decode", 1)[0]["pid"], resource.RLIMIT_FSIZE, (100_000, 100_000))
        for _ in range(2):
            check(server)
            push_out(server)
        eventually(lambda: tier(server, "disk")["failures"], "a write fails")
        assert server.log().count("disk_cache") == 1
        assert tier(server, "disk")["stored_blocks"] == 0


def test_object_store_is_shared_and_may_freeze_or_die(check, bucket):
    with in_bucket(bucket) as first:
        assert check(first) == {}
        wait_for_writes(first, "object")
    with in_bucket(bucket) as second:
        assert check(second, cache_salt="tenant") == {}
        push_out(second)
        assert check(second) == {"object": REUSABLE}
    for number in (signal.SIGSTOP, signal.SIGKILL):
        with in_bucket(bucket) as server:
            os.kill(bucket.pid, number)
            assert check(server) == {}
            push_out(server)
            assert server.log().count("a KV tier is failing") == 1


@pytest.mark.parametrize("env", [{}, {"UCX_TLS": "tcp"}], ids=["one host", "UCX over TCP"])
def test_peer(check, tmp_path, env):
    with tiered(tmp_path, "decode.replicas=2", "decode.host_cache=64MiB", "decode.disk_cache=0", env=env) as server:
        first, second = (replica["id"] for replica in settled(server, "decode", 2))
        assert check(server, backend_instance_id=first) == {}
        assert check(server, backend_instance_id=second) == {"peer": REUSABLE}

        assert check(server, backend_instance_id=first, cache_salt="tenant") == {}
        push_out(server, backend_instance_id=first)
        assert check(server, backend_instance_id=second, cache_salt="tenant") == {"peer": REUSABLE}


def test_frozen_peer(check, tmp_path):
    with tiered(tmp_path, "decode.replicas=2", "decode.heartbeat_timeout=60s") as server:
        first, second = settled(server, "decode", 2)
        check(server, backend_instance_id=first["id"])
        os.kill(first["pid"], signal.SIGSTOP)
        try:
            assert check(server, backend_instance_id=second["id"]) == {}
        finally:
            os.kill(first["pid"], signal.SIGCONT)
        assert server.log().count("cannot be pulled") == 1


def test_prefill_worker_restores_and_decode_receives(check):
    keys = [*SMALL, "prefill.kv_cache=4MiB", "prefill.eviction=lru", "prefill.host_cache=64MiB"]
    with Server(DISAGGREGATED, *settings(*keys, "decode.replicas=1")) as server:
        assert check(server) == {}
        push_out(server)
        assert check(server) == {"host": REUSABLE}


def test_pin_outlasts_other_prompts_within_its_quota(check):
    pin = {"cache_control": {"type": "ephemeral", "ttl": "10m"}}
    with Server(AGENTS, *settings(*SMALL, "decode.host_cache=5MiB", "decode.pin_quota=4MiB")) as server:
        granted = ask(server, **pin)[1]["cache_control"]
        assert granted == {"type": "ephemeral", "ttl_seconds": 600, "pinned_tokens": REUSABLE}
        granted = ask(server, cache_salt="tenant", **pin)[1]["cache_control"]
        assert (granted["pinned_tokens"], granted["limited_by"]) == (32, "pin_quota")
        push_out(server)
        push_out(server)
        assert check(server) == {"host": REUSABLE}
