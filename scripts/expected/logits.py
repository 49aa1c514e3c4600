#!/usr/bin/env python3
"""Writes tests/data/logits/: what transformers computes in float32 for the real model and for tiny ones.

The tiny models' weights are not stored. They come from `weights` below, which tests/engine/model/tiny_model.cpp
repeats.
"""

import json
import math
import tempfile
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

ROOT = Path(__file__).resolve().parents[2]
REAL_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
DTYPES = {"BF16": (torch.bfloat16, 8), "F16": (torch.float16, 11), "F32": (torch.float32, 24)}  # With significant bits.

# No size is a multiple of a vector, and the prompt spans three of attention's segments.
TINY_SHAPE = {
    "vocab_size": 101,
    "hidden_size": 72,
    "intermediate_size": 107,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 512,
    "eos_token_id": 2,
}
TINY_PROMPT = [(index * index * 7 + index * 31 + 3) % 97 + index % 5 for index in range(300)]
TINY_POSITIONS = [0, 1, 127, 128, 200, 299]


def family(name: str, **settings: Any) -> dict[str, Any]:
    return {"architectures": [f"{name}ForCausalLM"], "model_type": name.lower(), **TINY_SHAPE, **settings}


LLAMA3_SCALING = {
    "rope_type": "llama3",
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 128,
}
YARN_SCALING = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 128}
DEEPSEEK_SCALING = {**YARN_SCALING, "beta_fast": 32, "beta_slow": 1, "mscale": 1.0, "mscale_all_dim": 1.0}
DEEPSEEK = {
    "architectures": ["DeepseekV3ForCausalLM"],
    "model_type": "deepseek_v3",
    **TINY_SHAPE,
    "num_key_value_heads": 4,
    "num_hidden_layers": 3,
    "first_k_dense_replace": 1,
    "moe_intermediate_size": 28,
    "n_routed_experts": 16,
    "num_experts_per_tok": 3,
    "n_group": 4,
    "topk_group": 2,
    "n_shared_experts": 2,
    "q_lora_rank": 30,
    "kv_lora_rank": 26,
    "qk_nope_head_dim": 14,
    "qk_rope_head_dim": 6,
    "v_head_dim": 11,
}
SCALE_BLOCK = 128
FP8 = {"quant_method": "fp8", "fmt": "e4m3", "activation_scheme": "dynamic", "weight_block_size": [SCALE_BLOCK] * 2}

# Name: dtype, shards and config.json.
TINY_MODELS: dict[str, tuple[str, int, dict[str, Any]]] = {
    "llama2": ("F16", 1, family("Llama", num_key_value_heads=4, rope_scaling={"type": "linear", "factor": 2.0})),
    "llama3": ("BF16", 3, family("Llama", rope_theta=5000.0, rope_scaling=LLAMA3_SCALING, rms_norm_eps=0.01)),
    "llama3_parameters": ("F32", 1, family("Llama", rope_parameters={**LLAMA3_SCALING, "rope_theta": 5000.0})),
    "llama_biases": ("F32", 1, family("Llama", attention_bias=True, mlp_bias=True, head_dim=32)),
    "smollm2": ("BF16", 1, family("Llama", tie_word_embeddings=True, rope_theta=100000, num_key_value_heads=1)),
    "mistral": ("BF16", 2, family("Mistral", sliding_window=50, head_dim=20)),
    "qwen2": (
        "F16",
        1,
        family("Qwen2", rope_scaling=YARN_SCALING, use_sliding_window=True, sliding_window=140, max_window_layers=1),
    ),
    "qwen3": ("BF16", 1, family("Qwen3", head_dim=48, tie_word_embeddings=True, rope_theta=1e6, sliding_window=9)),
    "qwen3_yarn": (
        "F32",
        1,
        family(
            "Qwen3",
            head_dim=24,
            rope_parameters={
                **YARN_SCALING,
                "rope_theta": 2000.0,
                "beta_fast": 8,
                "beta_slow": 2,
                "mscale": 1.5,
                "mscale_all_dim": 0.5,
                "truncate": False,
            },
        ),
    ),
    "qwen3_moe": (
        "BF16",
        2,
        family(
            "Qwen3Moe",
            model_type="qwen3_moe",
            num_hidden_layers=3,
            mlp_only_layers=[1],
            head_dim=64,
            num_experts=8,
            num_experts_per_tok=3,
            moe_intermediate_size=20,
            norm_topk_prob=True,
        ),
    ),
    "qwen3_moe_sparse_step": (
        "F32",
        1,
        family(
            "Qwen3Moe",
            model_type="qwen3_moe",
            decoder_sparse_step=2,
            num_experts=5,
            num_experts_per_tok=2,
            moe_intermediate_size=33,
            tie_word_embeddings=True,
        ),
    ),
    "mixtral": ("F16", 1, family("Mixtral", num_local_experts=4, intermediate_size=44)),
    "deepseek": ("BF16", 2, {**DEEPSEEK, "rope_scaling": DEEPSEEK_SCALING}),
    "deepseek_plain": (
        "F32",
        1,
        {**DEEPSEEK, "q_lora_rank": None, "rope_interleave": False, "norm_topk_prob": False, "num_hidden_layers": 2},
    ),
    "deepseek_fp8": (
        "BF16",
        1,
        {
            **DEEPSEEK,
            "quantization_config": FP8,
            "num_hidden_layers": 2,
            "hidden_size": 144,
            "intermediate_size": 256,
            "moe_intermediate_size": 128,
            "n_routed_experts": 4,
            "n_group": 2,
            "topk_group": 1,
            "num_experts_per_tok": 2,
            "n_shared_experts": 1,
            "num_attention_heads": 2,
            "num_key_value_heads": 2,
            "q_lora_rank": 128,
            "kv_lora_rank": 32,
            "qk_nope_head_dim": 128,
            "qk_rope_head_dim": 16,
            "v_head_dim": 128,
        },
    ),
}


def weights(name: str, count: int, bits: int) -> list[float]:
    """Numbers of at most `bits` significant bits: in [0.5, 1) for a norm or scale, and otherwise in [-0.25, 0.25)."""
    state = 0
    for byte in name.encode():
        state = (state * 131 + byte) % 2**64
    values = []
    for _ in range(count):
        state = (state * 6364136223846793005 + 1442695040888963407) % 2**64
        if "norm" in name or "scale_inv" in name:
            values.append(0.5 + (state >> (65 - bits)) / 2**bits)
        else:
            values.append((state >> (64 - bits)) / 2 ** (bits + 1) - 0.25)
    return values


def run(model: str, tokens: list[int], positions: list[int]) -> Any:
    network = AutoModelForCausalLM.from_pretrained(
        model, dtype=torch.float32, attn_implementation="eager", experts_implementation="eager"
    )
    with torch.no_grad():
        return network(torch.tensor([tokens]), logits_to_keep=torch.tensor(positions)).logits[0]


def rounded(values: Any) -> list[float]:
    return [round(value, 6) for value in values.tolist()]


def scaled_fp8(key: str, shape: list[int]) -> Any:
    """What a matrix in fp8 stands for. It and its scales have 4 bits each, so that is exact in bf16."""
    squares = [math.ceil(size / SCALE_BLOCK) for size in shape]
    scales = torch.tensor(weights(key + "_scale_inv", math.prod(squares), 4)).reshape(squares) / 2
    spread = scales.repeat_interleave(SCALE_BLOCK, 0).repeat_interleave(SCALE_BLOCK, 1)[: shape[0], : shape[1]]
    return torch.tensor(weights(key, math.prod(shape), 4)).reshape(shape) * spread


def tiny_model(name: str, dtype: str, shards: int, config: dict[str, Any]) -> dict[str, Any]:
    torch_dtype, bits = DTYPES[dtype]
    plain = {key: value for key, value in config.items() if key != "quantization_config"}

    def tensor(key: str, shape: list[int]) -> Any:
        if plain != config and "proj" in key:
            return scaled_fp8(key, shape).to(torch_dtype)
        return torch.tensor(weights(key, math.prod(shape), bits)).reshape(shape).to(torch_dtype)

    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "config.json").write_text(json.dumps(plain))
        # Saved, a model has the names of published checkpoints, which are not those of its parameters.
        AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(folder)).save_pretrained(Path(folder, "skeleton"))
        skeleton = load_file(Path(folder, "skeleton", "model.safetensors"))
        shapes = {key: list(skeleton[key].shape) for key in sorted(skeleton)}
        save_file({key: tensor(key, shape) for key, shape in shapes.items()}, Path(folder, "model.safetensors"))
        logits = run(folder, TINY_PROMPT, TINY_POSITIONS)
    rows = [rounded(row) for row in logits]
    return {"name": name, "dtype": dtype, "shards": shards, "config": config, "shapes": shapes, "logits": rows}


def real_case(name: str, tokens: list[int], positions: list[int]) -> dict[str, Any]:
    """Keeps the 20 highest logits of each row, and one in 257 of the rest."""
    rows = []
    for position, logits in zip(positions, run(REAL_MODEL, tokens, positions), strict=True):
        ids = logits.topk(20).indices.tolist() + list(range(position % 257, len(logits), 257))
        rows.append({"ids": ids, "logits": rounded(logits[ids])})
    return {"name": name, "tokens": tokens, "positions": positions, "rows": rows}


def real_cases() -> list[dict[str, Any]]:
    tokenizer = AutoTokenizer.from_pretrained(REAL_MODEL)
    question = [{"role": "user", "content": "Why is the sky blue?"}]
    chat = tokenizer.encode(tokenizer.apply_chat_template(question, add_generation_prompt=True, tokenize=False))
    long = tokenizer.encode((ROOT / "LICENSE").read_text())[:2000]
    assert len(long) == 2000
    return [
        real_case("chat", chat, [0, 1, 10, len(chat) - 1]),
        real_case("2,000 tokens", long, [127, 128, 511, 512, 1000, 1500, 1998, 1999]),
    ]


def write(name: str, document: dict[str, Any]) -> None:
    # A line for each case keeps both the file and its diffs small.
    text = json.dumps(document, separators=(",", ":")).replace('{"name":', '\n{"name":')
    (ROOT / "tests/data/logits" / name).write_text(text + "\n")


def main() -> None:
    models = [tiny_model(name, *settings) for name, settings in TINY_MODELS.items()]
    write("tiny_models.json", {"tokens": TINY_PROMPT, "positions": TINY_POSITIONS, "models": models})
    write("real_model.json", {"cases": real_cases()})


if __name__ == "__main__":
    main()
