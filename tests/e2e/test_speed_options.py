"""What makes the real model faster: int8, guessed tokens and the gateway's cache of prompts."""

import re
import subprocess

from harness import DISAGGREGATED, DYNAMO_RUN, Server, settings, user

NOTE = "The harbour closes at dusk, and the last ferry leaves an hour before that, unless the wind is from the north. "


def counted(server, name):
    return sum(map(float, re.findall(rf"^{name}{{.*}} (\S+)$", server.request("/metrics")[1], re.MULTILINE)))


def test_a_copying_reply_is_guessed_and_has_the_same_tokens(aggregated):
    def answer(**fields):
        reply = aggregated.complete(NOTE * 3, max_tokens=40, temperature=0, logprobs=1, **fields).choices[0]
        return reply.text, reply.logprobs.token_logprobs

    before = counted(aggregated, "dynamo_speculation_accepted_tokens_total")
    unguessed = answer(presence_penalty=1e-30)  # A sequence with a penalty is not guessed at.
    assert counted(aggregated, "dynamo_speculation_accepted_tokens_total") == before
    assert answer() == unguessed
    assert counted(aggregated, "dynamo_speculation_accepted_tokens_total") > before + 20


def test_a_long_chat_finds_its_earlier_turns(aggregated):
    history = [*user(NOTE * 10), {"role": "assistant", "content": "Noted."}, *user("When does it close?")]
    first = aggregated.chat(history, max_tokens=1).usage.prompt_tokens
    tokens = aggregated.exchange("/tokenize", {"messages": history})[2]
    ids = [int(each) for each in re.search(r"\[(.*)\]", tokens)[1].split(",")]
    assert len(ids) == first
    # The gateway has hashed the chat, and the worker hashes these.
    assert aggregated.complete(ids, max_tokens=1).usage.prompt_tokens_details.cached_tokens == (first - 1) // 16 * 16


def test_int8_weights_and_kv_serve_disaggregated(real_model):
    changes = [f"{node}.{key}=int8" for node in ("prefill", "decode") for key in ("quantize", "kv_dtype")]
    with Server(DISAGGREGATED, *settings("decode.replicas=1", *changes)) as server:
        reply = server.chat("What is the capital of France?", temperature=0, max_tokens=12)
        assert "Paris" in reply.choices[0].message.content
        assert "int8" in server.log()


def test_two_nodes_need_the_same_weights():
    command = [DYNAMO_RUN, "check", DISAGGREGATED, *settings("decode.quantize=int8")]
    result = subprocess.run(command, capture_output=True, text=True, check=False)
    assert result.returncode == 2
    assert "only one of 'prefill' and 'decode' has 'quantize: int8'" in result.stderr
