"""PyTorch's side of encoder.py, which talks as vision_bench does. Arguments: MODEL THREADS TILES DTYPE MODE."""

import sys
import time

import torch
from transformers import AutoModelForImageTextToText
from transformers.utils import logging


def main(name: str, threads: str, tiles: str, dtype: str, mode: str) -> None:
    logging.disable_progress_bar()
    torch.set_num_threads(int(threads))
    precision = {"f32": torch.float32, "bf16": torch.bfloat16}[dtype]
    model = AutoModelForImageTextToText.from_pretrained(name, dtype=precision, attn_implementation="sdpa").model
    tower, connector = model.vision_model, model.connector
    side = tower.config.image_size
    pixels = torch.rand(int(tiles), 3, side, side) * 2 - 1

    def embed(batch: torch.Tensor) -> torch.Tensor:
        # The modules are called one by one, so that attention gets no mask and takes its fastest kernel.
        whole = torch.ones(len(batch), side // tower.patch_size, side // tower.patch_size, dtype=torch.bool)
        hidden = tower.encoder(tower.embeddings(batch.to(precision), whole)).last_hidden_state
        return connector(tower.post_layernorm(hidden))

    encode = torch.compile(embed, options={"freezing": True}) if mode == "compiled" else embed
    batches = [pixels] if mode == "batched" else pixels.split(1)
    with torch.inference_mode():
        encode(batches[0])
        print(f"PyTorch {torch.__version__} ({dtype}, {mode})", flush=True)
        for _ in sys.stdin:
            start, cpu_start = time.perf_counter(), time.process_time()
            for batch in batches:
                encode(batch)
            print(time.perf_counter() - start, time.process_time() - cpu_start, flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
