"""What a type's tiny config needs beyond the sizes that `tiny.py` sets for all. A part of a config has its own entry.

Some entries make a type buildable. Others turn on what its released checkpoints use and its default config does not.
"""

SLIDING_AND_FULL = ["sliding_attention", "full_attention"]
MAMBA = {"mamba_n_heads": 8}
EXPERTS = {"n_routed_experts": 4, "n_shared_experts": 1}
SHARED_KV = {"num_hidden_layers": 4, "layer_types": SLIDING_AND_FULL * 2, "num_kv_shared_layers": 2}
MOLMO = {"adapter_config": {"vision_feature_layer": [1, 0]}}
INDEXER = {"indexer_n_heads": 2, "indexer_kv_heads": 1, "indexer_head_dim": 16, "indexer_budget": 8}
IMAGE_VOCABULARY = {"<image>": 95, "<|extra_200|>": 94, "<|visual token 000000|>": 93, "IMGIMGAZ": 92}
DEFAULT_ROPE = {"rope_type": "default", "rope_theta": 1e4}

IMAGE_TOKENS = {"image_token_id": 95, "video_token_id": 94, "audio_token_id": 93}
IMAGE_WINDOWS = {"vision_config": {"fullatt_block_indexes": [1], "window_size": 28}}
ONE_TILE = {"image_grid_pinpoints": [[56, 56]]}
GEMMA4_VISION = {
    "hidden_size": 32,
    "intermediate_size": 32,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
    "head_dim": 16,
    "patch_size": 4,
    "position_embedding_size": 16,
}

OVERRIDES = {
    "apertus1p5": {
        "image_token_offset": 64,
        "audio_token_offset": 80,
        "vision_config": {"codebook_size": 16, "base_channels": 32, "channel_multiplier": [1, 1]},
        "audio_config": {"codebook_size": 16, "codebook_dim": 64},
        "text_config": {"output_vocab_size": 64},
    },
    "bailing_hybrid": {"num_expert_group": 1, "num_experts_per_token": 2},
    "bamba": MAMBA | {"attn_layer_indices": [1]},
    "blip-2": {"image_token_index": 95},
    "blt": {"encoder_hash_byte_group_vocab": 100},
    "chameleon": {"vocabulary_map": IMAGE_VOCABULARY},
    "cohere_compass_text": {"rope_parameters": {"full_attention": DEFAULT_ROPE | {"mrope_section": [3, 3, 2]}}},
    "dbrx": {"attn_config": {"rope_theta": 1e4, "clip_qkv": 2.0}},
    "deepseek_ocr2_text": {"mlp_layer_types": ["dense", "sparse"]},
    "diffusion_gemma_text": {"num_experts": 4, "top_k_experts": 2, "moe_intermediate_size": 32},
    "dory": {
        "num_hidden_layers": 6,
        "layer_types": ["sliding_attention", "mlp", "full_attention", "mlp", "full_attention", "mlp"],
        "n_input_layers": 2,
        "n_recurrent_layers": 2,
        "n_output_layers": 2,
    },
    "dots1": EXPERTS,
    "dots3_note": {"vision_config": {"adapter_out_dim": 64}, "audio_config": {"adapter_out_dim": 64}},
    "emu3_vqgan": {"base_channels": 32, "channel_multiplier": [1, 1], "codebook_size": 16},
    "emu3": {"vocabulary_map": IMAGE_VOCABULARY},
    "ernie4_5_vl_moe_text": {
        "moe_intermediate_size": [32, 32],
        "rope_parameters": DEFAULT_ROPE | {"mrope_section": [3, 3, 2]},
    },
    "esm": {"pad_token_id": 1},
    "esmc": {"num_key_value_heads": 4},
    "exaone4_5": IMAGE_WINDOWS,
    "falcon_h1": MAMBA | {"mamba_d_ssm": 128},
    "florence_vision": {"embed_dim": [16, 16, 16, 16], "num_heads": [2, 2, 2, 2], "num_groups": [2, 2, 2, 2]},
    "gemma2": {"attn_logit_softcapping": 1.0},
    "gemma3": {"mm_tokens_per_image": 4},
    "gemma3n_text": SHARED_KV | {"intermediate_size": 32, "activation_sparsity_pattern": [0.95, 0.0, 0.0, 0.0]},
    "gemma4": IMAGE_TOKENS | {"vision_config": GEMMA4_VISION},
    "gemma4_text": SHARED_KV,
    "gemma4_unified": IMAGE_TOKENS
    | {"vision_config": {"patch_size": 4, "mm_embed_dim": 32, "mm_posemb_size": 16, "output_proj_dims": 32}},
    "glm5_next_text": {"index_kpool": 4},
    "granite4_vision": {
        "image_grid_pinpoints": [[64, 64]],
        "vision_config": {"patch_size": 16, "image_size": 64},
        "deepstack_layer_map": [[-1, 0], [-2, 1]],
        "downsample_rate": "1/2",
    },
    "granitemoehybrid": MAMBA | {"layer_types": ["linear_attention", "full_attention"]},
    "hy_v4_vl_text": {"rope_parameters": DEFAULT_ROPE | {"mrope_section": [2, 1, 1]}},
    "janus_vqgan": {"base_channels": 32, "channel_multiplier": [1, 1], "num_embeddings": 16},
    "jamba": {"attn_layer_period": 2, "attn_layer_offset": 1},
    "kimi_linear": {"num_experts_per_token": 2},
    "kolibri1_1": {
        "num_hidden_layers": 2,
        "layer_types": ["sliding_attention", "indexed_attention"],
        "index_layers": [1],
        "kv_source_layers": [0, 1],
        "index_num_heads": 2,
        "index_compression": 2,
    },
    "lfm2": {"num_hidden_layers": 2, "layer_types": ["conv", "full_attention"], "full_attn_idxs": [1]},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"]},
    "llama4": {
        "vision_config": {
            "intermediate_size": 256,
            "projector_input_dim": 32,
            "projector_output_dim": 32,
            "vision_output_dim": 32,
        }
    },
    "llava_next": ONE_TILE,
    "llava_onevision": ONE_TILE,
    "mamba2": {"num_heads": 8},
    "mistral3": {"image_token_index": 95},
    "mistral4": {"head_dim": 16},
    "mllama_text_model": {"cross_attention_layers": [1]},
    "molmo2": MOLMO,
    "molmo3": MOLMO,
    "muse_spark": {
        "audio_config": {"num_hidden_layers": 2, "patch_sizes": [2, 2], "hidden_sizes": [16, 16], "depths": [1, 1]}
    },
    "qwen2_5_vl": IMAGE_WINDOWS,
    "qwen2_5_omni_thinker": {"vision_start_token_id": 94},
    "qwen3_omni_moe_thinker": {"vision_start_token_id": 94},
    "qwen3_vl": {"vision_config": {"deepstack_visual_indexes": [0]}},
    "qwen4_exp_text": INDEXER | {"indexer_compress_ratio": 2},
    "recurrent_gemma": {"num_hidden_layers": 3},
    "reformer": {"axial_pos_embds": False, "attention_head_size": 16, "attn_layers": ["local", "local"]},
    "segformer": {"depths": [1, 1, 1, 1]},
    "step3p5": {"sliding_window": 5},
    "swin": {"embed_dim": 24, "depths": [2, 1], "num_heads": [2, 2], "image_size": 32, "window_size": 4},
    "unlimited_ocr_text": {"num_key_value_heads": 4},
    "xlstm": {"qk_dim_factor": 1.0, "num_blocks": 2},
    "xmod": {"default_language": "en_XX"},
    "zamba": {
        "num_hidden_layers": 3,
        "layers_block_type": ["linear_attention", "hybrid", "hybrid"],
        "attention_hidden_size": 128,
    },
    "zaya": {"num_experts_per_tok": 1},
}

# Fields of a config that change how a type attends, or what it keeps. Each variant has a row of its own.
YARN = {"rope_type": "yarn", "rope_theta": 1e4, "factor": 4.0, "original_max_position_embeddings": 4}
VARIANTS = {
    "bert (not a decoder)": {"is_decoder": False},
    "dory (last_loop)": {"recurrent_kv_cache_mode": "last_loop"},
    "falcon (alibi)": {"alibi": True},
    "falcon (new decoder)": {"new_decoder_architecture": True, "num_kv_heads": 2},
    "gemma (bidirectional)": {"use_bidirectional_attention": True},
    "gemma2 (bidirectional)": {"use_bidirectional_attention": True},
    "gemma3_text (bidirectional)": {"use_bidirectional_attention": True},
    "gemma3_text (soft caps)": {"attn_logit_softcapping": 1.0, "final_logit_softcapping": 1.0},
    "gemma4 (no shared keys)": {
        "text_config": {"num_kv_shared_layers": 0, "attention_k_eq_v": True, "use_bidirectional_attention": "vision"}
    },
    "gemma4_text (bidirectional)": {"use_bidirectional_attention": "all"},
    "gpt2 (cross-attention)": {"add_cross_attention": True},
    "gpt2 (scaled by layer)": {"scale_attn_by_inverse_layer_idx": True, "reorder_and_upcast_attn": True},
    "gpt2 (unscaled)": {"scale_attn_weights": False},
    "gpt_bigcode (multi-head)": {"multi_query": False},
    "llama (bidirectional)": {"is_causal": False},
    "llama (dynamic RoPE)": {
        "max_position_embeddings": 64,
        "rope_parameters": {"rope_type": "dynamic", "rope_theta": 1e4, "factor": 4.0},
    },
    "llama4_text (scaled by position)": {"floor_scale": 4, "attn_scale": 1.0},
    "ministral3 (scaled by position)": {"rope_parameters": YARN | {"llama_4_scaling_beta": 1.0}},
    "mistral (no window)": {"sliding_window": None},
    "olmo (clipped)": {"clip_qkv": 0.5},
    "phi3 (window)": {"sliding_window": 5},
    "qwen2 (window)": {"use_sliding_window": True, "sliding_window": 5, "layer_types": SLIDING_AND_FULL},
}
