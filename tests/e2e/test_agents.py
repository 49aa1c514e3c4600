"""Tools, schemas and pins with the real model."""

import datetime
import json
import os
import signal
from concurrent.futures import ThreadPoolExecutor
from typing import Literal

import jsonschema
import openai
import pydantic
import pytest
from agents import CHAT_TOOLS, CITY, MESSAGE_TOOLS, RESPONSE_TOOLS, anthropic_client
from graphs import busy
from harness import DISAGGREGATED, Server, settings, user

QUESTION = "What is the weather in Paris?"


class Outing(pydantic.BaseModel):
    city: Literal["Paris", "Rome"]
    day: datetime.date
    is_sunny: bool


def shaped(schema):
    return {"type": "json_schema", "json_schema": {"name": "answer", "schema": schema}}


def record(**properties):
    return {"type": "object", "properties": properties, "required": list(properties), "additionalProperties": False}


def test_openai_completes_a_streamed_tool_loop(aggregated):
    history = user(QUESTION)
    fields = {"model": aggregated.model, "tools": CHAT_TOOLS, "temperature": 0}
    forced = {"tool_choice": "required", "parallel_tool_calls": False}
    with aggregated.client.chat.completions.stream(messages=history, **forced, **fields) as stream:
        choice = stream.get_final_completion().choices[0]
    (call,) = choice.message.tool_calls
    assert (choice.finish_reason, call.function.name) == ("tool_calls", "get_weather")
    jsonschema.validate(json.loads(call.function.arguments), CITY)
    history += [choice.message, {"role": "tool", "tool_call_id": call.id, "content": "Sunny"}]
    chunks = list(aggregated.client.chat.completions.create(messages=history, stream=True, max_tokens=8, **fields))
    assert "".join(chunk.choices[0].delta.content or "" for chunk in chunks)


def test_responses_completes_a_streamed_tool_loop(aggregated):
    items = user(QUESTION)
    fields = {"model": aggregated.model, "tools": RESPONSE_TOOLS, "temperature": 0}
    choice = {"type": "function", "name": "get_weather"}
    with aggregated.client.responses.stream(input=items, tool_choice=choice, **fields) as stream:
        (call,) = stream.get_final_response().output
    jsonschema.validate(json.loads(call.arguments), CITY)
    items += [call, {"type": "function_call_output", "call_id": call.call_id, "output": "Sunny"}]
    reply = aggregated.client.responses.create(input=items, max_output_tokens=8, **fields)
    assert reply.output_text
    assert reply.usage.input_tokens_details.cached_tokens > 0


def test_anthropic_completes_a_streamed_tool_loop(aggregated):
    history = user(QUESTION)
    fields = {"model": aggregated.model, "tools": MESSAGE_TOOLS, "extra_body": {"temperature": 0}}
    choice = {"type": "any", "disable_parallel_tool_use": True}
    with anthropic_client(aggregated) as client:
        with client.messages.stream(messages=history, tool_choice=choice, max_tokens=32_000, **fields) as stream:
            reply = stream.get_final_message()
        (use,) = reply.content
        assert reply.stop_reason == "tool_use"
        jsonschema.validate(use.input, CITY)
        result = {"type": "tool_result", "tool_use_id": use.id, "content": "Sunny"}
        history += [{"role": "assistant", "content": reply.content}, *user([result])]
        with client.messages.stream(messages=history, max_tokens=8, **fields) as stream:
            assert stream.get_final_text()


def test_each_package_parses_a_structured_reply(aggregated):
    fields = {"model": aggregated.model, "extra_body": {"temperature": 0}}
    question = user("Plan an outing.")
    client = aggregated.client
    first = client.chat.completions.parse(messages=question, response_format=Outing, **fields).choices[0].message.parsed
    assert isinstance(first, Outing)
    assert isinstance(client.responses.parse(input=question, text_format=Outing, **fields).output_parsed, Outing)
    with anthropic_client(aggregated) as other:
        reply = other.messages.parse(messages=question, output_format=Outing, max_tokens=200, **fields)
    assert isinstance(reply.parsed_output, Outing)


def test_cache_control_blocks_pin_the_prompt(aggregated):
    system = [{"type": "text", "text": "Mind the tide. " * 12, "cache_control": {"type": "ephemeral", "ttl": "1s"}}]
    fields = {"model": aggregated.model, "system": system, "messages": user("Hi")}
    with anthropic_client(aggregated) as client:
        first, second = (client.messages.create(max_tokens=1, **fields).usage for _ in range(2))
        total = client.messages.count_tokens(**fields).input_tokens
    assert first.cache_creation_input_tokens >= 48
    assert second.cache_read_input_tokens >= 48
    for usage in (first, second):
        assert usage.input_tokens + usage.cache_creation_input_tokens + usage.cache_read_input_tokens == total


def test_tokenize_and_detokenize_agree_with_generation(aggregated):
    tokens = json.loads(aggregated.request("/tokenize", {"messages": user("Grüß 世界")})[1])
    assert tokens["count"] == len(tokens["tokens"]) == aggregated.chat("Grüß 世界", max_tokens=1).usage.prompt_tokens
    text = json.loads(aggregated.request("/detokenize", {"tokens": tokens["tokens"]})[1])["prompt"]
    assert text.endswith("Grüß 世界<|im_end|>\n<|im_start|>assistant\n")
    assert json.loads(aggregated.request("/tokenize", {"prompt": text})[1]) == tokens


WORD = {"type": "string", "minLength": 1, "maxLength": 8}
SCHEMAS = [
    CITY,
    record(name=WORD, age={"type": "integer", "minimum": 18, "maximum": 65}),
    record(price={"type": "number", "exclusiveMinimum": 0, "maximum": 9.5}),
    record(code={"type": "string", "pattern": "^[A-Z]{2}-[0-9]{3}$"}),
    record(day={"type": "string", "format": "date"}),
    record(note={"anyOf": [WORD, {"type": "null"}]}, kind={"const": 'a"b'}),
    {"type": "array", "items": {"type": "boolean"}, "minItems": 2, "maxItems": 4},
    {"type": "array", "prefixItems": [WORD, {"enum": [1, None, "é"]}], "items": False},
    record(next={"anyOf": [{"$ref": "#"}, {"type": "null"}]}),
    {"type": "object", "additionalProperties": {"type": "integer"}, "maxProperties": 2},
]


def test_200_sampled_replies_follow_their_schemas_or_are_marked_as_cut_off(aggregated):
    def sample(schema):
        return aggregated.chat("Answer in JSON.", response_format=shaped(schema), n=20, seed=7, max_tokens=32).choices

    whole = []
    with ThreadPoolExecutor(2) as pool:
        for schema, choices in zip(SCHEMAS, pool.map(sample, SCHEMAS), strict=True):
            assert len(choices) == 20
            assert {choice.finish_reason for choice in choices} <= {"stop", "length"}
            texts = [choice.message.content for choice in choices if choice.finish_reason == "stop"]
            for text in texts:
                jsonschema.validate(json.loads(text), schema, format_checker=jsonschema.FormatChecker())
            whole += texts
    print(f"{len(whole)} whole replies, {len(set(whole))} different")
    assert len(whole) > 150
    assert len(set(whole)) > 80


@pytest.mark.parametrize(
    ("schema", "named"),
    [
        ({"type": "array", "uniqueItems": True}, "uniqueItems"),
        ({"$ref": "http://127.0.0.1:1/schema"}, "ref"),
        ({"enum": list(range(2001))}, "2000"),
    ],
)
def test_a_schema_that_cannot_be_enforced_is_refused(aggregated, schema, named):
    with pytest.raises(openai.BadRequestError, match=named) as caught:
        aggregated.chat("Hi", response_format=shaped(schema), stream=True)
    assert caught.value.param == "response_format"


def test_a_schema_survives_disaggregation_and_failover(aggregated):
    schema = {"type": "array", "items": record(city={"enum": ["Paris", "Zürich"]}), "minItems": 12, "maxItems": 12}
    fields = {"response_format": shaped(schema), "seed": 3, "max_tokens": 600}
    expected = aggregated.chat("List some cities.", **fields).choices[0].message.content
    jsonschema.validate(json.loads(expected), schema)
    changes = settings("decode.replicas=2", "decode.placement=process")
    with Server(DISAGGREGATED, *changes, deaths_expected=True) as server:
        extra = {"nvext": {"extra_fields": ["worker_id"]}}
        stream = iter(server.chat("List some cities.", stream=True, extra_body=extra, **fields))
        chunks = [next(stream) for _ in range(8)]
        victim = busy(server, "decode")
        os.kill(victim["pid"], signal.SIGKILL)
        chunks += stream
        assert "".join(chunk.choices[0].delta.content or "" for chunk in chunks) == expected
        workers = chunks[-1].nvext["worker_id"]
        assert workers["decode_worker_id"] not in {victim["id"], workers["prefill_worker_id"]}
