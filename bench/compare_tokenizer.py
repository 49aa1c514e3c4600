"""The row of compare.py that tokenizes on one thread. Each turn is a new process, so no side has seen the text."""

import gettext
import random
import sysconfig
import tempfile
from contextlib import suppress
from pathlib import Path
from pydoc_data.topics import topics

from common import BenchmarkError, Comparison, bench_program, environment, output_of, say
from server import model_folder

PACKAGES = ("tokenizers==1.0.1", "tokenizers==0.22.2", "fastokens==0.3.5")
TEXT_CHARACTERS = 4000
BYTES_OF_EACH_KIND = 700_000

PEER = """
import sys, time
library = __import__(sys.argv[1])
encoder = library.Tokenizer.from_file(sys.argv[2] + "/tokenizer.json")
encoder = encoder.compile() if hasattr(encoder, "compile") else encoder
texts = open(sys.argv[3], encoding="utf-8", newline="").read().split("\\0")[:-1]
encoder.encode("Warm up.")
began = time.perf_counter()
encoded = [encoder.encode(text, add_special_tokens=False) for text in texts]
seconds = time.perf_counter() - began
print(seconds, sum(len(each.ids) for each in encoded), sum(sum(each.ids) for each in encoded))
"""


def translations() -> str:
    lines: list[str] = []
    for path in sorted(Path("/usr/share/locale").glob("*/LC_MESSAGES/*.mo"))[::7]:
        with path.open("rb") as file, suppress(OSError, ValueError):
            lines += list(vars(gettext.GNUTranslations(file))["_catalog"].values())[:100]
    return "\n".join(lines)


def varied_texts() -> bytes:
    """Python's manual, its library's code, and this system's messages in other languages."""
    code = "".join(path.read_text()[:8000] for path in sorted(Path(sysconfig.get_path("stdlib")).glob("*.py")))
    texts = []
    for kind in ("\n".join(dict.fromkeys(topics.values())), code, translations()):
        some = kind.encode()[:BYTES_OF_EACH_KIND].decode(errors="ignore").replace("\0", "")
        texts += [some[start : start + TEXT_CHARACTERS] for start in range(0, len(some), TEXT_CHARACTERS)]
    random.Random(1).shuffle(texts)
    return "".join(f"{text}\0" for text in texts).encode()


def compare(rounds: int) -> Comparison:
    sides: dict[str, list[str | Path]] = {"": [bench_program("text_bench"), "encode"]}
    for package in PACKAGES:
        sides[package] = [
            environment(package.replace("==", "-"), package) / "python",
            "-c",
            PEER,
            package.split("=")[0],
        ]
    rates: dict[str, list[float]] = {name: [] for name in sides}
    results = set()
    say("Taking turns with the tokenizers")
    with tempfile.NamedTemporaryFile() as file:
        size = Path(file.name).write_bytes(varied_texts())
        for _ in range(rounds):
            for name, command in sides.items():
                seconds, *tokens = output_of("taskset", "-c", "0", *command, model_folder(), file.name).split()
                rates[name].append(size / float(seconds) / 1e6)
                results.add(tuple(tokens))
    if len(results) > 1:
        raise BenchmarkError(f"the tokenizers disagree on the count or the sum of the ids: {results}")
    return Comparison("tokenizer", f"{size / 1e6:.1f} MB of text", "MB/s", rates.pop(""), rates)
