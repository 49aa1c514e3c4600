"""The Debian packages, and what they hold beside the program: graphs by name, their schema and shell completion."""

import json
import os
import re
import shutil
import subprocess

import jsonschema
import pytest
import yaml
from harness import BUILD, DYNAMO_RUN, PATIENCE_S, ROOT, Server, find_program

SHIPPED = sorted(file.stem for file in ROOT.glob("configs/*.yaml"))


def run(*command, **options):
    return subprocess.run(command, capture_output=True, encoding="utf-8", timeout=PATIENCE_S, check=False, **options)


def output_of(*command, **options):
    done = run(*command, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.fixture(scope="module")
def packages(tmp_path_factory):
    """The file of each package, by its name."""
    for program in ("dpkg-shlibdeps", "file"):
        find_program(program)
    folder = tmp_path_factory.mktemp("packages")
    output_of("cpack", "--config", BUILD / "CPackConfig.cmake", "-B", folder, "-DCPACK_DEBIAN_COMPRESSION_TYPE=zstd")
    return {file.name.split("_")[0]: file for file in folder.glob("*.deb")}


@pytest.fixture(scope="module")
def usr(packages, tmp_path_factory):
    folder = tmp_path_factory.mktemp("unpacked")
    for file in packages.values():
        output_of("dpkg-deb", "--extract", file, folder)
    return folder / "usr"


@pytest.fixture(scope="module")
def schema():
    printed = json.loads(output_of(DYNAMO_RUN, "schema"))
    jsonschema.Draft7Validator.check_schema(printed)
    return jsonschema.Draft7Validator(printed)


@pytest.mark.usefixtures("real_model")
def test_the_unpacked_package_serves_the_real_model_by_a_graphs_name(usr, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with Server("disaggregated", program=usr / "bin/dynamo-run") as server:
        reply = server.chat("What is the capital of France?", temperature=0, max_tokens=12)
        assert "Paris" in reply.choices[0].message.content
        assert server.replicas("prefill")


def test_an_installed_program_reads_the_graphs_installed_with_it(usr, tmp_path):
    shutil.copy(ROOT / "configs/echo.yaml", usr / "share/dynamo/configs/only-here.yaml")
    (tmp_path / "link").symlink_to(usr / "bin/dynamo-run")
    assert output_of(tmp_path / "link", "check", "only-here", cwd=tmp_path).endswith("The graph is valid.\n")


def test_the_packages_depend_on_what_they_link_but_not_on_cuda(packages):
    depends = {name: output_of("dpkg-deb", "--field", file, "Depends") for name, file in packages.items()}
    assert all(library in depends["dynamo"] for library in ("libc6 (>=", "libcaf", "libucx0", "ca-certificates"))
    assert all(library in depends["dynamo-dev"] for library in ("dynamo (=", "libabsl-dev", "prometheus-cpp-dev"))
    assert not re.search("cuda|cublas|nccl|nvidia", "".join(depends.values()))
    assert ("dynamo-cuda" in packages) == (BUILD / "libdynamo_cuda.so").exists()


def test_the_packages_hold_the_schema_the_completions_and_the_licences(usr):
    for path, command in {
        "dynamo/graph.schema.json": ["schema"],
        "bash-completion/completions/dynamo-run": ["completion", "bash"],
        "zsh/vendor-completions/_dynamo-run": ["completion", "zsh"],
        "fish/vendor_completions.d/dynamo-run.fish": ["completion", "fish"],
    }.items():
        assert (usr / "share" / path).read_text() == output_of(DYNAMO_RUN, *command)
    for path in ("copyright", "xgrammar/LICENSE", "xgrammar/NOTICE", "picojson/LICENSE"):
        assert "Copyright" in (usr / "share/doc/dynamo" / path).read_text()


def test_the_cmake_package_names_nothing_of_the_checkout(usr):
    targets = "".join(file.read_text() for file in usr.glob("lib*/**/cmake/dynamo/dynamo-targets*.cmake"))
    assert "dynamo::dynamo_xgrammar" in targets
    assert str(ROOT) not in targets
    assert (usr / "include/dynamo/dynamo.hpp").exists()


def test_the_build_runs_a_shipped_graph_by_name_from_any_folder(tmp_path):
    assert output_of(DYNAMO_RUN, "echo", "in=stdin", input="Grüße", cwd=tmp_path) == "Grüße\n"
    by_file = output_of(DYNAMO_RUN, "check", ROOT / "configs/tiered.yaml", "--json")
    assert output_of(DYNAMO_RUN, "check", "tiered", "--json", cwd=tmp_path) == by_file
    assert output_of(DYNAMO_RUN, "simulate", "sim", "--requests", "5", cwd=tmp_path)


def test_a_file_or_a_model_wins_over_a_shipped_graph(tmp_path):
    def model_of(*words):
        return json.loads(output_of(DYNAMO_RUN, "check", "--json", *words, cwd=tmp_path))["model"]

    (tmp_path / "tiered").write_text((ROOT / "configs/aggregated.yaml").read_text().replace("HuggingFaceTB", "mine"))
    assert model_of("tiered").startswith("mine/")
    (tmp_path / "agents").mkdir()
    assert model_of("in=text", "agents").endswith("agents")
    assert model_of("out=native", "aggregated") == "aggregated"


def test_an_unknown_name_lists_the_shipped_graphs(tmp_path):
    done = run(DYNAMO_RUN, "disagregated", cwd=tmp_path)
    assert done.returncode == 2
    assert f"the shipped graphs are {', '.join(SHIPPED)};" in done.stderr


def test_the_schema_accepts_every_graph_of_the_project(schema):
    for file in [*ROOT.glob("configs/*.yaml"), *ROOT.glob("bench/*.yaml")]:
        assert not [error.message for error in schema.iter_errors(yaml.safe_load(file.read_text()))], file


@pytest.mark.parametrize(
    ("node", "keys", "is_valid"),
    [
        ("decode", {"kv_cache": "1.5 GiB", "host_cache": 0, "threads": "auto", "served_name": 7}, True),
        ("decode", {"engine": "vllm", "urls": ["a:1", "b:2"]}, True),
        ("gateway", {"overload_status": 503, "http": False, "slo_ttft_slowdown": 2.5}, True),
        ("router", {"policy": "dynamo", "temperature": 0.5}, True),
        ("decode", {"replica": 2}, False),
        ("decode", {"port": 8000}, False),
        ("decode", {"kind": "decoder"}, False),
        ("decode", {"engine": "fast"}, False),
        ("decode", {"replicas": 1025}, False),
        ("decode", {"replicas": [1]}, False),
        ("decode", {"kv_cache": "1 bucket"}, False),
        ("decode", {"sim_step": "1ms"}, False),
        ("gateway", {"http": "maybe"}, False),
        ("gateway", {"idle_timeout": 5}, False),
        ("router", {"temperature": 0.5}, False),
        (None, {"node": {}}, False),
        (None, {"version": 2}, False),
    ],
)
def test_the_schema_and_the_program_agree(schema, tmp_path, node, keys, is_valid):
    nodes = {kind: {"kind": kind} for kind in ("gateway", "router", "decode")}
    graph = {"version": 1, "model": "a/b", "nodes": nodes, "edges": ["gateway -> router -> decode"]}
    nodes.get(node, graph).update(keys)
    (tmp_path / "graph.yaml").write_text(json.dumps(graph))
    assert schema.is_valid(graph) == is_valid
    assert run(DYNAMO_RUN, "check", tmp_path / "graph.yaml").returncode == (0 if is_valid else 2)


def test_the_schema_has_every_kind_and_those_that_a_program_registers(schema):
    refusal = run(DYNAMO_RUN, "check", "echo", "--set", "router.kind=zzzzzzzz").stderr
    kinds = re.split(", | or ", refusal.partition("expected ")[2].strip())
    node = schema.schema["properties"]["nodes"]["additionalProperties"]
    assert sorted(node["properties"]["kind"]["enum"]) == sorted(kinds)

    guarded = yaml.safe_load((ROOT / "examples/guardrail.yaml").read_text())
    assert not schema.is_valid(guarded)
    jsonschema.validate(guarded, json.loads(output_of(BUILD / "examples/guardrail", "schema")))


def bash_offers(*words):
    """For a line that bash has split into `words`, with the cursor at its end."""
    script = """
        source <("$0" completion bash)
        COMP_WORDS=(dynamo-run "$@") COMP_CWORD=$#
        [[ $(complete -p dynamo-run) =~ -F\\ ([^ ]+) ]] && "${BASH_REMATCH[1]}"
        echo "${COMPREPLY[@]}"
    """
    return sorted(output_of("bash", "-c", script, DYNAMO_RUN, *words, env={"PATH": os.environ["PATH"]}).split())


@pytest.mark.parametrize(
    ("words", "offers"),
    [
        (["dis"], ["disaggregated"]),
        (["sch"], ["schema"]),
        (["check", "ec"], ["echo"]),
        (["check", "sch"], []),
        (["echo", "--http"], ["--http-host", "--http-port"]),
        (["echo", "--http-port", ""], []),
        (["check", "--json", "ec"], ["echo"]),
        (["echo", "in", "="], ["batch:", "http", "stdin", "text"]),
        (["out", "=", "s"], ["sglang", "sim"]),
        (["completion", ""], ["bash", "fish", "zsh"]),
    ],
)
def test_bash_completes(words, offers):
    assert bash_offers(*words) == offers


@pytest.mark.parametrize("command", [[], ["check"], ["simulate"], ["render"]])
def test_bash_offers_the_options_that_the_help_lists(command):
    listed = re.findall(r"^  (?:-h,)?(--[\w-]+)", output_of(DYNAMO_RUN, *command, "--help"), re.MULTILINE)
    assert bash_offers(*command, "--") == sorted(listed)


@pytest.mark.parametrize("words", [["completion"], ["completion", "csh"], ["schema", "echo"]])
def test_wrong_arguments_print_no_script(words):
    done = run(DYNAMO_RUN, *words)
    assert (done.returncode, done.stdout) == (2, "")
