"""Shrinking an architecture's default config, so that its model is tiny but keeps every kind of layer."""

import dataclasses
import itertools
import re

import transformers

from proofs.architectures.exceptions import AFTER_SHRINKING, BEFORE_SHRINKING

# Both widths hold several 128 x 128 blocks, and they differ, so that a transposed matrix or scale cannot pass.
HIDDEN, INTERMEDIATE = 256, 384
HEADS, HEAD_WIDTH = 2, 128
VOCABULARY = 512
PATCHES_ACROSS = 4
AUDIO_FRAMES = 200

_LAYER_COUNT = (
    r"(\w+_)?(num_hidden_layers|num_layers|(en|de)coder_layers)|n_layers?|layers|(resampler_)?depth|num_blocks"
    r"|num_layers_per_stack|num_global_layers|num_self_attends_per_block|num_timestamp_prediction_layers"
)
_LAYER_INDICES = (
    r"\w+_indexes|full_attn_idxs|(cross_attention|moe|mlp_only|index|rope_scaling|spatial_target)_layers"
    r"|hybrid_layer_ids|intermediate_layers_indices|attn_layer_indices"
)
_SIZES = {
    r"(\w+_)?(vocab_size(_per_layer_input)?|byte_group_vocab)|codebook_size|num_embeddings": VOCABULARY,
    r"ngram_vocab_size_base|num_position_embeddings|position_embedding_size": 64,
    r"(\w+_)?(intermediate_size(_mlp)?|ffn_dim|ffn_hidden_size)|d_ff|dff|d_inner|dim_ff|mlp_dim|n_inner": INTERMEDIATE,
    r"moe_hidden_size|share_expert_dim|feed_forward_size|hidden_dim": INTERMEDIATE,
    r"(\w+_)?(hidden_size(_global)?|embed_dim|embedding_size)|d_model|n_embd|dim|emb_dim|d_latents|lru_width": HIDDEN,
    r"projection_dim|word_embed_proj_dim|projector_(in|out)put_dim|adapter_(in|out)_dim|output_dim": HIDDEN,
    r"\w+_lora_rank|conv_dim": 128,
    r"(\w+_)?head_dim|d_kv|d_head|dim_head|kv_channels": HEAD_WIDTH,
    r"(\w+_)?(heads|n_head|num_query_groups)": HEADS,
    r"(moe_)?num_experts|num_local_experts|n_routed_experts|zero_expert_num": 4,
    r"num_experts_per_tok(en)?|moe_k|moe_topk|top_k_experts": 2,
    r"n_groups?|topk_group|num_expert_group|first_k_dense_replace|num_dense_layers|num_res_blocks": 1,
    r"(mamba_)?chunk_size|(ssm_)?state_size|mamba_d_state": 16,
    r"base_channels|downsample_hidden_size|nemo_conv_channels|canvas_length|context_size": 32,
    r"max_position_embeddings|n_positions": 1024,
    r"num_filters|num_codebooks|num_quantizers|num_code_groups": 4,
    r"num_query_tokens|mm_tokens_per_image|latent_query_num|resampler_n(um)?_latents": 4,
}


def tiny_config(model_type):
    default = transformers.AutoConfig.for_model(model_type, **BEFORE_SHRINKING.get(model_type, {}))
    return type(default)(**_shrunk(default, token_ids={}))


def _shrunk(config, token_ids):
    """The fields of a small config like this one. `token_ids` holds the new id of each special token met so far."""
    # What is not declared is derived, and would be stale. A field may be stored under another name.
    declared = {config.attribute_map.get(field.name, field.name) for field in dataclasses.fields(config)}
    fields = {name: value for name, value in config.to_dict().items() if name in declared}
    if "kv_source_layers" in fields:
        # It holds a layer's number for each layer, so it would make every layer a kind of its own.
        fields["kv_source_layers"] = None
    _keep_few_layers(fields)
    latent_attention = "kv_lora_rank" in fields
    grouped_queries = (fields.get("num_key_value_heads") or 0) < _largest(fields.get("num_attention_heads"))
    for name, value in fields.items():
        part = vars(config).get(name)
        if isinstance(part, transformers.PreTrainedConfig):
            fields[name] = _shrunk(part, token_ids) | {"model_type": part.model_type}
        elif re.search(r"token_(ids?|index)$|(pad|bos|patch)_id$", name):
            fields[name] = _renumbered(value, token_ids)
        elif latent_attention and name.endswith("head_dim"):
            # These widths depend on one another, and no single one is a matrix's.
            continue
        elif type(value) is int:
            fields[name] = _smaller(name, value)
        elif isinstance(value, list) and all(type(each) is int for each in value):
            fields[name] = [_smaller(name, each) for each in value]
    if grouped_queries and fields.get("num_key_value_heads"):
        fields["num_key_value_heads"] = 1
    if latent_attention:
        fields["num_key_value_heads"] = fields["num_attention_heads"]
    if type(fields.get("image_size")) is int and type(fields.get("patch_size")) is int:
        fields["image_size"] = PATCHES_ACROSS * fields["patch_size"]
    if "num_mel_bins" in fields and "max_source_positions" in fields:
        fields["max_source_positions"] = AUDIO_FRAMES // 2
    if config.is_encoder_decoder and fields.get("decoder_start_token_id") is None:
        fields["decoder_start_token_id"] = 0
    if "image_grid_pinpoints" in fields:
        side = fields["vision_config"]["image_size"]
        fields["image_grid_pinpoints"] = [[side, side]]
    for path, value in AFTER_SHRINKING.get(config.model_type, {}).items():
        _assign(fields, path, value)
    return fields


def _largest(value):
    return max(value) if isinstance(value, list) else value or 0


def _assign(fields, path, value):
    *parents, name = path.split(".")
    for parent in parents:
        fields = fields[parent]
    fields[name] = value


def _smaller(name, value):
    for pattern, size in _SIZES.items():
        if re.fullmatch(pattern, name):
            # A width of 192 or a head of 64 would leave matrices that the schemes do not apply to.
            return size if size >= 128 and value >= 32 else min(value, size)
    return value


def _renumbered(value, token_ids):
    """Special tokens beyond the small vocabulary move to its end, and stay distinct."""
    if isinstance(value, list):
        return [_renumbered(each, token_ids) for each in value]
    if type(value) is int and value >= VOCABULARY:
        return token_ids.setdefault(value, VOCABULARY - 1 - len(token_ids))
    return value


def _keep_few_layers(fields):
    """Keep the first layer of each kind, where the config's lists tell kinds apart, and at least two layers."""
    counts = {name: value for name, value in fields.items() if re.fullmatch(_LAYER_COUNT, name) and type(value) is int}
    if not counts and isinstance(fields.get("layers_block_type"), list):
        counts = {"num_hidden_layers": len(fields["layers_block_type"])}
    for count_name, count in counts.items():
        lists = {name: value for name, value in fields.items() if isinstance(value, list)}
        indices = {name: value for name, value in lists.items() if re.fullmatch(_LAYER_INDICES, name)}
        per_layer = {name: value for name, value in lists.items() if len(value) == count > 4 and name not in indices}
        kinds = [
            str([value[layer] for value in per_layer.values()] + [layer in value for value in indices.values()])
            for layer in range(count)
        ]
        kept = {kinds.index(kind) for kind in kinds}
        spare = (layer for layer in range(count) if layer not in kept)
        kept = sorted(kept.union(itertools.islice(spare, max(0, 2 - len(kept)))))
        fields[count_name] = len(kept)
        for name, value in per_layer.items():
            fields[name] = [value[layer] for layer in kept]
        for name, value in indices.items():
            fields[name] = [new for new, old in enumerate(kept) if old in value]
