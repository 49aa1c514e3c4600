"""The tiny models of the unit tests as whole folders, with other weights and a token for each byte."""

import json
from pathlib import Path

from harness import ROOT
from tiny_qwen import IDS, TEMPLATE, VOCAB, safetensors, tokenizer


def write_tiny_model(folder: Path, name: str) -> Path:
    models = json.loads((ROOT / "tests/data/logits/tiny_models.json").read_text())["models"]
    model = next(each for each in models if each["name"] == name)
    tables = ("lm_head.weight", "model.embed_tokens.weight")
    shapes = {key: [VOCAB, shape[1]] if key in tables else shape for key, shape in model["shapes"].items()}
    longer = {"vocab_size": VOCAB, "eos_token_id": IDS["<|im_end|>"], "max_position_embeddings": 32768}
    documents = {
        "config.json": model["config"] | longer,
        "tokenizer.json": tokenizer(),
        "tokenizer_config.json": {"eos_token": "<|im_end|>", "chat_template": TEMPLATE},
    }
    folder.mkdir(parents=True)
    for file, document in documents.items():
        (folder / file).write_text(json.dumps(document))
    (folder / "model.safetensors").write_bytes(safetensors(shapes, 0))
    return folder
