"""Tiny random diffusers models."""

import pytest

from tests.checkpoint import files
from tests.checkpoint.models import torch, transformers

diffusers = pytest.importorskip("diffusers")


def tokenizer():
    words = ["<|startoftext|>", "a</w>", "<|endoftext|>", "c", "a", "t</w>"]
    return transformers.CLIPTokenizer(vocab={word: i for i, word in enumerate(words)}, merges=[], model_max_length=8)


def text_encoder():
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_attention_heads": 2, "num_hidden_layers": 1}
    return transformers.CLIPTextModel(
        transformers.CLIPTextConfig(vocab_size=64, bos_token_id=0, eos_token_id=2, **sizes)
    )


def unet():
    return diffusers.UNet2DConditionModel(
        sample_size=8,
        block_out_channels=(32,),
        layers_per_block=1,
        down_block_types=("CrossAttnDownBlock2D",),
        up_block_types=("CrossAttnUpBlock2D",),
        cross_attention_dim=32,
    )


def flux():
    sizes = {"num_layers": 1, "num_single_layers": 1, "attention_head_dim": 16, "num_attention_heads": 2}
    return diffusers.FluxTransformer2DModel(
        in_channels=4, joint_attention_dim=32, pooled_projection_dim=32, axes_dims_rope=(4, 4, 8), **sizes
    )


def save_pipeline(folder):
    """Stable Diffusion as it is published: sharded, with an fp16 variant, and with a single-file copy in its root."""
    torch.manual_seed(0)
    pipeline = diffusers.StableDiffusionPipeline(
        vae=diffusers.AutoencoderKL(block_out_channels=(32,)),
        text_encoder=text_encoder(),
        tokenizer=tokenizer(),
        unet=unet(),
        scheduler=diffusers.DDIMScheduler(steps_offset=1, clip_sample=False),
        safety_checker=None,
        feature_extractor=None,
        requires_safety_checker=False,
    )
    pipeline.save_pretrained(folder, max_shard_size="300KB")
    pipeline.to(torch.float16).save_pretrained(folder, variant="fp16")
    files.save_file({"model.diffusion_model.a.weight": files.weights(32, 32)}, folder / "single-file.safetensors")
    return folder
