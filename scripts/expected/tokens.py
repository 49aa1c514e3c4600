"""Writes tests/data/tokenizers: small tokenizers, and what the `tokenizers` package makes of some texts with them.

Each family gets a vocabulary trained here, inside the pipeline of its real tokenizer.json. A variant replaces some
components of a family, to cover the options that no family uses.
"""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from huggingface_hub import hf_hub_download
from tokenizers import Tokenizer, pre_tokenizers, trainers

Json = dict[str, Any]

OUTPUT = Path(__file__).resolve().parents[2] / "tests/data/tokenizers"
REAL_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"

# Variants see only these.
DENSE_TEXTS = [
    "",
    "  The cat--the hat,, and 12345 ½ rats!  ",
    "the end<s> the</s>the  <s>  ",
    "\tİt's ﬁne: Cafe\u0301 café Ⅻ \u1112\u1161\u11ab 한 a\u0307\u0323 \u212b\u180e x\u00a0y_z\u200d\n",
    "-a-b--the 🦜🦚 ☃x scatter cat. the▁end",
]
TEXTS = [
    *DENSE_TEXTS,
    " ",
    "Hello, world! It's what they've said: we'LL see, I'M sure it isn'T.",
    "camelCaseName HTTPServer snake_case ÉCOLE Straße ǅungla",
    "Größere Bäume wachsen später. L'été dernier, à Zürich. ¿Qué pasó, niño?",
    "Привет, мир! Γειά σου κόσμε. שלום עולם. مرحبا بالعالم ١٢٣٤",
    "你好，世界！今天是2024年。こんにちは、カタカナ。안녕하세요 세계",
    "नमस्ते दुनिया। สวัสดีชาวโลก Tiếng Việt có dấu",
    "👍🏽 👨‍👩‍👧‍👦 🇯🇵 ❤️ 1️⃣ 𝕏𝟘 😀😀😀",
    'def f(x):\n    if x >= 10:\n\t\treturn {"a": [1, 2.5e-3]}  # done\n\n\nprint(f(0x1F))\r\n',
    "int main() {\r\n  std::cout << a->b[i++] << '\\n'; /* ok */\r\n}\n//\n/path/to.file?q=1&r=$2",
    "a  b   c \n d\n\n e \r\n\r\n\t f\x0b\x0c\x85g\u2003\u2028h\u3000 \u180e i\u200b\ufeff  ",
    "1 12 123 1234 1234567 3.14159 1,000,000 ²³ ४५६७",
    "\x00\x01\x04\x1c\x1f\x7f \xad \ufffd \ue000 \U0010ffff <0x41>",
    "=" * 37 + " " * 41 + "a" * 33 + "\n" * 9,
    "<|im_start|>user\nHi<|im_end|>\n<|im_start|>assistant\n<think>\n<tool_call><|endoftext|><|im_end",
    "<|begin_of_text|><|start_header_id|>user<|end_header_id|>\n\nHi<|eot_id|>",
    "<s>[INST] Hi [/INST] Hello</s><unk>[INST]x[/INST]",
    "<｜begin▁of▁sentence｜><｜User｜>Hi<｜Assistant｜> Yes<｜end▁of▁sentence｜>",
]

CONTRACTIONS = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
SPACES = r"\s*[\r\n]+|\s+(?!\S)|\s+"
UPPER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]"
LOWER = r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
LEAD = r"[^\r\n\p{L}\p{N}]?"
LLAMA3_WORDS = "|".join([CONTRACTIONS, LEAD + r"\p{L}+", r"\p{N}{1,3}", r" ?[^\s\p{L}\p{N}]+[\r\n]*", SPACES])
QWEN_WORDS = LLAMA3_WORDS.replace("{1,3}", "")
NEMO_WORDS = "|".join(
    [f"{LEAD}{UPPER}*{LOWER}+", f"{LEAD}{UPPER}+{LOWER}*", r"\p{N}", r" ?[^\s\p{L}\p{N}]+[\r\n/]*", SPACES]
)
DEEPSEEK_WORDS = "|".join(
    [
        r"""[!"#$%&'()*+,\-./:;<=>?@\[\\\]^_`{|}~][A-Za-z]+""",
        r"[^\r\n\p{L}\p{P}\p{S}]?[\p{L}\p{M}]+",
        r" ?[\p{P}\p{S}]+[\r\n]*",
        SPACES,
    ]
)
BYTE_TOKENS = [f"<0x{byte:02X}>" for byte in range(256)]


def part(kind: str, **settings: object) -> Json:
    return {"type": kind, **settings}


def byte_level(*, use_regex: bool = True, add_prefix_space: bool = False) -> Json:
    return part("ByteLevel", add_prefix_space=add_prefix_space, trim_offsets=False, use_regex=use_regex)


def split(regex: str, behavior: str = "Isolated", *, invert: bool = False) -> Json:
    return part("Split", pattern={"Regex": regex}, behavior=behavior, invert=invert)


def split_bytes(*regexes: str) -> Json:
    return part("Sequence", pretokenizers=[*map(split, regexes), byte_level(use_regex=False)])


def replace(old: str, new: str, kind: str = "String") -> Json:
    return part("Replace", pattern={kind: old}, content=new)


def metaspace(scheme: str, *, splits: bool) -> Json:
    return part("Metaspace", replacement="▁", prepend_scheme=scheme, split=splits)


def added(content: str, *flags: str) -> Json:
    names = ["special", "normalized", "single_word", "lstrip", "rstrip"]
    return {"id": 0, "content": content, **{name: name in flags for name in names}}


def specials(*contents: str) -> list[Json]:
    return [added(content, "special") for content in contents]


def template(pieces: list[str], ids: dict[str, int]) -> Json:
    single = [{"Sequence" if piece == "A" else "SpecialToken": {"id": piece, "type_id": 0}} for piece in pieces]
    tokens = {name: {"id": name, "ids": [ids[name]], "tokens": [name]} for name in pieces if name != "A"}
    return part("TemplateProcessing", single=single, pair=single, special_tokens=tokens)


def load(document: Json) -> Tokenizer:
    return Tokenizer.from_str(json.dumps(document))


def train(components: Json, vocab_size: int, **options: object) -> Json:
    tokenizer = load({**components, "model": part("BPE", vocab={}, merges=[])})
    tokenizer.train_from_iterator(TEXTS, trainers.BpeTrainer(vocab_size=vocab_size, show_progress=False, **options))
    model: Json = json.loads(tokenizer.to_str())["model"]
    return model


def finish(document: Json, bos: str | None, *, merges_as_strings: bool) -> Json:
    """Numbers the added tokens and adds the BOS template."""
    tokenizer = load(document)
    document["added_tokens"] = json.loads(tokenizer.to_str())["added_tokens"]
    if bos:
        framing = template([bos, "A"], tokenizer.get_vocab())
        existing = document.get("post_processor")
        document["post_processor"] = part("Sequence", processors=[existing, framing]) if existing else framing
    if merges_as_strings:
        document["model"]["merges"] = [" ".join(pair) for pair in document["model"]["merges"]]
    return document


def byte_family(components: Json, tokens: list[Json], bos: str | None = None, *, ignore_merges: bool = False) -> Json:
    model = train(components, 480, initial_alphabet=pre_tokenizers.ByteLevel.alphabet())
    if ignore_merges:
        model["ignore_merges"] = True
        model["vocab"]["Ġsure"] = model["vocab"].get("Ġsure", len(model["vocab"]))  # No merge leads to it.
    document = {"post_processor": byte_level(), "decoder": byte_level(), **components}
    return finish({**document, "added_tokens": tokens, "model": model}, bos, merges_as_strings=not ignore_merges)


def sentencepiece_family(components: Json, tokens: list[str], words: str = "▁+[^▁]*") -> Json:
    control = ["<unk>", "<s>", "</s>", *tokens]
    training = {"normalizer": replace(" ", "▁"), "pre_tokenizer": split(words)}
    # Rare characters stay out of the alphabet, so that they fall back to bytes.
    alphabet = [*map(chr, range(0x21, 0x7F)), *"▁éü你好世界한мир😀"]
    model = train(
        training, 560, special_tokens=control + BYTE_TOKENS, initial_alphabet=alphabet, limit_alphabet=len(alphabet)
    )
    model.update(unk_token="<unk>", fuse_unk=True, byte_fallback=True)
    decoders = [replace("▁", " "), part("ByteFallback"), part("Fuse"), part("Strip", content=" ", start=1, stop=0)]
    document = {**components, "decoder": part("Sequence", decoders=decoders), "added_tokens": specials(*control)}
    return finish({**document, "model": model}, "<s>", merges_as_strings=not tokens)


def families() -> dict[str, Json]:
    prepend = {"normalizer": part("Sequence", normalizers=[part("Prepend", prepend="▁"), replace(" ", "▁")])}
    deepseek_bos = "<｜begin▁of▁sentence｜>"
    llama3_tokens = specials("<|begin_of_text|>", "<|start_header_id|>", "<|end_header_id|>", "<|eot_id|>")
    return {
        "gpt2": byte_family({"pre_tokenizer": byte_level()}, [added("<|endoftext|>", "special", "normalized")]),
        "llama2": sentencepiece_family(prepend, []),  # Also Mistral v0.1 and v0.2, as first published.
        "llama3": byte_family(
            {"pre_tokenizer": split_bytes(LLAMA3_WORDS)}, llama3_tokens, "<|begin_of_text|>", ignore_merges=True
        ),
        "mistral": sentencepiece_family({"pre_tokenizer": metaspace("first", splits=False)}, ["[INST]", "[/INST]"]),
        "mistral_nemo": byte_family(
            {"pre_tokenizer": split_bytes(NEMO_WORDS), "post_processor": None},
            specials("<unk>", "<s>", "</s>", "[INST]", "[/INST]"),
            "<s>",
            ignore_merges=True,
        ),
        "qwen": byte_family(  # Qwen2.5 and Qwen3.
            {"normalizer": part("NFC"), "pre_tokenizer": split_bytes(QWEN_WORDS)},
            [*specials("<|endoftext|>", "<|im_start|>", "<|im_end|>"), added("<tool_call>"), added("<think>")],
        ),
        "deepseek_v3": byte_family(
            {
                "normalizer": part("Sequence", normalizers=[]),
                "pre_tokenizer": split_bytes(r"\p{N}{1,3}", "[一-龥\u3040-ゟ゠-ヿ]+", DEEPSEEK_WORDS),
            },
            [
                *specials(deepseek_bos, "<｜end▁of▁sentence｜>"),
                added("<｜User｜>", "normalized"),
                added("<｜Assistant｜>", "normalized"),
            ],
            deepseek_bos,
        ),
        # Its merges cross spaces and punctuation, so the ids show where a variant's pre-tokenizer splits.
        "unsplit": sentencepiece_family({"normalizer": replace(" ", "▁")}, [], words=".{1,6}"),
    }


def variants() -> Iterator[tuple[str, Json]]:
    """Pairs of a family and a JSON merge patch for it."""

    def pre_tokenizer(step: Json) -> tuple[str, Json]:
        # Marking the start of each word makes every split show in the ids.
        steps = [step, metaspace("always", splits=False)]
        return "unsplit", {"normalizer": None, "pre_tokenizer": part("Sequence", pretokenizers=steps)}

    def normalizer(*steps: Json) -> tuple[str, Json]:
        return "mistral", {"normalizer": part("Sequence", normalizers=steps)}

    for behavior in ["Removed", "Isolated", "MergedWithPrevious", "MergedWithNext", "Contiguous"]:
        yield pre_tokenizer(split(r"[-,\s]", behavior))
        yield pre_tokenizer(split(r"[-,\s]", behavior, invert=True))
    yield pre_tokenizer(part("Split", pattern={"String": "."}, behavior="Removed", invert=False))
    for regex in [r"t*", r"\w+|\p{Hangul}", r"^\S|\W$|\u0061\x{74}"]:
        yield pre_tokenizer(split(regex, "MergedWithNext"))
    yield pre_tokenizer(part("Digits", individual_digits=True))
    yield pre_tokenizer(part("Digits", individual_digits=False))
    yield pre_tokenizer(part("Punctuation", behavior="Contiguous"))
    yield pre_tokenizer(part("Whitespace"))
    yield pre_tokenizer(part("WhitespaceSplit"))
    yield pre_tokenizer(part("CharDelimiterSplit", delimiter="-"))
    yield "gpt2", {"pre_tokenizer": byte_level(add_prefix_space=True)}
    for scheme in ["always", "first", "never"]:
        style = metaspace(scheme, splits=True)
        yield "unsplit", {"normalizer": None, "pre_tokenizer": style, "decoder": style}

    for kind in ["NFC", "NFD", "NFKC", "NFKD", "Lowercase"]:
        yield normalizer(part(kind))
    yield normalizer(part("Strip", strip_left=True, strip_right=False))
    yield normalizer(part("Strip", strip_left=False, strip_right=True), part("Prepend", prepend=">"))
    yield normalizer(replace(r"\s{2,}", "_", "Regex"), replace("-", ""))

    flagged = [added("cat", "single_word"), added("<s>", "special", "lstrip"), added("the", "rstrip"), added("the e")]
    yield "gpt2", {"added_tokens": [*flagged, added("</s>", "special", "lstrip", "rstrip")]}
    yield "llama2", {"added_tokens": [added("the", "normalized"), added("hat,", "normalized"), added("-b")]}

    yield "llama2", {"model": {"byte_fallback": False}}
    yield "llama2", {"model": {"byte_fallback": False, "fuse_unk": False}}
    yield "llama2", {"model": {"byte_fallback": False, "unk_token": None}}
    yield "llama2", {"post_processor": template(["<s>", "<s>", "A", "</s>"], {"<s>": 1, "</s>": 2})}
    yield "llama2", {"decoder": None}
    yield "llama2", {"decoder": {"decoders": [part("Strip", content="▁", start=1, stop=0), part("Fuse")]}}


def patched(document: Json, patch: Json) -> Json:
    """RFC 7396."""
    result = dict(document)
    for key, value in patch.items():
        if value is None:
            result.pop(key, None)
        else:
            result[key] = patched(result.get(key) or {}, value) if isinstance(value, dict) else value
    return result


def cases(tokenizer: Tokenizer, texts: list[str]) -> list[Json]:
    """Special tokens are added to every other text. A decoding is left out if it equals the one before it."""
    results = []
    for index, text in enumerate(texts):
        ids = tokenizer.encode(text, add_special_tokens=index % 2 == 0).ids
        decoded = tokenizer.decode(ids, skip_special_tokens=False)
        skipped = tokenizer.decode(ids, skip_special_tokens=True)
        case: Json = {"ids": ids}
        if decoded != text:
            case["decoded"] = decoded
        if skipped != decoded:
            case["without_special"] = skipped
        results.append(case)
    return results


def compact(value: object) -> str:
    return json.dumps(value, ensure_ascii=False, separators=(",", ":"))


def write(name: str, content: str) -> None:
    path = OUTPUT / name
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(content + "\n", encoding="utf-8")


def write_list(name: str, items: list[Any]) -> None:
    write(name, "[\n" + ",\n".join(map(compact, items)) + "\n]")


def main() -> None:
    write_list("texts.json", TEXTS)
    write_list(
        "smollm2/expected.json", cases(Tokenizer.from_file(hf_hub_download(REAL_MODEL, "tokenizer.json")), TEXTS)
    )
    documents = families()
    for name, document in documents.items():
        write(f"{name}/tokenizer.json", compact(document))
        write_list(f"{name}/expected.json", cases(load(document), TEXTS))
    write_list(
        "variants.json",
        [
            {"family": name, "patch": patch, "cases": cases(load(patched(documents[name], patch)), DENSE_TEXTS)}
            for name, patch in variants()
        ],
    )


if __name__ == "__main__":
    main()
