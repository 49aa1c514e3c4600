"""The dynamo-run program, as a person or a script uses it."""

import json
import os
import pty
import shlex
import signal
import socket
import subprocess
import urllib.request
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import pytest
from harness import DISAGGREGATED, DYNAMO_RUN, MODEL, PATIENCE_S, ROOT, eventually

ECHO = ROOT / "configs/echo.yaml"

# Its echo does not fit in a pipe, so it cannot finish unread.
LONG = "x" * 100_000


def run(*args: str | Path, stdin: bytes = b"") -> tuple[int, str, str]:
    done = subprocess.run([DYNAMO_RUN, *args], input=stdin, capture_output=True, timeout=PATIENCE_S, check=False)
    return done.returncode, done.stdout.decode(), done.stderr.decode()


@contextmanager
def started(*args: str | Path, **options: Any) -> Iterator[subprocess.Popen[bytes]]:
    """Runs in a process group of its own, as a shell's foreground job does."""
    options = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, **options}
    with subprocess.Popen([DYNAMO_RUN, *args], bufsize=0, start_new_session=True, **options) as process:
        try:
            yield process
        finally:
            process.kill()


def read_line(process: subprocess.Popen[bytes], start: str = "") -> str:
    assert process.stdout
    for line in map(bytes.decode, process.stdout):
        if line.startswith(start):
            return line.strip()
    pytest.fail(f"the output ended with no line that starts with {start!r}")


def fetch(url: str, body: str | None = None) -> Any:
    request = urllib.request.Request(url, body.encode() if body else None, {"Content-Type": "application/json"})
    return urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request, timeout=PATIENCE_S)


def write_batch(path: Path, texts: list[str]) -> str:
    path.write_text("".join(json.dumps({"text": text}) + "\n" for text in texts))
    return f"in=batch:{path}"


def read_results(path: Path) -> list[dict[str, Any]]:
    return [json.loads(line) for line in path.read_bytes().splitlines()]


def test_help_and_version() -> None:
    code, out, _ = run("--help")
    assert code == 0
    assert "in=batch:FILE" in out
    assert "Examples:" in out
    code, out, _ = run("--version")
    assert (code, out.split()[0]) == (0, "dynamo-run")


def test_check_prints_the_graph_and_reads_no_model() -> None:
    code, out, _ = run("check", DISAGGREGATED, "--json", "--model", "no/such", "--set", "decode.replicas=3")
    assert code == 0
    graph = json.loads(out)
    assert graph["model"] == "no/such"
    assert [node["settings"]["replicas"] for node in graph["nodes"]] == [1, 1, 1, 3]
    assert graph["edges"][-1] == {"from": "prefill", "to": "decode"}
    code, out, _ = run("check", "--dot", DISAGGREGATED)
    assert code == 0
    assert out.startswith("digraph")
    assert '"prefill" -> "decode";' in out


@pytest.mark.parametrize("command", [[], ["check"]])
def test_a_wrong_graph_gets_its_line_and_exit_code_2(tmp_path: Path, command: list[str]) -> None:
    graph = tmp_path / "graph.yaml"
    graph.write_bytes(b"\xef\xbb\xbfversion: 1\r\n\r\nnodes:\r\n  a: { kind: gatway }\r\n")
    assert run(*command, graph) == (2, "", f"dynamo-run: {graph}:4: unknown kind 'gatway'; did you mean 'gateway'?\n")


@pytest.mark.parametrize(
    "args", [[], ["--bogus"], ["in=stdin", "out=echo"], ["out=echo", "--set", "gateway.http=false"]]
)
def test_bad_usage_gets_one_line_and_exit_code_2(args: list[str]) -> None:
    code, out, err = run(*args)
    assert (code, out, err.count("\n")) == (2, "", 1)


def test_a_failed_start_gets_its_cause_and_exit_code_1(tmp_path: Path) -> None:
    code, out, err = run("out=native", tmp_path, "--http-port", "0")
    assert (code, out) == (1, "")
    assert ".json" in err.splitlines()[-1]
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = str(taken.getsockname()[1])
        code, out, err = run(ECHO, "--http-port", port)
        assert (code, out) == (1, "")
        assert port in err.splitlines()[-1]
        # The other inputs open no port.
        assert run(ECHO, "--http-port", port, "in=stdin", stdin=b"hi")[:2] == (0, "hi\n")


@pytest.mark.parametrize("stop", [signal.SIGINT, signal.SIGTERM])
def test_the_printed_curl_line_works_and_a_signal_stops_the_server(stop: signal.Signals) -> None:
    name = 'it\'s "$HOME"'
    settings = ["--set", f"gateway.served_name={name}", "--set", "decode.placement=process"]
    with started("out=echo", "--http-port", "0", *settings) as process:
        assert read_line(process, "  gateway ->") == "gateway -> router -> decode"
        assert read_line(process).startswith("Listening on http://127.0.0.1:")
        _, url, _, _, _, body = shlex.split(read_line(process, "  curl "))
        with fetch(url, body) as response:
            reply = json.load(response)
        assert reply["model"] == name
        assert reply["choices"][0]["message"]["content"] == "Hello"
        os.killpg(process.pid, stop)
        assert process.wait(PATIENCE_S) == 0


def test_a_second_signal_cuts_the_drain_short() -> None:
    with started("out=echo", "--http-port", "0", "--set", "gateway.drain_timeout=1h") as process:
        url = read_line(process, "Listening on ").split()[-1]

        def is_draining() -> bool:
            try:
                fetch(url + "/health").close()
            except OSError:
                return True
            return False

        body = json.dumps({"model": "echo", "prompt": LONG, "max_tokens": len(LONG), "n": 2, "stream": True})
        with fetch(url + "/v1/completions", body):
            process.terminate()
            eventually(is_draining, "the drain begins")
            process.terminate()
            assert process.wait(PATIENCE_S) == 1


def test_a_signal_ends_a_download(tmp_path: Path) -> None:
    with socket.create_server(("127.0.0.1", 0)) as silent_hub:
        silent_hub.settimeout(PATIENCE_S)
        env = {"HF_ENDPOINT": f"http://127.0.0.1:{silent_hub.getsockname()[1]}", "HF_HOME": str(tmp_path)}
        with started("in=text", "org/name", env=env) as process, silent_hub.accept()[0]:
            process.terminate()
            assert process.wait(PATIENCE_S) == -signal.SIGTERM


def test_stdin_is_one_message() -> None:
    assert run("in=stdin", "out=echo", stdin="\ufeffé\n\nb\r\n".encode())[:2] == (0, "é\n\nb\n")
    assert run("--max-tokens", "3", ECHO, "in=stdin", stdin=b"abcdef")[:2] == (0, "abc\n")


def test_a_failed_answer_exits_with_1() -> None:
    code, out, err = run(ECHO, "in=stdin", "--set", "decode.kv_cache=64KiB", stdin=LONG.encode())
    assert (code, out) == (1, "")
    assert "KV" in err.splitlines()[-1]


def test_a_chat_remembers_its_turns_and_survives_a_failed_one() -> None:
    template = "gateway.chat_template={% for m in messages %}{{ m.role[0] }}({{ m.content }}){% endfor %}"
    turns = f"a\r\n\n{LONG}\nb".encode()
    code, out, err = run(ECHO, "in=text", "--set", template, "--set", "decode.kv_cache=128KiB", stdin=turns)
    assert (code, out) == (0, "u(a)\nu(a)a(u(a))u(b)\n")
    assert "KV" in err


def test_ctrl_c_cancels_an_answer_and_ctrl_d_ends_the_chat() -> None:
    template = f"gateway.chat_template={{{{ '{LONG}' if messages[-1].content == 'long' else 'short' }}}}"
    keyboard, terminal = pty.openpty()
    with started(ECHO, "in=text", "--set", template, "--set", "decode.placement=process", stdin=terminal) as process:
        assert process.stdout
        os.write(keyboard, b"long\n")
        assert process.stdout.read(1) == b"x"
        os.killpg(process.pid, signal.SIGINT)
        assert len(read_line(process)) < len(LONG) - 1
        os.write(keyboard, b"again\n")
        assert read_line(process) == "short"
        os.write(keyboard, b"\x04")
        assert process.wait(PATIENCE_S) == 0
    os.close(keyboard)
    os.close(terminal)


def test_a_signal_ends_a_chat_that_waits_for_input() -> None:
    with started(ECHO, "in=text") as process:
        assert process.stdin
        process.stdin.write(b"hi\n")
        assert read_line(process) == "hi"
        process.terminate()
        assert process.wait(PATIENCE_S) == 0


def test_a_batch_keeps_its_order_and_its_fields(tmp_path: Path) -> None:
    entries = [{"id": index, "text": f"é{index}" * (1 + index * 7 % 20)} for index in range(200)]
    batch = tmp_path / "in.jsonl"
    batch.write_text("\ufeff" + "\r\n\r\n".join(map(json.dumps, entries)), encoding="utf-8")
    (tmp_path / "output.jsonl").write_text("earlier")
    code, out, err = run(f"in=batch:{batch}", "out=echo", "--set", "gateway.max_sequences=8")
    assert (code, out) == (0, "")
    assert "output.1.jsonl" in err
    assert (tmp_path / "output.1.jsonl").read_text() == "earlier"
    for entry, result in zip(entries, read_results(tmp_path / "output.jsonl"), strict=True):
        assert result.pop("elapsed_ms") >= 0
        assert result.pop("tokens_out") >= result.pop("tokens_in") == len(str(entry["text"]).encode())
        assert result == {**entry, "response": entry["text"], "finish_reason": "stop"}


def test_a_failed_entry_does_not_disturb_the_others(tmp_path: Path) -> None:
    batch = write_batch(tmp_path / "in.jsonl", ["a", LONG, "b"])
    assert run(ECHO, batch, "--set", "decode.kv_cache=128KiB", "--output", tmp_path / "o")[0] == 1
    results = read_results(tmp_path / "o")
    assert [result.get("response") for result in results] == ["a", None, "b"]
    assert "KV" in results[1]["error"]


def test_a_bad_batch_is_refused_before_the_model_starts(tmp_path: Path) -> None:
    batch = tmp_path / "in.jsonl"
    batch.write_text('{"text": "a"}\n\n{"text": 1}\n')
    error = f"dynamo-run: {batch}:3: 'text' must be a string, not number\n"
    assert run(f"in=batch:{batch}", tmp_path) == (2, "", error)
    assert run(f"in=batch:{tmp_path}/none", tmp_path)[0] == 2
    assert run(write_batch(tmp_path / "output.jsonl", ["a"]), "out=echo")[0] == 2
    assert read_results(tmp_path / "output.jsonl") == [{"text": "a"}]


def test_an_interrupted_batch_keeps_what_has_finished(tmp_path: Path) -> None:
    texts = ["a"] + [LONG] * 50
    output = tmp_path / "output.jsonl"
    with started(ECHO, write_batch(tmp_path / "in.jsonl", texts), "--set", "decode.max_batch=2") as process:
        eventually(lambda: output.exists() and output.stat().st_size > 0, "a result is written")
        process.send_signal(signal.SIGINT)
        assert process.wait(PATIENCE_S) == 1
    results = read_results(output)
    assert [result["text"] for result in results] == texts
    assert results[0]["response"] == "a"
    assert results[-1]["error"] == "interrupted"
    assert all(result.get("response") == result["text"] for result in results if "error" not in result)


@pytest.mark.usefixtures("real_model")
def test_the_real_model_gives_one_answer_through_each_input(tmp_path: Path) -> None:
    question = "What is the capital of France?"
    sampling = ["--temperature", "0", "--max-tokens", "12"]
    code, out, _ = run("in=stdin", MODEL, *sampling, stdin=question.encode())
    assert code == 0
    assert "Paris" in out
    assert run("in=text", "out=native", MODEL, *sampling, stdin=question.encode())[:2] == (0, out)
    assert run(DISAGGREGATED, write_batch(tmp_path / "in.jsonl", [question]), *sampling)[0] == 0
    assert read_results(tmp_path / "output.jsonl")[0]["response"] + "\n" == out


def test_a_model_with_no_chat_template_serves_completions_and_refuses_to_chat(real_model: Path, tmp_path: Path) -> None:
    for name in ("config.json", "tokenizer.json"):
        (tmp_path / name).symlink_to(real_model / name)
    with started("out=echo", tmp_path, "--http-port", "0") as process:
        words = shlex.split(read_line(process, "  curl"))
        assert json.load(fetch(words[1], words[-1]))["choices"][0]["text"] == "Once upon a time"
    code, _, errors = run("in=text", "out=echo", tmp_path, stdin=b"hi\n")
    assert (code, "no chat template" in errors) == (1, True)

    (tmp_path / "chat_template.jinja").write_text("\r\n")
    code, _, errors = run("in=text", "out=echo", tmp_path, stdin=b"hi\n")
    assert (code, "chat_template.jinja is empty" in errors) == (1, True)
