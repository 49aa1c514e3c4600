"""Two real llama-server processes behind the router, with the real model."""

import json
import os
import signal
import subprocess
import urllib.request

import openai
import pytest
from graphs import WORKER_ID, Stream, busy, settled, write_graph
from harness import DYNAMO_RUN, PATIENCE_S, ROOT, Server, eventually, find_program, settings, torch_python

GREEDY = {"temperature": 0}
LONG_TEXTS = {
    "English": "The numbers in order: one, two, three, four, five, six,",
    "Japanese": "猫が好き🦊。犬も好き🦊。猫が好き🦊。犬も好き🦊。猫が好き🦊。犬も好き🦊。",
}


@pytest.fixture(scope="module")
def llama(real_model, tmp_path_factory):
    weights = tmp_path_factory.mktemp("gguf") / "a model.gguf"
    # conda-forge's build is several times slower with 16 bits.
    subprocess.run([torch_python(), ROOT / "bench/to_gguf.py", real_model, "f32", weights], check=True)
    command = f"{find_program('llama-server')} -m '{weights}' --port {{port}} --threads 1 --parallel 2 --ctx-size 4096"
    with Server(ROOT / "configs/llamacpp.yaml", *settings(f"decode.command={command}"), deaths_expected=True) as server:
        yield server
    weights.unlink()


def directly(replica, prompt, **fields):
    body = json.dumps({"prompt": prompt, "temperature": 0, **fields}).encode()
    with urllib.request.urlopen(f"{replica['engine']['url']}/completion", body, PATIENCE_S) as reply:
        return json.load(reply)


def test_a_chat_is_answered_as_the_native_engine_answers_it(llama, aggregated):
    ours, native = (s.chat("What is the capital of France?", logprobs=True, **GREEDY) for s in (llama, aggregated))
    assert "Paris" in ours.choices[0].message.content
    assert ours.choices[0].message.content == native.choices[0].message.content
    assert ours.choices[0].finish_reason == "stop"
    assert ours.usage.total_tokens == native.usage.total_tokens
    scores = [[token.logprob for token in reply.choices[0].logprobs.content] for reply in (ours, native)]
    assert scores[0] == pytest.approx(scores[1], abs=0.1)
    assert llama.complete("1, 2, 3, 4,", stop=" 7", **GREEDY).choices[0].text == " 5, 6,"
    assert "llama_" in llama.log()  # Its output is forwarded.


def test_a_prefix_returns_to_the_server_that_has_it(llama):
    prefixes = [f"Notes on {topic}. " * 16 for topic in ("rivers", "glaciers", "deserts", "forests")]
    homes = [settled(llama, "decode", 2)[index]["id"] for index in (0, 1, 1, 0)]
    for prefix, home in zip(prefixes, homes, strict=True):
        llama.complete(prefix, max_tokens=1, extra_body={"nvext": {"backend_instance_id": home}})
    for prefix, home in zip(prefixes, homes, strict=True):
        reply = llama.complete(prefix + "In short,", max_tokens=1, extra_body=WORKER_ID)
        assert reply.nvext["worker_id"]["decode_worker_id"] == home
        assert reply.usage.prompt_tokens_details.cached_tokens > 60


def test_characters_that_span_tokens_arrive_whole_and_are_counted(llama):
    prompt = LONG_TEXTS["Japanese"]
    expected = directly(settled(llama, "decode", 2)[0], prompt, n_predict=30)
    stream = Stream(llama, prompt=prompt, max_tokens=30, stream_options={"include_usage": True}, **GREEDY)
    text = stream.texts()[0]
    assert "🦊" in text and "\ufffd" not in text
    assert text == expected["content"].rstrip("\ufffd")
    assert stream.chunks[-1].usage.completion_tokens == 30


@pytest.mark.parametrize("language", LONG_TEXTS)
def test_a_stream_survives_the_death_of_its_server(llama, language):
    settled(llama, "decode", 2)
    fields = {"prompt": LONG_TEXTS[language], "max_tokens": 40, **GREEDY}
    expected = llama.complete(**fields).choices[0].text
    eventually(llama.is_idle, "the first request is over")
    stream = Stream(llama, first=5, **fields)
    victim = busy(llama, "decode")
    os.kill(victim["engine"]["pid"], signal.SIGKILL)
    assert stream.texts() == [expected]
    assert stream.chunks[-1].nvext["worker_id"]["decode_worker_id"] != victim["id"]
    settled(llama, "decode", 2, without={victim["id"]})


def test_what_it_cannot_honour_is_refused(llama):
    with pytest.raises(openai.BadRequestError, match="`min_tokens` is not supported by the llamacpp engine"):
        llama.complete("Hi", extra_body={"min_tokens": 2})
    with pytest.raises(openai.BadRequestError, match="maximum context length is 2048"):
        llama.complete("word " * 3000, max_tokens=1)


def test_a_server_of_another_model_is_refused(llama, real_model, tmp_path):
    url = settled(llama, "decode", 2)[0]["engine"]["url"]
    decode = {"kind": "decode", "engine": "llamacpp", "urls": url}
    other = tmp_path / "wider"
    other.mkdir()
    for name in ("tokenizer.json", "tokenizer_config.json"):
        (other / name).symlink_to(real_model / name)
    (other / "config.json").write_text(json.dumps({"hidden_size": 960}))
    graph = write_graph(tmp_path / "g.yaml", decode={**decode, "model": str(other)})
    run = subprocess.run([DYNAMO_RUN, graph, "--http-port", "0"], capture_output=True, text=True, timeout=PATIENCE_S)
    assert run.returncode == 1 and f"the llamacpp engine at {url} serves" in run.stderr and "width" in run.stderr
