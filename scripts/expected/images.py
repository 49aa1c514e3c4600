"""Writes tests/data/images: small files, and digests of what Pillow and transformers' processors make of images.

The digests are those of transformers' Pillow back end, which the tests demand exactly. How far its torchvision back end
is from that is printed.
"""

import hashlib
import io
import json
import random
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import transformers
from image_files import image_files, pattern
from PIL import Image, ImageOps
from transformers.models.qwen2_vl.image_processing_pil_qwen2_vl import smart_resize

Json = dict[str, Any]

OUTPUT = Path(__file__).resolve().parents[2] / "tests/data/images"
REAL_MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct"
BACKGROUND = (0x10, 0x80, 0xF0)
HALVES: Json = {"image_mean": [0.5] * 3, "image_std": [0.5] * 3}
SMALL_SIZES = [(1, 1), (32, 32), (40, 20), (47, 131), (300, 299), (99, 100), (199, 1), (2, 390), (80, 48), (250, 61)]


def idefics3(tile: int, patch: int, shuffle: int, model_type: str = "idefics3", **images: Any) -> Json:
    return {
        "config.json": {"model_type": model_type, "scale_factor": shuffle, "vision_config": {"patch_size": patch}},
        "processor_config.json": {"image_seq_len": (tile // patch // shuffle) ** 2},
        "preprocessor_config.json": {"max_image_size": {"longest_edge": tile}, **images},
    }


def qwen3_vl(patch: int, merge: int, frames: int, **images: Any) -> Json:
    vision = {"patch_size": patch, "spatial_merge_size": merge, "temporal_patch_size": frames}
    return {
        "config.json": {"model_type": "qwen3_vl", "vision_config": vision},
        "preprocessor_config.json": {"patch_size": patch, "merge_size": merge, "temporal_patch_size": frames, **images},
    }


# The files of a model, and the sizes to try. The first of each family has the published model's settings.
MODELS = {
    "smolvlm": (idefics3(512, 16, 4, size={"longest_edge": 2048}, resample=1, **HALVES), [(640, 300)]),
    "small tiles": (idefics3(32, 8, 2, size={"longest_edge": 96}), SMALL_SIZES),
    "tiles with a margin": (idefics3(46, 7, 3, "smolvlm", size={"longest_edge": 101}, resample=3), SMALL_SIZES),
    "beyond 4096": (idefics3(32, 8, 2, size={"longest_edge": 5000}), [(400, 5)]),
    "unsplit": (idefics3(32, 8, 2, size={"longest_edge": 64}, do_image_splitting=False, resample=2), SMALL_SIZES[:4]),
    "raw": (idefics3(32, 8, 2, do_resize=False, do_normalize=False, do_rescale=False), SMALL_SIZES[:4]),
    "qwen3-vl": (qwen3_vl(16, 2, 2, size={"shortest_edge": 65536, "longest_edge": 16777216}, **HALVES), [(640, 300)]),
    "small patches": (qwen3_vl(4, 2, 2, size={"shortest_edge": 256, "longest_edge": 9000}), SMALL_SIZES),
    "older keys": (qwen3_vl(3, 3, 1, min_pixels=900, max_pixels=4000, image_mean=0.25, image_std=2), SMALL_SIZES),
}
CLASSES = {"idefics3": "Idefics3", "smolvlm": "SmolVLM", "qwen3_vl": "Qwen2VL"}


def digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:16]


def decoded(content: bytes, background: tuple[int, int, int]) -> Any:
    image = ImageOps.exif_transpose(Image.open(io.BytesIO(content)))
    if image.mode == "I;16":
        # Pillow's conversion clips these, which leaves nearly all white. Of other 16-bit files it takes the high bytes.
        image = Image.fromarray((np.array(image) >> 8).astype(np.uint8))
    return Image.alpha_composite(Image.new("RGBA", image.size, background), image.convert("RGBA")).convert("RGB")


def decoder_cases() -> Iterator[Json]:
    for name, content in image_files().items():
        (OUTPUT / name).write_bytes(content)
        white, coloured = decoded(content, (255, 255, 255)), decoded(content, BACKGROUND)
        yield {"file": name, "size": white.size, "white": digest(white.tobytes()), "blue": digest(coloured.tobytes())}


def resampler_cases() -> Iterator[Json]:
    chance = random.Random(1)
    for index in range(90):
        width, height, *size = (chance.randint(1, chance.choice([4, 40, 200])) for _ in range(4))
        size = [width if index % 7 == 0 else size[0], height if index % 5 == 0 else size[1]]
        result = Image.fromarray(pattern(width, height)).resize(size, 1 + index % 3)
        yield {"from": [width, height], "to": size, "filter": 1 + index % 3, "digest": digest(result.tobytes())}


def grid_cases() -> Iterator[Json]:
    """Sizes alone, with the published Qwen3-VL's settings. Many fall halfway between two grids."""
    chance = random.Random(2)
    for index in range(60):
        width, height = (chance.randint(3, chance.choice([20, 500])) * 16 + index % 2 for _ in range(2))
        resized_height, resized_width = smart_resize(height, width, 32, 65536, 16777216)
        yield {"size": [width, height], "grid": [resized_height // 32, resized_width // 32]}


def as_patches(tiles: Any, patch: int) -> Any:
    """As the strided convolution of Idefics3 reads them."""
    side = tiles.shape[-1] // patch
    whole = tiles[..., : side * patch, : side * patch]
    return whole.reshape(-1, 3, side, patch, side, patch).transpose(0, 2, 4, 1, 3, 5)


def processor_cases(tokenizer: Any) -> Iterator[Json]:
    for name, (files, sizes) in MODELS.items():
        config = files["config.json"]
        pillow, torchvision = (
            getattr(transformers, f"{CLASSES[config['model_type']]}ImageProcessor{suffix}")(
                **files["preprocessor_config.json"]
            )
            for suffix in ("Pil", "")
        )
        for size in sizes:
            image = Image.fromarray(pattern(*size))
            output = pillow(image, return_tensors="np")
            values = output["pixel_values"]
            gap = np.abs(values - torchvision(image, return_tensors="pt")["pixel_values"].numpy())
            print(f"{name} {size}: torchvision differs by at most {gap.max():.4f}, and {gap.mean():.6f} on average")
            if config["model_type"] == "qwen3_vl":
                _, height, width = output["image_grid_thw"][0].tolist()
                grids, tokens = 1, height * width // pillow.merge_size**2
                text = "<|image_pad|>" * tokens
            else:
                processor = transformers.Idefics3Processor(pillow, tokenizer, **files["processor_config.json"])
                text = processor.replace_image_token(pillow(image, return_row_col_info=True), 0)
                values = as_patches(values[0], config["vision_config"]["patch_size"])
                (grids, height, width), tokens = values.shape[:3], text.count("<image>")
            yield {
                "model": name,
                "size": size,
                "tokens": tokens,
                "grids": [grids, height, width],
                "placeholder": digest(text.encode()),
                "values": digest(values.astype("<f4").tobytes()),
            }


def main() -> None:
    OUTPUT.mkdir(exist_ok=True)
    sections = {
        "models": [{"name": name, "files": files} for name, (files, _) in MODELS.items()],
        "decoded": list(decoder_cases()),
        "resampled": list(resampler_cases()),
        "grids": list(grid_cases()),
        "processed": list(processor_cases(transformers.AutoTokenizer.from_pretrained(REAL_MODEL))),
    }
    parts = (f'"{name}": [\n' + ",\n".join(map(json.dumps, cases)) + "\n]" for name, cases in sections.items())
    (OUTPUT / "expected.json").write_text("{\n" + ",\n".join(parts) + "\n}\n")


if __name__ == "__main__":
    main()
