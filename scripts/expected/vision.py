#!/usr/bin/env python3
"""Writes tests/data/logits/*vision*.json: image embeddings and logits as transformers computes them in float32.

Neither weights nor pixels are stored. tests/engine/model/vision_tower_test.cpp repeats `picture` below.
"""

import json
import math
import tempfile
from pathlib import Path
from typing import Any

import torch
from logits import DTYPES, TINY_PROMPT, TINY_SHAPE, rounded, weights, write
from safetensors.torch import save_file
from transformers import AutoConfig, AutoModelForImageTextToText, AutoTokenizer

REAL_MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct"
TINY_IMAGE_TOKEN = 100
TEXT = {**TINY_SHAPE, "num_hidden_layers": 3}


def idefics3(name: str, scale_factor: int, tied: bool, **tower: Any) -> dict[str, Any]:
    return {
        "architectures": [f"{name}ForConditionalGeneration"],
        "model_type": name.lower(),
        "image_token_id": TINY_IMAGE_TOKEN,
        "scale_factor": scale_factor,
        "tie_word_embeddings": tied,
        "text_config": {"model_type": "llama", **TEXT},
        "vision_config": {"num_hidden_layers": 2, "intermediate_size": 51, "patch_size": 3, **tower},
    }


def qwen3_vl(tied: bool, rope: dict[str, Any], **tower: Any) -> dict[str, Any]:
    return {
        "architectures": ["Qwen3VLForConditionalGeneration"],
        "model_type": "qwen3_vl",
        "image_token_id": TINY_IMAGE_TOKEN,
        "tie_word_embeddings": tied,
        "text_config": {**TEXT, "head_dim": 24, **rope},
        "vision_config": {"intermediate_size": 51, "patch_size": 3, "out_hidden_size": TEXT["hidden_size"], **tower},
    }


MROPE = {"rope_type": "default", "mrope_interleaved": True, "mrope_section": [7, 3, 2]}

# Name: dtype, config.json, and for each of two images its grids of patches.
TINY_MODELS: dict[str, tuple[str, dict[str, Any], list[list[tuple[int, int]]]]] = {
    "idefics3": (
        "BF16",
        idefics3("Idefics3", 4, False, hidden_size=36, num_attention_heads=2, image_size=24),
        [[(8, 8)] * 3, [(8, 8)]],
    ),
    # A tile spans three of attention's segments, and its side is no multiple of a patch's.
    "smolvlm": (
        "F32",
        idefics3("SmolVLM", 9, True, hidden_size=10, num_attention_heads=1, image_size=82, hidden_act="gelu"),
        [[(27, 27)], [(27, 27)]],
    ),
    "qwen3_vl": (
        "BF16",
        qwen3_vl(
            True,
            {"rope_scaling": MROPE, "rope_theta": 300},
            depth=3,
            hidden_size=24,
            num_heads=2,
            num_position_embeddings=25,
            deepstack_visual_indexes=[0, 2],
        ),
        [[(4, 12)], [(10, 2)]],
    ),
    "qwen3_vl_wide_heads": (
        "F16",
        qwen3_vl(
            False,
            {"rope_parameters": MROPE},
            depth=1,
            hidden_size=72,
            num_heads=1,
            num_position_embeddings=9,
            deepstack_visual_indexes=[0],
        ),
        [[(2, 2)], [(6, 8)]],
    ),
}


def picture(index: int, height: int, width: int) -> Any:
    """Normalised pixels as [channel][y][x]: a red disc on a gradient with a little texture."""
    c, y, x = torch.meshgrid(torch.arange(3), torch.arange(height), torch.arange(width), indexing="ij")
    ground = (c * 60 + index * 37 + y * 90 // height + x * 40 // width + (x * 7 + y * y) % 13) % 256
    in_disc = (2 * x - width) ** 2 + (2 * y - height) ** 2 < height * width // 3
    return torch.where(in_disc, torch.where(c == 0, 230, 20), ground).float() / 128 - 1


def pixel_inputs(config: Any, grids: list[tuple[int, int]]) -> dict[str, Any]:
    tower = config.vision_config
    size = tower.patch_size
    pictures = [picture(index, height * size, width * size) for index, (height, width) in enumerate(grids)]
    if config.model_type != "qwen3_vl":
        return {"pixel_values": torch.stack(pictures)[None]}
    merge = tower.spatial_merge_size
    patches = [
        pixels.reshape(3, 1, height // merge, merge, size, width // merge, merge, size)
        .expand(-1, tower.temporal_patch_size, *[-1] * 6)
        .permute(2, 5, 3, 6, 0, 1, 4, 7)
        .reshape(height * width, -1)
        for pixels, (height, width) in zip(pictures, grids, strict=True)
    ]
    return {"pixel_values": torch.cat(patches), "image_grid_thw": torch.tensor([[1, *grid] for grid in grids])}


def load(model: str, dtype: Any = torch.float32) -> Any:
    return AutoModelForImageTextToText.from_pretrained(model, dtype=dtype, attn_implementation="sdpa")


def embed(network: Any, inputs: dict[str, Any]) -> Any:
    """For each token, its levels side by side."""
    features = network.model.get_image_features(**inputs)
    levels = [features.pooler_output, *getattr(features, "deepstack_features", [])]
    return torch.cat([torch.cat(list(level)) for level in levels], dim=1).float()


def tiny_model(name: str, dtype: str, config: dict[str, Any], images: list[list[tuple[int, int]]]) -> dict[str, Any]:
    torch_dtype, bits = DTYPES[dtype]
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "config.json").write_text(json.dumps(config))
        skeleton = AutoModelForImageTextToText.from_config(AutoConfig.from_pretrained(folder))
        shapes = {key: list(parameter.shape) for key, parameter in skeleton.named_parameters()}
        tensors = {
            key: torch.tensor(weights(key, math.prod(shape), bits)).reshape(shape).to(torch_dtype)
            for key, shape in shapes.items()
        }
        save_file(tensors, Path(folder, "model.safetensors"))
        network = load(folder)

    grids = [grid for image in images for grid in image]
    inputs = pixel_inputs(network.config, grids)
    embeddings = embed(network, inputs)
    patches_per_token = sum(height * width for height, width in grids) // len(embeddings)
    words = (token for token in TINY_PROMPT if token != TINY_IMAGE_TOKEN)
    tokens = [next(words) for _ in range(5)]
    for height, width in grids:
        tokens += [TINY_IMAGE_TOKEN] * (height * width // patches_per_token) + [next(words), next(words)]
    tokens += [next(words) for _ in range(6)]

    ids = torch.tensor([tokens])
    case = {"name": name, "dtype": dtype, "shards": 1, "config": config, "shapes": shapes, "tokens": tokens}
    if "image_grid_thw" in inputs:
        inputs["mm_token_type_ids"] = (ids == TINY_IMAGE_TOKEN).int()
        axes, _ = network.model.get_rope_index(ids, inputs["mm_token_type_ids"], inputs["image_grid_thw"])
        case["axes"] = axes[:, 0].tolist()
    positions = [5, 8, len(tokens) - 9, len(tokens) - 2, len(tokens) - 1]
    logits = network(ids, **inputs).logits[0, positions]
    rows = [rounded(row) for row in logits]
    return {**case, "grids": grids, "embeddings": sampled(embeddings, 7), "positions": positions, "logits": rows}


def sampled(embeddings: Any, stride: int) -> dict[str, Any]:
    return {"count": embeddings.numel(), "stride": stride, "values": rounded(embeddings.flatten()[::stride])}


def real_model() -> dict[str, Any]:
    """Keeps the 20 highest logits of each row and one in 257 of the rest, and how far PyTorch's own bf16 strays."""
    network = load(REAL_MODEL)
    inputs = pixel_inputs(network.config, [(32, 32)])
    stride = 29
    embeddings = embed(network, inputs)
    strays = (embed(load(REAL_MODEL, torch.bfloat16), inputs) - embeddings).flatten()[::stride]
    image = "<fake_token_around_image><global-img>" + "<image>" * len(embeddings) + "<fake_token_around_image>"
    text = f"<|im_start|>User:{image}What is this?<end_of_utterance>\nAssistant: A red circle."
    tokens = AutoTokenizer.from_pretrained(REAL_MODEL).encode(text)
    positions = [len(tokens) - back for back in (12, 5, 4, 3, 2, 1)]
    rows = []
    for position, logits in zip(positions, network(torch.tensor([tokens]), **inputs).logits[0, positions], strict=True):
        ids = logits.topk(20).indices.tolist() + list(range(position % 257, len(logits), 257))
        rows.append({"ids": ids, "logits": rounded(logits[ids])})
    return {
        "image_token": network.config.image_token_id,
        "tokens": tokens,
        "embeddings": sampled(embeddings, stride),
        "bf16_rms_error": round(strays.square().mean().sqrt().item(), 6),
        "positions": positions,
        "rows": rows,
    }


def main() -> None:
    torch.set_grad_enabled(False)
    models = [tiny_model(name, *settings) for name, settings in TINY_MODELS.items()]
    write("tiny_vision_models.json", {"image_token": TINY_IMAGE_TOKEN, "models": models})
    write("real_vision_model.json", real_model())


if __name__ == "__main__":
    main()
