"""Writes tests/data/embeddings.json: the tokens and embeddings that sentence-transformers makes of some texts."""

import json
from pathlib import Path

from sentence_transformers import SentenceTransformer

OUTPUT = Path(__file__).resolve().parents[2] / "tests/data/embeddings.json"
MODEL = "sentence-transformers/all-MiniLM-L6-v2"

TEXTS = [
    "The cat sits on the mat.",
    "A feline rests upon a rug!",
    "Größere Bäume, l'été à Zürich: ¿qué pasó? İstanbul, ΟΔΟΣ, Cafe\u0301, Tiếng Việt, नमस्ते",
    "你好，世界！今天是2024年。こんにちは、ガイド。안녕하세요",
    "Great 👍🏽 work😀 ❤️ costs $3.50 + 1,000€ (a<=b) “really”…",
    "a\x00b\x07c\x0bd\x85e\u200bf\ufffdg\ue000h\ti\r\nj\u00a0k\u2028l [MASK] [sep]",
    "unaffable antidisestablishmentarianism " + "x" * 101 + " snake_case https://example.com/a?b=c",
    " ".join(f"Worker {number} sends its blocks to the next one." for number in range(25)),
]


def main() -> None:
    model = SentenceTransformer(MODEL, device="cpu")
    lines = []
    for text, embedding in zip(TEXTS, model.encode(TEXTS), strict=True):
        tokens = model.tokenizer(text)["input_ids"]
        assert len(tokens) <= model.max_seq_length
        case = {"text": text, "tokens": tokens, "embedding": [round(float(value), 7) for value in embedding]}
        lines.append(json.dumps(case, separators=(",", ":")))
    cases = ",\n".join(lines)
    OUTPUT.write_text(f'{{"model":"{MODEL}","cases":[\n{cases}\n]}}\n', encoding="utf-8")


if __name__ == "__main__":
    main()
