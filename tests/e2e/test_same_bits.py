"""Tokens and logprobs do not depend on topology, batch, cache, chunking, preemption or threads."""

from concurrent.futures import ThreadPoolExecutor

import pytest
from harness import AGGREGATED, DISAGGREGATED, Server, settings

PROMPTS = ["Hi", "Count the ships in the harbour. " * 9, "Describe a storm at sea, wave by wave. " * 14, "Why?  " * 31]


def generate(server, prompt, salt):
    """Returns the exact output, and the prompt tokens that came from the cache."""
    extra = {"ignore_eos": True, "repetition_penalty": 1.1, "nvext": {"cache_salt": salt}}
    reply = server.chat(prompt, seed=3, top_p=0.95, max_tokens=40, logprobs=True, top_logprobs=2, extra_body=extra)
    return reply.choices[0].logprobs.model_dump(), reply.usage.prompt_tokens_details.cached_tokens


def generate_together(server, salt):
    with ThreadPoolExecutor(len(PROMPTS)) as pool:
        return zip(*pool.map(lambda prompt: generate(server, prompt, salt + prompt), PROMPTS), strict=True)


@pytest.fixture(scope="module")
def expected(real_model):
    """Aggregated, alone, cold and on one thread."""
    with Server(AGGREGATED, *settings("decode.threads=1")) as server:
        outputs, cached = zip(*(generate(server, prompt, prompt) for prompt in PROMPTS), strict=True)
    assert not any(cached)
    return outputs


def test_batched_cold_and_cached(shipped, expected):
    outputs, cached = generate_together(shipped, "same bits")
    assert outputs == expected
    assert not any(cached)
    outputs, cached = generate_together(shipped, "same bits")
    assert outputs == expected
    assert all(cached)


def test_preempted(aggregated):
    def choices(server):
        reply = server.chat("Hi", n=3, seed=2, max_tokens=48, logprobs=True, extra_body={"ignore_eos": True})
        return [choice.logprobs for choice in reply.choices]

    with Server(AGGREGATED, *settings("decode.kv_cache=3MiB"), env={"DYNAMO_LOG": "debug"}) as server:
        assert choices(server) == choices(aggregated)
        assert "preempted" in server.log()


@pytest.mark.parametrize(
    ("graph", "keys", "env"),
    [
        pytest.param(AGGREGATED, ["decode.threads=2"], {}, id="two threads"),
        pytest.param(
            AGGREGATED, ["decode.kv_cache=6MiB", "decode.block_size=4", "decode.prefill_chunk=7"], {}, id="cramped"
        ),
        pytest.param(DISAGGREGATED, ["prefill.placement=thread", "decode.placement=thread"], {}, id="one process"),
        pytest.param(DISAGGREGATED, ["prefill.prefill_chunk=24"], {"UCX_TLS": "tcp"}, id="UCX over TCP"),
        pytest.param(DISAGGREGATED, [], {"UCX_TLS": "sysv,self"}, id="UCX over shared memory"),
    ],
)
def test_other_settings(expected, graph, keys, env):
    with Server(graph, *settings(*keys), env=env) as server:
        outputs, _ = generate_together(server, "")
        assert "computing a prompt here" not in server.log()
    assert outputs == expected
