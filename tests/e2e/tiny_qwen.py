"""A whole Qwen3-VL model with tiny random weights. It talks nonsense, which depends on its images and never ends."""

import json
import math
import random
import struct
from pathlib import Path

SPECIAL = ["<|endoftext|>", "<|im_start|>", "<|im_end|>", "<|vision_start|>", "<|vision_end|>", "<|image_pad|>"]
IDS = {token: 256 + index for index, token in enumerate(SPECIAL)}
VOCAB = 256 + len(SPECIAL)
TEXT, TEXT_INNER, HEAD, TEXT_LAYERS = 64, 96, 16, 3
TOWER, TOWER_INNER, TOWER_LAYERS, PATCH = 32, 48, 2, 16
TOKEN_PIXELS = 2 * PATCH  # The side of the square that makes one token.

TEMPLATE = (
    "{% for message in messages %}<|im_start|>{{ message.role }}\n"
    "{% if message.content is string %}{{ message.content }}{% else %}{% for part in message.content %}"
    "{% if part.type == 'text' %}{{ part.text }}{% else %}<|vision_start|><|image_pad|><|vision_end|>{% endif %}"
    "{% endfor %}{% endif %}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)

CONFIG = {
    "architectures": ["Qwen3VLForConditionalGeneration"],
    "model_type": "qwen3_vl",
    "image_token_id": IDS["<|image_pad|>"],
    "vision_start_token_id": IDS["<|vision_start|>"],
    "vision_end_token_id": IDS["<|vision_end|>"],
    "text_config": {
        "vocab_size": VOCAB,
        "hidden_size": TEXT,
        "intermediate_size": TEXT_INNER,
        "num_hidden_layers": TEXT_LAYERS,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "head_dim": HEAD,
        "max_position_embeddings": 4096,
        "eos_token_id": IDS["<|im_end|>"],
        "rope_theta": 1000,
        "rope_scaling": {"rope_type": "default", "mrope_interleaved": True, "mrope_section": [4, 2, 2]},
    },
    "vision_config": {
        "depth": TOWER_LAYERS,
        "hidden_size": TOWER,
        "intermediate_size": TOWER_INNER,
        "num_heads": 2,
        "patch_size": PATCH,
        "out_hidden_size": TEXT,
        "num_position_embeddings": 16,
        "deepstack_visual_indexes": [0],
    },
}

PREPROCESSOR = {
    "image_processor_type": "Qwen2VLImageProcessor",
    "processor_class": "Qwen3VLProcessor",
    "size": {"shortest_edge": 4 * TOKEN_PIXELS**2, "longest_edge": 1024 * TOKEN_PIXELS**2},
    "patch_size": PATCH,
    "temporal_patch_size": 2,
    "merge_size": 2,
    "image_mean": [0.5] * 3,
    "image_std": [0.5] * 3,
}


def tokenizer() -> dict:
    """A token for each byte, whose id is that byte."""
    plain = [*range(33, 127), *range(161, 173), *range(174, 256)]
    others = [byte for byte in range(256) if byte not in plain]
    vocab = {chr(byte if byte in plain else 256 + others.index(byte)): byte for byte in range(256)}
    flags = {"single_word": False, "lstrip": False, "rstrip": False, "normalized": False, "special": True}
    byte_level = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": False, "use_regex": True}
    return {
        "version": "1.0",
        "added_tokens": [{"id": number, "content": token, **flags} for token, number in IDS.items()],
        "pre_tokenizer": byte_level,
        "decoder": byte_level,
        "model": {"type": "BPE", "vocab": vocab, "merges": []},
    }


def shapes() -> dict[str, list[int]]:
    text = {"embed_tokens": [VOCAB, TEXT], "norm": [TEXT]}
    for layer in range(TEXT_LAYERS):
        modules = {
            "input_layernorm": [TEXT],
            "self_attn.q_proj": [4 * HEAD, TEXT],
            "self_attn.k_proj": [2 * HEAD, TEXT],
            "self_attn.v_proj": [2 * HEAD, TEXT],
            "self_attn.o_proj": [TEXT, 4 * HEAD],
            "self_attn.q_norm": [HEAD],
            "self_attn.k_norm": [HEAD],
            "post_attention_layernorm": [TEXT],
            "mlp.gate_proj": [TEXT_INNER, TEXT],
            "mlp.up_proj": [TEXT_INNER, TEXT],
            "mlp.down_proj": [TEXT, TEXT_INNER],
        }
        text |= {f"layers.{layer}.{name}": shape for name, shape in modules.items()}

    tower = {"patch_embed.proj": [TOWER, 3, 2, PATCH, PATCH]}
    for layer in range(TOWER_LAYERS):
        modules = {
            "norm1": [TOWER],
            "attn.qkv": [3 * TOWER, TOWER],
            "attn.proj": [TOWER, TOWER],
            "norm2": [TOWER],
            "mlp.linear_fc1": [TOWER_INNER, TOWER],
            "mlp.linear_fc2": [TOWER, TOWER_INNER],
        }
        tower |= {f"blocks.{layer}.{name}": shape for name, shape in modules.items()}
    for merger, normed in (("merger", TOWER), ("deepstack_merger_list.0", 4 * TOWER)):
        modules = {"norm": [normed], "linear_fc1": [4 * TOWER, 4 * TOWER], "linear_fc2": [TEXT, 4 * TOWER]}
        tower |= {f"{merger}.{name}": shape for name, shape in modules.items()}

    return {
        "lm_head.weight": [VOCAB, TEXT],
        "model.visual.pos_embed.weight": [16, TOWER],
        **{f"model.language_model.{name}.weight": shape for name, shape in text.items()},
        **{f"model.visual.{name}.weight": shape for name, shape in tower.items()},
        **{f"model.visual.{name}.bias": shape[:1] for name, shape in tower.items()},
    }


def safetensors(tensors: dict[str, list[int]], seed: int) -> bytes:
    generator = random.Random(seed)
    header, data = {}, b""
    for name, shape in tensors.items():
        mean = 1 if "norm" in name and name.endswith("weight") else 0
        spread = 0.1 if len(shape) == 1 else 1.5 / math.sqrt(math.prod(shape[1:]))
        values = [generator.gauss(mean, spread) for _ in range(math.prod(shape))]
        if name == "lm_head.weight":
            # Only visible ASCII can lead, so greedy output is valid text with no end.
            values = [value * (33 <= index // shape[1] < 127) for index, value in enumerate(values)]
        stored = b"".join(struct.pack("<f", value)[2:] for value in values)
        header[name] = {"dtype": "BF16", "shape": shape, "data_offsets": [len(data), len(data) + len(stored)]}
        data += stored
    text = json.dumps(header).encode()
    return struct.pack("<Q", len(text)) + text + data


def write_tiny_qwen(folder: Path, seed: int = 0) -> Path:
    folder.mkdir(parents=True, exist_ok=True)
    documents = {
        "config.json": CONFIG,
        "preprocessor_config.json": PREPROCESSOR,
        "tokenizer.json": tokenizer(),
        "tokenizer_config.json": {"eos_token": "<|im_end|>", "chat_template": TEMPLATE},
    }
    for name, document in documents.items():
        (folder / name).write_text(json.dumps(document))
    (folder / "model.safetensors").write_bytes(safetensors(shapes(), seed))
    return folder
