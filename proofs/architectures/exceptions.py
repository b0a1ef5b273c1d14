"""Where the general rules do not fit an architecture. Keys are model types, a sub-config's included."""

_MAMBA = {"mamba_n_heads": 8, "mamba_d_head": 64}
_EXPERTS = {"num_experts": 4, "top_k_experts": 2, "moe_intermediate_size": 384}
_VQ_VOCABULARY = {"<image>": 500, "<|extra_200|>": 501, "IMGIMGAZ": 502, "<|visual token 000000|>": 503}
# The projector takes four frames side by side.
_STACKED_FRAMES = {"intermediate_size": 1024}
_MROPE = {"rope_type": "default", "rope_theta": 10000.0, "mrope_section": [16, 24, 24]}

# The classes in transformers' mapping take only the decoder's part of these configs.
CLASSES = {
    "musicgen": "MusicgenForConditionalGeneration",
    "musicgen_melody": "MusicgenMelodyForConditionalGeneration",
}

# These turn a picture into tokens, through a vocabulary that only a published tokenizer has.
TEXT_ONLY = ("chameleon", "emu3")

# In place of the usual options of `generate`.
GENERATE_OPTIONS = {
    "diffusion_gemma": {"max_new_tokens": 2, "max_denoising_steps": 2},
    "qwen2_5_omni": {"thinker_max_new_tokens": 2, "generation_mode": "text"},
    "qwen3_omni_moe": {"thinker_max_new_tokens": 2, "return_audio": False},
}

# The relative error allowed in the results, by class. Weights must always be exact, and so must all other results.
RESULT_TOLERANCES = {
    # When quantized, these add a bias and subtract it again, in bfloat16.
    "FalconMambaForCausalLM": 0.02,
    "JambaForCausalLM": 0.02,
    # When quantized, its experts run one by one, and their sums are rounded in another order.
    "Llama4ForCausalLM": 0.02,
    "Llama4ForConditionalGeneration": 0.02,
}

# Arguments for the default config, where it leaves out a part that published models have.
BEFORE_SHRINKING = {
    "gemma4": {"vision_config": {}, "audio_config": {}},
    "gemma4_unified": {"vision_config": {}, "audio_config": {}},
}

# Fields of the shrunken config. A dot leads into a sub-config, and None has the config derive the value again.
AFTER_SHRINKING = {
    # Fields that the default config leaves unset, though the model needs them.
    "blip-2": {"image_token_index": 500},
    "chameleon": {"vocabulary_map": _VQ_VOCABULARY},
    "cohere_compass_text": {"rope_parameters": {"full_attention": _MROPE}},
    "dbrx": {"attn_config.rope_theta": 10000.0, "attn_config.clip_qkv": 8.0},
    "deepseek_ocr2_text": {"mlp_layer_types": ["dense", "sparse"], "num_experts_per_tok": 2},
    "deepseek_v2": {"num_experts_per_tok": 2, "first_k_dense_replace": 1},
    "diffusion_gemma_text": _EXPERTS,
    "dots1": {"n_routed_experts": 4, "n_shared_experts": 1, "num_experts_per_tok": 2, "first_k_dense_replace": 1},
    "emu3": {"vocabulary_map": _VQ_VOCABULARY},
    "esm": {"vocab_size": 512, "pad_token_id": 1, "mask_token_id": 2},
    "granite4_vision": {
        "deepstack_layer_map": [[-1, 0]],
        "downsample_rate": "2/4",
        "spatial_target_layers": [0, 1] * 2,
    },
    "hunyuan_v1_dense": {"head_dim": 128},
    "hunyuan_v1_moe": {"head_dim": 128, "num_experts": 4, "moe_topk": 2},
    "hunyuan_vl_text": {"head_dim": 128, "rope_parameters": _MROPE | {"mrope_section": [16] * 4}},
    "instructblip": {"image_token_index": 500},
    "instructblipvideo": {"video_token_index": 500},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"]},
    "ministral": {"head_dim": 128},
    "moonshine_streaming": {"num_key_value_heads": 2},
    "nemotron": {"num_key_value_heads": 1},
    "qwen2_5_omni_thinker": {"vision_start_token_id": 400},
    "qwen3_omni_moe": {"talker_config.spatial_merge_size": 2, "code2wav_config.decoder_dim": 64},
    "qwen3_omni_moe_thinker": {"vision_start_token_id": 400},
    "qwen3_omni_moe_talker_text": {"shared_expert_intermediate_size": 384},
    "qwen4_exp_text": {
        **{"indexer_n_heads": 2, "indexer_kv_heads": 1, "indexer_head_dim": 128},
        **{"indexer_budget": 16, "indexer_compress_ratio": 4},
    },
    "voxtral": {"audio_token_id": 500},
    "wav2vec2-bert": {"vocab_size": 512},
    "wav2vec2-conformer": {"vocab_size": 512},
    "xmod": {"default_language": "en_XX"},
    "step3p7": {"text_config.sliding_window": 512},
    # Kinds of layer that are off by default, or that come too late in the stack.
    "bamba": {**_MAMBA, "attn_layer_indices": [1]},
    "gemma4_text": {**_EXPERTS, "enable_moe_block": True},
    "granitemoehybrid": {**_MAMBA, "layer_types": ["linear_attention", "full_attention"]},
    "granitemoeshared": {"shared_intermediate_size": 384},
    "jamba": {"attn_layer_period": 2, "attn_layer_offset": 1},
    "lfm2": {"layer_types": ["conv", "full_attention"]},
    "nllb-moe": {"encoder_sparse_step": 2, "decoder_sparse_step": 2},
    "recurrent_gemma": {"block_types": ["recurrent", "attention"]},
    "switch_transformers": {"num_sparse_encoder_layers": 1, "num_sparse_decoder_layers": 1},
    # Fields that must agree with others.
    "apertus1p5": {
        **{"text_config.vocab_size": 1536, "image_token_offset": 512, "audio_token_offset": 1024},
        "audio_config.codebook_dim": 256,
    },
    "aria": {"projector_patch_to_query_dict": {16: 4}, "max_value_projector_patch_to_query_dict": 4},
    "blt": {"num_hidden_layers": 2},
    "cohere_asr_v2": {"alignment_head_config.word_timestamp_layer": 0, "alignment_head_config.word_boundary_layer": 1},
    "dory": {
        **{"n_input_layers": 1, "n_recurrent_layers": 1, "n_output_layers": 1, "num_hidden_layers": 3},
        "layer_types": ["sliding_attention", "full_attention", "sliding_attention"],
    },
    "deepseek_ocr2_sam_vision_model": {"downsample_channels": [128, 256]},
    "dots3_note": {"audio_config.adapter_input_size": 256, "vision_config.per_layer_config": {}},
    "dots3_note_text": {"swa_num_attention_heads": 2, "swa_num_key_value_heads": 2},
    "falcon_h1": {**_MAMBA, "mamba_d_ssm": 512},
    "fun_asr_nano": {"adaptor_config.intermediate_size": 64},
    "gemma4_unified_vision": {"pooling_kernel_size": 1, "mm_embed_dim": 256, "output_proj_dims": 256},
    "gemma3n_text": {"num_kv_shared_layers": 0},
    "glmasr_encoder": _STACKED_FRAMES,
    "glm4v_text": {"rope_parameters": _MROPE},
    "glm_ocr_text": {"rope_parameters": _MROPE},
    "granite_speech_encoder": {"hidden_dim": 256},
    "granite_speech_plus_encoder": {"hidden_dim": 256},
    "internvl_vision": {"image_size": [56, 56]},
    "qianfan_ocr_vision": {"image_size": [56, 56]},
    "gpt_neo": {"attention_types": [[["global", "local"], 1]]},
    "hrm_text": {"num_layers_per_stack": None},
    "kolibri1_1": {"index_layers": None},
    "llama4_vision_model": {"intermediate_size": 1024, "vision_output_dim": 256},
    "mamba2": {"num_heads": 4},
    "mimi": {"upsample_groups": 256},
    "mllama_vision_model": {"vision_output_dim": 512},
    "molmo2": {"adapter_config.vision_feature_layer": [1, 0]},
    "molmo3": {"adapter_config.vision_feature_layer": [1, 0]},
    "muse_spark_audio": {"num_hidden_layers": 4, "hidden_sizes": [128] * 4, "depths": [1] * 4},
    "unlimited_ocr_sam_vision_model": {"downsample_channels": [128, 256]},
    "vipllava": {"vision_feature_layers": [-2, -1]},
    "voxtral_encoder": _STACKED_FRAMES,
    "xlstm": {"embedding_dim": 256},
    "zamba": {
        **{"num_hidden_layers": 3, "layers_block_type": ["linear_attention", "hybrid", "hybrid"]},
        **{"attention_hidden_size": None, "attention_head_dim": None},
    },
    # Convolutional parts that stay too large.
    "encodec": {"num_lstm_layers": 1, "target_bandwidths": [1.5]},
    "florence_vision": {"depths": [1] * 4, "num_groups": [2] * 4},
    "qwen2_5_omni_bigvgan": {"upsample_initial_channel": 128},
    "vibevoice_acoustic_tokenizer": {"depths": [1] * 7},
    "vibevoice_acoustic_tokenizer_encoder": {"depths": [1] * 7},
}
