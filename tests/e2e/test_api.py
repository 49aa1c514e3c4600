"""OpenAI's API on the real model, through the official client."""

import json
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import openai
import pytest
from harness import SHARED, skip, user

STORY = "Write a long story about a lighthouse keeper."
GREEDY = {"temperature": 0, "max_tokens": 16}


def text_of(reply):
    return reply.choices[0].message.content


def joined(chunks, index=0):
    return "".join(c.delta.content or "" for chunk in chunks for c in chunk.choices if c.index == index)


def test_outside_check_passes(shipped):
    check = SHARED / "checks/api_check.py"
    if not check.exists():
        skip(f"{check} is absent")
    result = subprocess.run([sys.executable, check, shipped.url], capture_output=True, text=True, check=False)
    assert result.returncode == 0, result.stdout + result.stderr


def test_the_model_answers_and_stops_by_itself(shipped):
    reply = shipped.chat("What is the capital of France?", temperature=0)
    assert "Paris" in text_of(reply)
    assert "<|im_end|>" not in text_of(reply)
    assert reply.choices[0].finish_reason == "stop"


def test_usage_comes_in_a_chunk_of_its_own(disaggregated):
    *content, last = disaggregated.chat(STORY, stream=True, stream_options={"include_usage": True}, **GREEDY)
    assert all(chunk.usage is None for chunk in content)
    assert last.choices == []
    assert last.usage.completion_tokens == 16
    assert joined(content) == text_of(disaggregated.chat(STORY, **GREEDY))


def test_a_stop_string_across_tokens_never_shows(disaggregated):
    tokens = [entry.token for entry in disaggregated.chat(STORY, logprobs=True, **GREEDY).choices[0].logprobs.content]
    stop, full = tokens[6][-1] + tokens[7] + tokens[8][0], "".join(tokens)
    chunks = list(disaggregated.chat(STORY, stream=True, stop=[stop], **GREEDY))
    assert joined(chunks) == full[: full.index(stop)]
    assert chunks[-1].choices[0].finish_reason == "stop"


def test_split_characters_arrive_whole(disaggregated):
    fields = {"prompt": "한국어 🦙 " * 8, "temperature": 0, "max_tokens": 24}
    pieces = [chunk.choices[0].text for chunk in disaggregated.complete(stream=True, **fields)]
    assert "".join(pieces) == disaggregated.complete(**fields).choices[0].text
    assert any(ord(character) > 0x7FF for character in "".join(pieces[:-1]))
    assert "\ufffd" not in "".join(pieces[:-1])


def test_bytes_that_are_not_utf8_are_replaced(aggregated, real_model):
    lone_lead_byte = json.loads((real_model / "tokenizer.json").read_text())["model"]["vocab"]["â"]
    fields = {"temperature": 0, "max_tokens": 3, "logit_bias": {lone_lead_byte: 100}}
    reply = aggregated.chat("Hi", logprobs=True, **fields)
    assert text_of(reply) == joined(aggregated.chat("Hi", stream=True, **fields)) == "\ufffd" * 3
    assert reply.choices[0].logprobs.content[0].bytes == [0xE2]


def test_nulls_and_content_parts(aggregated):
    expected = text_of(aggregated.chat("Name a colour.\nThen a fruit.", **GREEDY))
    parts = [{"type": "text", "text": "Name a colour."}, {"type": "text", "text": "Then a fruit."}]
    assert text_of(aggregated.chat(user(parts), top_p=None, stop=None, seed=None, n=None, **GREEDY)) == expected


def test_overflow_is_an_http_error_even_when_streaming(disaggregated):
    with pytest.raises(openai.BadRequestError, match="context"):
        disaggregated.chat("word " * 9000, stream=True)


def test_without_a_limit_the_answer_runs_to_its_end(aggregated):
    reply = aggregated.chat("Hi", temperature=0, logit_bias={2: 100}, extra_body={"min_tokens": 300})
    assert (reply.choices[0].finish_reason, reply.usage.completion_tokens) == ("stop", 301)


def test_several_choices_stream_apart_and_count_the_prompt_once(disaggregated):
    fields = {"n": 3, "seed": 4, "max_tokens": 12}
    reply = disaggregated.chat(STORY, **fields)
    chunks = list(disaggregated.chat(STORY, stream=True, **fields))
    assert [joined(chunks, index) for index in range(3)] == [choice.message.content for choice in reply.choices]
    assert len({choice.message.content for choice in reply.choices}) == 3
    assert sorted(c.index for chunk in chunks for c in chunk.choices if c.finish_reason) == [0, 1, 2]
    assert reply.usage.prompt_tokens == disaggregated.chat(STORY, max_tokens=1).usage.prompt_tokens


def test_logprobs_have_text_value_and_bytes(disaggregated):
    for entry in disaggregated.chat(STORY, logprobs=True, top_logprobs=3, **GREEDY).choices[0].logprobs.content:
        assert (entry.token, entry.logprob) == (entry.top_logprobs[0].token, entry.top_logprobs[0].logprob)
        assert len(entry.top_logprobs) == 3
        assert all(bytes(item.bytes).decode() == item.token and item.logprob < 0 for item in entry.top_logprobs)


def test_a_seed_fixes_the_answer_beside_unseeded_requests(aggregated):
    def answer(seed):
        return text_of(aggregated.chat(STORY, seed=seed, max_tokens=16))

    alone = answer(7)
    with ThreadPoolExecutor(4) as pool:
        together = list(pool.map(answer, [None, 7, None, 8]))
    assert together[1] == alone
    assert together[3] != alone


@pytest.mark.parametrize("narrow", [{"top_k": 1}, {"top_p": 1e-6}, {"min_p": 1}])
def test_the_narrowest_filter_is_greedy(aggregated, narrow):
    sampled = aggregated.chat(STORY, temperature=2, max_tokens=16, extra_body=narrow)
    assert text_of(sampled) == text_of(aggregated.chat(STORY, **GREEDY))


@pytest.mark.parametrize("penalty", [{"frequency_penalty": 2}, {"presence_penalty": 2}, {"repetition_penalty": 2}])
def test_penalties_bring_new_words(aggregated, penalty):
    def words(extra):
        reply = aggregated.complete("The cat sat on the mat. The dog", temperature=0, max_tokens=40, extra_body=extra)
        return set(reply.choices[0].text.split())

    assert len(words(penalty)) > len(words({}))


def test_stop_ids_and_ignore_eos(aggregated):
    def finish(bias, **extra):
        reply = aggregated.chat("Hi", logit_bias={bias: 100}, extra_body=extra, **GREEDY)
        return reply.choices[0].finish_reason, reply.usage.completion_tokens

    assert finish(2) == ("stop", 1)
    assert finish(2, ignore_eos=True) == ("length", 16)
    assert finish(1000, stop_token_ids=[1000]) == ("stop", 1)


def test_a_bad_request_does_not_disturb_a_running_one(disaggregated):
    expected = text_of(disaggregated.chat(STORY, temperature=0, max_tokens=32))
    stream = disaggregated.chat(STORY, stream=True, temperature=0, max_tokens=32)
    for fields in [{"prompt": [49152]}, {"prompt": [-1]}, {"prompt": ""}, {"prompt": "a", "logit_bias": {10**6: 1}}]:
        with pytest.raises(openai.BadRequestError):
            disaggregated.complete(**fields)
    assert joined(stream) == expected


@pytest.mark.parametrize(
    "field",
    [{"bad_words": ["a"]}, {"allowed_token_ids": [5]}, {"add_generation_prompt": False}, {"chat_template": "a"}],
)
def test_a_field_that_cannot_be_honoured_is_refused_by_name(aggregated, field):
    with pytest.raises(openai.BadRequestError, match=next(iter(field))):
        aggregated.chat("Hi", extra_body=field)


def test_a_reply_names_the_processes_that_served_it(disaggregated):
    nvext = {"extra_fields": ["worker_id", "timing"], "unknown": 1}
    reply = disaggregated.chat("Where did this run? " * 10, max_tokens=2, extra_body={"nvext": nvext})
    ids, timing = reply.nvext["worker_id"], reply.nvext["timing"]
    (prefill,) = disaggregated.replicas("prefill")
    decodes = disaggregated.replicas("decode")
    assert ids["prefill_worker_id"] == prefill["id"]
    assert ids["decode_worker_id"] in [decode["id"] for decode in decodes]
    assert len({disaggregated.process.pid, prefill["pid"], *(decode["pid"] for decode in decodes)}) == 4
    assert timing["kv_transferred_blocks"] >= 3
    assert 0 < timing["prefill_time_ms"] <= timing["ttft_ms"] <= timing["total_time_ms"]
