"""Each dialect through its official package. The model repeats the last message, so a test chooses its words."""

import json

import anthropic
import jsonschema
import openai
import pytest
from agents import CHAT_TOOLS, MESSAGE_TOOLS, RESPONSE_TOOLS, anthropic_client
from graphs import write_graph
from harness import Server, user

TEMPLATE = """{% if show %}{{ messages | tojson }}{{ reasoning_effort }} {{ enable_thinking }}\
{% else %}{{ messages[-1].content.split("\\n\\n# Tools")[0] }}{% endif %}"""
SHOW = {"chat_template_kwargs": {"show": True}}
THOUGHT = 'A "wet" day\u2028ahead?'


def call(city):
    return f'<tool_call>\n{{"name": "get_weather", "arguments": {{"city": "{city}"}}}}\n</tool_call>'


FULL = f"<think>{THOUGHT}</think>Looking.{call('Paris')}{call('Zürich')}"
CALLS = [{"city": "Paris"}, {"city": "Zürich"}]


@pytest.fixture(scope="module")
def parrot(tmp_path_factory):
    decode = {"kind": "decode", "engine": "echo", "chat_template": TEMPLATE, "reasoning_parser": "think"}
    with Server(write_graph(tmp_path_factory.mktemp("parrot") / "graph.json", decode=decode)) as server:
        yield server


def chat(server, streams, **fields):
    if not streams:
        return server.client.chat.completions.create(model=server.model, **fields)
    usage = {"include_usage": True}
    with server.client.chat.completions.stream(model=server.model, stream_options=usage, **fields) as stream:
        return stream.until_done().current_completion_snapshot


def respond(server, streams, **fields):
    if not streams:
        return server.client.responses.create(model=server.model, **fields)
    events = list(server.client.responses.create(model=server.model, stream=True, **fields))
    assert [event.sequence_number for event in events] == list(range(len(events)))
    for event in events:
        type(event).model_validate(event.to_dict())
    final = events[-1].response
    for index, item in enumerate(final.output):
        own = [event for event in events if getattr(event, "output_index", None) == index]
        text = item.arguments if item.type == "function_call" else item.content[0].text
        assert "".join(event.delta for event in own if event.type.endswith(".delta")) == text
        assert own[0].type == "response.output_item.added"
        assert own[-1].item == item
    return final


def message(server, streams, **fields):
    fields = {"model": server.model, "max_tokens": 4000, **fields}
    with anthropic_client(server) as client:
        if not streams:
            return client.messages.create(**fields)
        with client.messages.stream(**fields) as stream:
            return stream.get_final_message()


both_ways = pytest.mark.parametrize("streams", [False, True])


@both_ways
def test_a_chat_has_reasoning_content_and_parallel_calls(parrot, streams):
    reply = chat(parrot, streams, messages=user(FULL), tools=CHAT_TOOLS)
    said = reply.choices[0].message
    assert (said.reasoning_content, said.content, reply.choices[0].finish_reason) == (THOUGHT, "Looking.", "tool_calls")
    assert [json.loads(each.function.arguments) for each in said.tool_calls] == CALLS
    assert len({each.id for each in said.tool_calls}) == 2
    assert len(THOUGHT) < reply.usage.completion_tokens_details.reasoning_tokens < len(THOUGHT) + 20


@both_ways
def test_a_response_has_reasoning_text_and_calls(parrot, streams):
    reply = respond(parrot, streams, input=FULL, tools=RESPONSE_TOOLS, metadata={"a": "\u2028"})
    type(reply).model_validate(reply.to_dict())
    thought, _, *calls = reply.output
    assert (thought.content[0].text, reply.output_text, reply.status) == (THOUGHT, "Looking.", "completed")
    assert [json.loads(each.arguments) for each in calls] == CALLS
    assert (reply.metadata, reply.tools[0].name) == ({"a": "\u2028"}, "get_weather")
    cut = respond(parrot, streams, input="abcdef", max_output_tokens=3)
    assert (cut.output_text, cut.status, cut.incomplete_details.reason) == ("abc", "incomplete", "max_output_tokens")


@both_ways
def test_a_message_has_thinking_text_and_tool_use(parrot, streams):
    reply = message(parrot, streams, messages=user(FULL), tools=MESSAGE_TOOLS)
    thought, text, *calls = reply.content
    assert (thought.thinking, text.text, reply.stop_reason) == (THOUGHT, "Looking.", "tool_use")
    assert [each.input for each in calls] == CALLS
    assert reply.usage.output_tokens == len(FULL.encode())
    stopped = message(parrot, streams, messages=user("one two"), stop_sequences=[" t"])
    assert (stopped.content[0].text, stopped.stop_reason, stopped.stop_sequence) == ("one", "stop_sequence", " t")
    assert message(parrot, streams, messages=user("one two"), max_tokens=2).stop_reason == "max_tokens"


@both_ways
@pytest.mark.parametrize(
    "text", [call("Paris")[:-20], call("Paris").replace("get_weather", "rm"), "<tool_call>[1]</tool_call> <tool_ca"]
)
def test_what_only_looks_like_a_call_is_text(parrot, streams, text):
    choice = chat(parrot, streams, messages=user(text), tools=CHAT_TOOLS).choices[0]
    assert (choice.message.content, choice.message.tool_calls, choice.finish_reason) == (text, None, "stop")


def test_tool_choice_none_shows_no_tools_and_parses_none(parrot):
    said = parrot.chat(call("Paris"), tools=CHAT_TOOLS, tool_choice="none", extra_body=SHOW).choices[0].message
    assert said.tool_calls is None
    assert "Today's weather" not in said.content


def test_the_three_dialects_give_one_prompt(parrot):
    arguments = '{"city":"Paris"}'
    function = {"name": "get_weather", "arguments": arguments}
    history = [
        {"role": "system", "content": "Be brief."},
        *user("Weather?"),
        {
            "role": "assistant",
            "content": "On it.",
            "tool_calls": [{"id": "c", "type": "function", "function": function}],
        },
        {"role": "tool", "tool_call_id": "c", "content": "Rain"},
    ]
    shown = parrot.chat(history, tools=CHAT_TOOLS, reasoning_effort="low", extra_body=SHOW).choices[0].message.content
    assert all(part in shown for part in ["Be brief.", "Today's weather", "<tool_response>", "Rain", "low True"])

    items = [
        *user("Weather?"),
        {"role": "assistant", "content": [{"type": "output_text", "text": "On it."}]},
        {"type": "function_call", "call_id": "c", **function},
        {"type": "function_call_output", "call_id": "c", "output": "Rain"},
    ]
    fields = {"instructions": "Be brief.", "tools": RESPONSE_TOOLS, "reasoning": {"effort": "low"}, "extra_body": SHOW}
    assert respond(parrot, False, input=items, **fields).output_text == shown

    use = {"type": "tool_use", "id": "c", "name": "get_weather", "input": json.loads(arguments)}
    fields = {
        "system": [{"type": "text", "text": "Be brief."}],
        "messages": [
            *user("Weather?"),
            {"role": "assistant", "content": [{"type": "text", "text": "On it."}, use]},
            *user([{"type": "tool_result", "tool_use_id": "c", "content": "Rain"}]),
        ],
        "tools": MESSAGE_TOOLS,
        "thinking": {"type": "adaptive"},
        "output_config": {"effort": "low"},
        "extra_body": SHOW,
    }
    assert message(parrot, False, **fields).content[0].text == shown
    with anthropic_client(parrot) as client:
        assert client.messages.count_tokens(model=parrot.model, **fields).input_tokens == len(shown.encode())


@pytest.mark.parametrize(
    ("path", "body", "named"),
    [
        ("/v1/responses", {"input": "a", "previous_response_id": "r"}, "previous_response_id"),
        ("/v1/responses", {"input": "a", "max_output_tokens": 0}, "max_output_tokens"),
        ("/v1/responses", {"input": [{"type": "item_reference"}]}, "input[0].type"),
        ("/v1/responses", {"input": "a", "tools": [{"type": "web_search"}]}, "tools[0].type"),
        ("/v1/messages", {"messages": user("a")}, "max_tokens"),
        ("/v1/messages", {"messages": [{"role": "assistant", "content": "a"}], "max_tokens": 1}, "messages"),
        ("/v1/messages", {"messages": user([{"type": "document"}]), "max_tokens": 1}, "messages[0].content[0].type"),
        ("/v1/chat/completions", {"messages": user("a"), "tools": CHAT_TOOLS * 2}, "tools[1]"),
        ("/v1/chat/completions", {"messages": user("a"), "tool_choice": {"function": {"name": "f"}}}, "tool_choice"),
        ("/detokenize", {"tokens": [256]}, "tokens"),
    ],
)
def test_a_wrong_field_is_named_as_the_client_knows_it(parrot, path, body, named):
    status, text = parrot.request(path, body)
    assert status == 400
    assert f"`{named}`" in json.loads(text)["error"]["message"]


def test_errors_have_each_dialects_shape(parrot):
    with pytest.raises(anthropic.NotFoundError) as caught:
        message(parrot, True, messages=user("a"), model="other")
    assert (caught.value.body["type"], caught.value.body["error"]["type"]) == ("error", "not_found_error")
    assert caught.value.request_id
    with pytest.raises(openai.NotFoundError, match="no encode node for texts"):
        parrot.client.embeddings.create(model=parrot.model, input="a")
    with anthropic_client(parrot) as client:
        assert [each.display_name for each in client.models.list()] == [parrot.model]


def test_openapi_describes_the_routes_and_their_replies(parrot):
    api = json.loads(parrot.request("/openapi.json")[1])
    body = {"messages": user(FULL), "input": FULL, "prompt": "a", "tokens": [97], "max_tokens": 999}
    answered = set()
    for path, methods in api["paths"].items():
        for method, operation in methods.items():
            sent = {"input": FULL} if path == "/v1/responses" else body if "requestBody" in operation else None
            status, headers, text = parrot.exchange(path.replace("{", "").replace("}", ""), sent, method=method.upper())
            assert status in {200, 400, 404}
            assert "unknown_url" not in text
            described = operation["responses"]["200"] if status == 200 else api["components"]["responses"]["Error"]
            if schema := described["content"][headers.get_content_type()].get("schema"):
                jsonschema.validate(json.loads(text), {**schema, "components": api["components"]})
            if status == 200:
                answered.add(path)
    assert answered >= {"/v1/chat/completions", "/v1/completions", "/v1/responses", "/v1/messages", "/v1/graph"}
    assert len(answered) >= 13


@both_ways
def test_a_reply_ends_with_its_first_call_if_only_one_is_allowed(parrot, streams):
    choice = chat(parrot, streams, messages=user(FULL), tools=CHAT_TOOLS, parallel_tool_calls=False).choices[0]
    assert choice.finish_reason == "tool_calls"
    assert [json.loads(each.function.arguments) for each in choice.message.tool_calls] == CALLS[:1]


def test_a_named_parser_trusts_a_template_that_shows_tools(tmp_path):
    template = "{{ tools[0].function.name }}{{ messages[-1].content }}"
    decode = {"kind": "decode", "engine": "echo", "chat_template": template, "tool_parser": "mistral"}
    with Server(write_graph(tmp_path / "graph.json", decode=decode)) as server:
        said = server.chat('[TOOL_CALLS]get_weather[ARGS]{"city": "Paris"}', tools=CHAT_TOOLS).choices[0].message
    assert (said.content, json.loads(said.tool_calls[0].function.arguments)) == ("get_weather", CALLS[0])
