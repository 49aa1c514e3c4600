"""Usage: seeds.py TARGET FOLDER

Writes a target's first inputs into FOLDER, and into FOLDER.dict the short string literals of the code that it tests.
"""

import json
import re
import struct
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
DATA = ROOT / "tests/data"
LITERAL = re.compile(r'R"(\w*)\((.*?)\)\1"|"((?:[^"\\\n]|\\.)*)"', re.DOTALL)
CONTINUATION = re.compile(r'(?<!\))"\n +"')


def files(*patterns):
    return [file for pattern in patterns for file in sorted(ROOT.glob(pattern))]


def literals(*patterns):
    for file in files(*patterns):
        for _, raw, plain in LITERAL.findall(CONTINUATION.sub("", file.read_text())):
            yield (raw or plain.replace("\\n", "\n").replace('\\"', '"')).encode()


def compact(value):
    return json.dumps(value, ensure_ascii=False, separators=(",", ":")).encode(errors="replace")


def template():
    cases = json.loads((DATA / "templates.json").read_text())
    given = cases["settings"]["snippet_input"]
    variables = compact({"messages": given["messages"], **given["variables"]})
    for source, *_ in cases["snippets"]:
        yield source.encode() + b"\0" + variables
    for source in literals("tests/text/chat_template_test.cpp", "tests/text/jinja/*.cpp"):
        if b"{{" in source or b"{%" in source:
            yield source + b"\0" + variables


def safetensors():
    for dtype, width in {"F32": 4, "F16": 2, "BF16": 2, "F8_E4M3": 1, "I64": 8}.items():
        first = {"dtype": dtype, "shape": [2, 3], "data_offsets": [0, 6 * width]}
        second = {"dtype": dtype, "shape": [], "data_offsets": [6 * width, 7 * width]}
        header = compact({"__metadata__": {"format": "pt"}, "x": first, "y": second})
        file = struct.pack("<Q", len(header)) + header + bytes(7 * width)
        yield file
        for shard in "ab":
            yield compact({"weight_map": {"x": "a", "y": shard}}) + b"\0" + file


def tokenizer_file():
    text = "<s>The café's  12345 ½\n中文 🌍".encode()
    for file in files("tests/data/tokenizers/*/tokenizer.json"):
        yield compact(json.loads(file.read_text())) + b"\0" + text
    for variant in json.loads((DATA / "tokenizers/variants.json").read_text()):
        base = json.loads((DATA / "tokenizers" / variant["family"] / "tokenizer.json").read_text())
        patch = variant["patch"]
        yield compact(base | patch | {"model": base["model"] | patch.get("model", {})}) + b"\0" + text
    for source in literals("tests/text/tokenizer/wordpiece_test.cpp"):
        if b'"vocab"' in source and b'"normalizer"' in source:
            yield compact(json.loads(source)) + b"\0" + "abbe A.世é abbbbb".encode()


def tokenizer_text():
    for number, text in enumerate(literals("tests/data/tokenizers/texts.json", "tests/text/tokenizer/*pp")):
        yield bytes([number % 256]) + text[:256]


def reply():
    # Five formats reason in <think>, and gpt-oss in its channels.
    formats = [6, 7, 8, 9, 10, 17]
    for text in literals("tests/text/reply_parser_test.cpp"):
        if len(text) > 20:
            yield from (bytes([choice, 0, 1]) + text for choice in formats)


def graph():
    for file in files("configs/*.yaml", "bench/*.yaml", "examples/*.yaml"):
        yield re.sub(rb"(?m)^ *#.*\n| +#.*", b"", file.read_bytes())
    yield from (text for text in literals("tests/graph/file/*pp") if b": " in text and b"\n" in text)


TARGETS = {
    "template": (template, "text/jinja/*.cpp"),
    "safetensors": (safetensors, "engine/model/safetensors.cpp"),
    "tokenizer_file": (tokenizer_file, "text/tokenizer/*.cpp"),
    "tokenizer_text": (tokenizer_text, "tests/text/tokenizer/*pp"),
    "reply": (reply, "text/reply/*pp"),
    "graph": (graph, "graph/file/*.cpp"),
}


def main(target, folder):
    seeds, code = TARGETS[target]
    Path(folder).mkdir(parents=True, exist_ok=True)
    for number, seed in enumerate(seeds()):
        Path(folder, f"seed-{number}").write_bytes(seed)
    words = sorted({word for word in literals(code) if 1 < len(word) <= 40 and word.count(b" ") < 2})
    Path(f"{folder}.dict").write_text(
        "".join('"' + "".join(f"\\x{byte:02x}" for byte in word) + '"\n' for word in words)
    )


if __name__ == "__main__":
    main(*sys.argv[1:])
