"""Record what transformers' apply_chat_template renders, in tests/data/templates.json.

The templates of real models are not part of this repository, and their output holds their text, so only its length and
a digest are kept. To read the text behind a digest, use --show TEMPLATE CONVERSATION.
"""

import argparse
import json
import os
from datetime import datetime
from pathlib import Path
from typing import Any
from unittest import mock

from jinja2 import TemplateError, TemplateSyntaxError
from template_cases import CONVERSATIONS, SNIPPET_INPUT, SNIPPETS
from tokenizers import Tokenizer, models
from transformers import PreTrainedTokenizerFast

ROOT = Path(__file__).resolve().parents[2]
NOW = datetime(2025, 3, 7, 14, 5, 9)
SPECIAL_TOKENS = {"bos_token": "<s>", "eos_token": "</s>"}


def render(tokenizer: Any, source: str, request: dict[str, Any]) -> tuple[str, str]:
    """Return "text" and the prompt, "raised" and the template's own message, or "invalid" or "failed" and the cause."""
    try:
        with mock.patch("transformers.utils.chat_template_utils.datetime", now=lambda: NOW):
            return "text", tokenizer.apply_chat_template(
                request["messages"],
                tools=request.get("tools"),
                add_generation_prompt=request.get("add_generation_prompt", True),
                chat_template=source,
                tokenize=False,
                **request.get("variables", {}),
            )
    except (TemplateSyntaxError, SyntaxError) as error:
        return "invalid", str(error)
    except (TemplateError, TypeError, ValueError, LookupError, ArithmeticError, AttributeError) as error:
        return "raised" if type(error) is TemplateError else "failed", str(error)


def summary(outcome: str, text: str) -> str:
    """Reduce an outcome to its length in bytes and its 64-bit FNV-1a hash."""
    if outcome not in ("text", "raised"):
        return outcome
    data = text.encode()
    digest = 0xCBF29CE484222325
    for byte in data:
        digest = (digest ^ byte) * 0x100000001B3 % 2**64
    return f"{outcome} {len(data)} {digest:016x}"


def dump(document: dict[str, Any]) -> str:
    """Write JSON with a line for each entry of each section, so that changes are easy to review."""

    def line(item: Any) -> str:
        return json.dumps(item, ensure_ascii=False)

    def section(entries: Any) -> str:
        if isinstance(entries, list):
            return "[\n" + ",\n".join(map(line, entries)) + "\n]"
        return "{\n" + ",\n".join(f"{line(key)}: {line(item)}" for key, item in entries.items()) + "\n}"

    return "{" + ",\n".join(f"{line(name)}: {section(entries)}" for name, entries in document.items()) + "}\n"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shared", type=Path, default=os.environ.get("DYNAMO_SHARED", ROOT.parent / "shared"))
    parser.add_argument("--show", nargs=2, metavar=("TEMPLATE", "CONVERSATION"), help="print one prompt in full")
    args = parser.parse_args()

    files = sorted((args.shared / "data/chat-templates").glob("*.jinja"))
    if not files:
        parser.error(f"there are no templates under {args.shared}")
    sources = {file.stem: file.read_text(encoding="utf-8") for file in files}
    create: Any = PreTrainedTokenizerFast
    tokenizer = create(tokenizer_object=Tokenizer(models.BPE()), **SPECIAL_TOKENS)
    if args.show:
        print(render(tokenizer, sources[args.show[0]], CONVERSATIONS[args.show[1]])[1], end="")
        return

    snippets = []
    for source in SNIPPETS:
        outcome, text = render(tokenizer, source, SNIPPET_INPUT)
        snippets.append([source, outcome, text if outcome in ("text", "raised") else ""])
    document = {
        "settings": {"now": NOW.isoformat(), "special_tokens": SPECIAL_TOKENS, "snippet_input": SNIPPET_INPUT},
        "conversations": CONVERSATIONS,
        "models": {
            model: {name: summary(*render(tokenizer, source, request)) for name, request in CONVERSATIONS.items()}
            for model, source in sources.items()
        },
        "snippets": snippets,
    }
    (ROOT / "tests/data/templates.json").write_text(dump(document), encoding="utf-8")


if __name__ == "__main__":
    main()
