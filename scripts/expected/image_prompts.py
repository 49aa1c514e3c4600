"""Record the token ids that transformers' processors make of chats with images, in tests/data/image_prompts.json.

SmolVLM is the real model. Qwen3-VL's processor gets a tokenizer of bytes and a short template, which are recorded too.
"""

import itertools
import json
import tempfile
from pathlib import Path
from typing import Any

from PIL import Image
from transformers import AutoProcessor

ROOT = Path(__file__).resolve().parents[2]
SMOLVLM = "HuggingFaceTB/SmolVLM-256M-Instruct"
SPECIAL = ["<|im_start|>", "<|im_end|>", "<|vision_start|>", "<|vision_end|>", "<|image_pad|>", "<|video_pad|>"]

# Like the real one, it takes strings and lists, and leaves out a system message's images.
TEMPLATE = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n"
    "{% if m.content is string %}{{ m.content }}{% else %}{% for part in m.content %}"
    "{% if part.type == 'text' %}{{ part.text }}"
    "{% elif m.role != 'system' %}<|vision_start|><|image_pad|><|vision_end|>{% endif %}"
    "{% endfor %}{% endif %}<|im_end|>\n{% endfor %}<|im_start|>assistant\n"
)

# A part is text, or the width and height of an image.
CHATS: list[list[tuple[str, Any]]] = [
    [("user", "No picture.")],
    [("user", [(64, 64), "What is this?"])],
    [("system", "Be brief."), ("user", ["Compare ", (300, 100), (50, 170), " please"])],
    [("user", [(640, 480), "One"]), ("assistant", "A cat."), ("user", ["And\n", (33, 700)])],
]


def tiny_files() -> dict[str, Any]:
    flags = {"special": True, "normalized": False, "lstrip": False, "rstrip": False, "single_word": False}
    text: dict[str, Any] = {
        "vocab_size": 264,
        "max_position_embeddings": 2048,
        "num_hidden_layers": 2,
        "hidden_size": 16,
    }
    text |= {"intermediate_size": 16, "num_attention_heads": 1, "num_key_value_heads": 1, "head_dim": 16}
    text |= {"eos_token_id": 257, "rope_theta": 10000}
    text |= {"rope_scaling": {"rope_type": "default", "mrope_interleaved": True, "mrope_section": [4, 2, 2]}}
    vision = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 1, "out_hidden_size": 16}
    vision |= {"patch_size": 16, "spatial_merge_size": 2, "temporal_patch_size": 2, "num_position_embeddings": 16}
    return {
        "config.json": {
            "model_type": "qwen3_vl",
            "architectures": ["Qwen3VLForConditionalGeneration"],
            "image_token_id": 260,
            "text_config": {"model_type": "qwen3_vl_text", **text},
            "vision_config": {"deepstack_visual_indexes": [0], **vision},
        },
        "preprocessor_config.json": {
            "processor_class": "Qwen3VLProcessor",
            "image_processor_type": "Qwen2VLImageProcessor",
            "size": {"shortest_edge": 4096, "longest_edge": 1048576},
            "patch_size": 16,
            "merge_size": 2,
            "temporal_patch_size": 2,
        },
        "chat_template.json": {"chat_template": TEMPLATE},
        "tokenizer_config.json": {"tokenizer_class": "PreTrainedTokenizerFast", "eos_token": "<|im_end|>"},
        "tokenizer.json": {
            "added_tokens": [{"id": 256 + i, "content": token, **flags} for i, token in enumerate(SPECIAL)],
            "decoder": {"type": "ByteFallback"},
            "model": {
                "type": "BPE",
                "byte_fallback": True,
                "merges": [],
                "vocab": {f"<0x{byte:02X}>": byte for byte in range(256)},
            },
        },
    }


def runs_of(processor: Any, chat: list[tuple[str, Any]]) -> list[Any]:
    """Return the ids, with [id, count] for one that is repeated."""

    def part_of(part: Any) -> dict[str, Any]:
        if isinstance(part, str):
            return {"type": "text", "text": part}
        return {"type": "image", "image": Image.new("RGB", part)}

    messages = [
        {"role": role, "content": [part_of(part) for part in ([content] if isinstance(content, str) else content)]}
        for role, content in chat
    ]
    inputs = processor.apply_chat_template(messages, add_generation_prompt=True, tokenize=True, return_dict=True)
    counts = [(int(token), len(list(run))) for token, run in itertools.groupby(inputs["input_ids"][0])]
    return [token if count == 1 else [token, count] for token, count in counts]


def main() -> None:
    files = tiny_files()
    with tempfile.TemporaryDirectory() as folder:
        for name, content in files.items():
            (Path(folder) / name).write_text(json.dumps(content))
        qwen = AutoProcessor.from_pretrained(folder)
    smolvlm = AutoProcessor.from_pretrained(SMOLVLM)
    document = {
        "chats": CHATS,
        "smolvlm": [runs_of(smolvlm, chat) for chat in CHATS],
        "qwen3_vl": [runs_of(qwen, chat) for chat in CHATS],
        "qwen3_vl_files": files,
    }
    lines = (f"{json.dumps(name)}:{json.dumps(part, separators=(',', ':'))}" for name, part in document.items())
    (ROOT / "tests/data/image_prompts.json").write_text("{" + ",\n".join(lines) + "}\n")


if __name__ == "__main__":
    main()
