"""Saves a tiny Wan text-to-video pipeline with seeded random weights, which loads like a real one.

python tests/e2e/tiny_wan.py FOLDER
"""

import argparse
import string

import diffusers
import tokenizers
import torch
import transformers

WIDTH = 16
LATENT_CHANNELS = 4


def make_tokenizer() -> transformers.PreTrainedTokenizerFast:
    vocabulary = {token: index for index, token in enumerate(["<pad>", "</s>", "<unk>", *string.printable])}
    # Without merges, each character is a token.
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, merges=[], unk_token="<unk>"))
    tokenizer.post_processor = tokenizers.processors.TemplateProcessing(single="$A </s>", special_tokens=[("</s>", 1)])
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizer, pad_token="<pad>", eos_token="</s>", unk_token="<unk>", model_max_length=512
    )


def make_pipeline() -> diffusers.WanPipeline:
    torch.manual_seed(0)
    tokenizer = make_tokenizer()
    text = transformers.UMT5Config(vocab_size=len(tokenizer), d_model=WIDTH, d_kv=8, d_ff=32, num_layers=1, num_heads=1)
    transformer = diffusers.WanTransformer3DModel(
        num_attention_heads=1,
        attention_head_dim=24,
        in_channels=LATENT_CHANNELS,
        out_channels=LATENT_CHANNELS,
        text_dim=WIDTH,
        freq_dim=16,
        ffn_dim=32,
        num_layers=1,
    )
    # Like the real one, it shrinks each side by 8 and time by 4, so the same sizes and frame counts are valid.
    vae = diffusers.AutoencoderKLWan(
        base_dim=4,
        z_dim=LATENT_CHANNELS,
        dim_mult=[1, 1, 1, 1],
        num_res_blocks=1,
        latents_mean=[0.0] * LATENT_CHANNELS,
        latents_std=[1.0] * LATENT_CHANNELS,
    )
    return diffusers.WanPipeline(
        tokenizer=tokenizer,
        text_encoder=transformers.UMT5EncoderModel(text),
        transformer=transformer,
        vae=vae,
        scheduler=diffusers.FlowMatchEulerDiscreteScheduler(shift=3.0),
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", metavar="FOLDER")
    make_pipeline().save_pretrained(parser.parse_args().folder)


if __name__ == "__main__":
    main()
