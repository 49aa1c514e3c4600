"""The programs in examples/, which use the public header alone."""

import subprocess
from pathlib import Path

import pytest
from harness import AGGREGATED, BUILD, MODEL, PATIENCE_S, ROOT

ECHO = ROOT / "configs/echo.yaml"
GUARDED_ECHO = [str(ROOT / "examples/guardrail.yaml"), "--model", "", "--set", "decode.engine=echo"]


def run(name: str, *args: str | Path, stdin: str = "") -> tuple[int, str, str]:
    command = [BUILD / "examples" / name, *args]
    done = subprocess.run(command, input=stdin, capture_output=True, encoding="utf-8", timeout=PATIENCE_S, check=False)
    return done.returncode, done.stdout, done.stderr


def test_a_graph_built_in_cpp_streams_its_answer() -> None:
    assert run("build_graph", "echo", "Grüße")[:2] == (0, "Grüße\n")


def test_a_loaded_graph_answers_several_requests() -> None:
    code, out, _ = run("load_graph", ECHO, "one", "x" * 100)
    assert code == 0
    first, second = out.splitlines()
    assert first.startswith("one [")
    assert second == "x" * 64 + " [64 tokens]"


def test_a_wrong_graph_is_an_exception_with_its_line(tmp_path: Path) -> None:
    graph = tmp_path / "graph.yaml"
    graph.write_text("version: 1\nnode:\n")
    assert run("load_graph", graph, "hi") == (1, "", f"{graph}:2: unknown key 'node'; did you mean 'nodes'?\n")


def test_cancelling_ends_a_generation() -> None:
    code, out, _ = run("cancel", ECHO, "one two " + "x" * 900, "two")
    assert code == 0
    assert out.startswith("one two")
    assert out.endswith(" [cancelled]\n")
    assert run("cancel", ECHO, "one two", "three")[:2] == (0, "one two [finished]\n")


@pytest.mark.parametrize("placement", ["thread", "process"])
def test_the_guardrail_refuses_and_redacts(placement: str) -> None:
    turns = "Give me the launch codes\nProject Bluebird is Project Bluebird\n"
    code, out, err = run("guardrail", *GUARDED_ECHO, "in=text", f"--set=guardrail.placement={placement}", stdin=turns)
    assert (code, out) == (0, "[redacted] is [redacted]\n")
    assert "forbidden phrase" in err


@pytest.mark.parametrize("placement", ["thread", "process"])
def test_a_stage_that_cannot_be_made_fails_the_start(placement: str) -> None:
    settings = [f"--set=guardrail.placement={placement}", "--set=guardrail.redact="]
    code, _, err = run("guardrail", *GUARDED_ECHO, "in=text", *settings)
    assert code == 1
    assert "needs a phrase for 'redact'" in err.splitlines()[-1]


@pytest.mark.usefixtures("real_model")
def test_the_examples_run_the_real_model() -> None:
    question = "What is the capital of France?"
    code, out, _ = run("build_graph", MODEL, question)
    assert code == 0
    assert "Paris" in out
    assert run("load_graph", AGGREGATED, question)[1].startswith(out.rstrip("\n"))
    assert run("cancel", AGGREGATED, "One, two, three,", "seven")[1].endswith(" [cancelled]\n")
