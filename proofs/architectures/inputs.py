"""Inputs for a model of any architecture.

Each family shapes its pictures and sounds in its own way, and a config does not say how. So this offers the common
shapes, and the builder keeps the first that the model accepts.
"""

import inspect
import math
import re

import torch

from proofs.architectures import running
from proofs.architectures.configs import AUDIO_FRAMES, HIDDEN, PATCHES_ACROSS

_PATCHES = PATCHES_ACROSS**2


def candidates(model, kind):
    """Keyword arguments that the model may accept, for "text", or for an "image" or "audio" with text around it."""
    if kind == "text":
        yield _arguments(model, _text())
        return
    for media in _images(model.config) if kind == "image" else _sounds(model.config):
        if next(iter(media)) not in _parameters(model):
            continue
        if "input_ids" in _parameters(model):
            yield _arguments(model, media | _text_around(model, kind, media))
        yield _arguments(model, media)


def _parameters(model):
    return inspect.signature(model.forward).parameters


def _arguments(model, offer):
    offer = offer | {"decoder_input_ids": _tokens(8)}
    return {name: value for name, value in offer.items() if name in _parameters(model)} | _peculiar(model.config)


def _text():
    return {"input_ids": _tokens(16), "attention_mask": _ones(1, 16)}


def _peculiar(config):
    """What only one family needs."""
    match config.model_type:
        case "instructblip" | "instructblipvideo":
            return {"qformer_input_ids": _tokens(8)}
        case "udop":
            return {"bbox": torch.rand(1, 16, 4).bfloat16()}
        case "kosmos-2":
            return {"image_embeds_position_mask": (torch.arange(16) < config.latent_query_num)[None].long()}
        case "idefics":
            return {"image_attention_mask": _ones(1, 16, 1)}
        case "kyutai_speech_to_text":
            return {"input_ids": _tokens(16)[..., None].repeat(1, 1, 1 + config.num_codebooks)}
        case "pi0" | "pi05":
            actions = _noise(1, config.chunk_size, config.max_action_dim)
            robot = {"noise": actions, "timestep": _noise(1).abs(), "pixel_attention_mask": _ones(1, 1).bool()}
            return robot | {"state": _noise(1, config.max_state_dim)} if config.model_type == "pi0" else robot
        case "dia":
            return {"decoder_input_ids": _tokens(8)[..., None].repeat(1, 1, config.decoder_config.num_channels)}
        case "musicgen" | "musicgen_melody":
            return {"decoder_input_ids": _tokens(8).repeat(config.decoder.num_codebooks, 1)}
    return {}


def _tokens(count):
    return torch.arange(40, 40 + count)[None]


def _noise(*shape):
    return torch.randn(shape).to(torch.bfloat16)


def _ones(*shape):
    return torch.ones(shape, dtype=torch.long)


def _setting(config, names, default=None):
    """The first of these integer fields that the config or, failing that, one of its parts has."""
    parts = [config.to_dict()]
    for part in parts:
        for name in names:
            value = part.get(name)
            value = value[0] if isinstance(value, list) and value else value
            if type(value) is int:
                return value
        parts.extend(value for value in part.values() if isinstance(value, dict))
    return default


def _text_around(model, kind, media):
    """A prompt with one placeholder token for each feature that the model makes of the picture or sound."""
    names = (f"{kind}_token_id", f"{kind}_token_index", "video_token_index")
    placeholder = _setting(model.config, names)
    if placeholder is None:
        return _text()

    def prompt(count):
        tokens = torch.cat([_tokens(4), torch.full((1, count), placeholder), _tokens(12)], dim=1)
        text = {"input_ids": tokens, "attention_mask": torch.ones_like(tokens)}
        return text | {"mm_token_type_ids": (tokens == placeholder).long()} if kind == "image" else text

    if model.config.model_type.startswith("granite_speech"):
        # Its error gives the batch size as the count.
        window = model.config.window_size
        return prompt(math.ceil(AUDIO_FRAMES / window) * window // model.config.downsample_rate)
    # Only the model knows the count, and it says so when the count is wrong.
    try:
        running.forward(model, _arguments(model, media | prompt(4)))
    except Exception as error:
        if found := re.search(r"tokens: \d+, features:? (\d+)", str(error)):
            features = int(found[1])
            # Some models count values, not vectors.
            return prompt(features if features % HIDDEN else features // HIDDEN)
    return prompt(4)


def _images(config):
    vision = getattr(config, "vision_config", None) or config
    patch = _setting(vision, ("patch_size",), 16)
    side = _setting(vision, ("image_size",), PATCHES_ACROSS * patch)
    frames = _setting(vision, ("temporal_patch_size", "patch_temporal"), 1)
    area = 3 * patch * patch
    grid = torch.tensor([[1, PATCHES_ACROSS, PATCHES_ACROSS]])
    sizes = torch.tensor([[side, side]])

    # Whole pictures, or tiles of one.
    yield {"pixel_values": _noise(1, 3, side, side)}
    yield {"pixel_values": _noise(1, 3, side, side), "image_sizes": sizes}
    yield {"pixel_values": _noise(1, 1, 3, side, side)}
    yield {"pixel_values": _noise(1, 2, 3, side, side), "image_sizes": sizes}
    yield {
        "pixel_values": _noise(1, 1, 4, 3, side, side),
        "aspect_ratio_ids": _ones(1, 1),
        "aspect_ratio_mask": _ones(1, 1, 4),
    }
    # Pictures that are already cut into patches.
    for shape in ((_PATCHES, frames * area), (_PATCHES, 3, patch, patch), (1, _PATCHES, 3, patch, patch)):
        yield {"pixel_values": _noise(*shape), "image_grid_thw": grid, "image_merge_sizes": _ones(1)}
    yield {
        "pixel_values": _noise(1, _PATCHES, area),
        "spatial_shapes": grid[:, 1:],
        "pixel_attention_mask": _ones(1, _PATCHES),
    }
    positions = torch.cartesian_prod(torch.arange(6), torch.arange(6))[None]
    yield {"pixel_values": _noise(1, 36, area), "image_position_ids": positions}
    yield {"flattened_patches": torch.cat([positions.bfloat16() + 1, _noise(1, 36, 256)], dim=-1)}
    yield {"pixel_values_images": _noise(1, 3, side, side)}


def _sounds(config):
    names = ("num_mel_bins", "feature_projection_input_dim", "input_feat_per_channel", "input_dim", "feature_size")
    bins = _setting(config, (*names, "audio_embed_dim"), 128)
    # Some models stack several frames into one.
    for shape in ((1, bins, AUDIO_FRAMES), *((1, AUDIO_FRAMES, stacked * bins) for stacked in (1, 4, 7))):
        for mask in ("input_features_mask", "feature_attention_mask", "attention_mask"):
            yield {"input_features": _noise(*shape), mask: _ones(1, AUDIO_FRAMES).bool()}
        yield {"input_features": _noise(*shape)}
    yield {"input_values": _noise(1, 6400)}
    yield {"input_values": _noise(1, 1, 6400), "padding_mask": _ones(1, 6400)}
