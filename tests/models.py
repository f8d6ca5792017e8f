"""Tiny random transformers models, and the real models that the tests use."""

import inspect

import pytest
import torch

transformers = pytest.importorskip("transformers")

CACHE = "cache" if "cache" in inspect.signature(transformers.LlamaModel.forward).parameters else "past_key_values"
REAL_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
REAL_IMAGE_MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct"
VOCABULARY, WINDOW = 64, 4

# Large weights make attention sharp, so that the logits depend on which keys each query sees.
SIZES = {
    "vocab_size": VOCABULARY,
    "hidden_size": 32,
    "intermediate_size": 32,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 32,
    "initializer_range": 0.2,
    "tie_word_embeddings": False,  # or the text would repeat one token
    "pad_token_id": 0,
    "bos_token_id": None,
    "eos_token_id": None,
}
HYBRID = ["linear_attention", "full_attention"]
DELTA_NET = {
    "layer_types": HYBRID,
    "linear_key_head_dim": 16,
    "linear_value_head_dim": 16,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
}
MAMBA = {"mamba_n_heads": 4, "mamba_d_head": 16, "mamba_d_state": 8, "mamba_chunk_size": 8}
EXPERTS = {"num_experts_per_tok": 2, "moe_intermediate_size": 16}
FAMILIES = {
    "llama": {},
    "qwen3": {},
    "mistral": {"sliding_window": WINDOW},
    "gemma2": {"sliding_window": WINDOW, "attn_logit_softcapping": 1.0, "query_pre_attn_scalar": 8},
    "gpt_oss": {"sliding_window": WINDOW, "num_local_experts": 2, "num_experts_per_tok": 2},
    "cohere2": {"sliding_window": WINDOW, "layer_types": ["sliding_attention", "full_attention"]},
    "gemma3_text": {"sliding_window": WINDOW, "layer_types": ["sliding_attention", "full_attention"]},
    "lfm2": {"layer_types": ["conv", "full_attention"]},
    "qwen3_5_text": DELTA_NET,
    "qwen3_next": DELTA_NET | EXPERTS | {"num_experts": 2, "shared_expert_intermediate_size": 16},
    "granitemoehybrid": MAMBA | {"layer_types": HYBRID, "num_local_experts": 0, "shared_intermediate_size": 32},
    "falcon_h1": MAMBA | {"mamba_d_ssm": 64},
    "nemotron_h": {
        "layers_block_type": ["linear_attention", "full_attention", "mlp"],
        "num_hidden_layers": 3,
        "mamba_num_heads": 4,
        "mamba_head_dim": 16,
        "ssm_state_size": 8,
        "n_groups": 1,
        "chunk_size": 8,
    },
    "jamba": {"attn_layer_period": 2, "attn_layer_offset": 1, "num_experts": 1, "use_mamba_kernels": False},
    "mamba2": {"num_heads": 4, "head_dim": 16, "state_size": 8, "n_groups": 1, "chunk_size": 8},
    "llama4_text": {
        "attention_chunk_size": 5,
        "no_rope_layers": [1, 0],
        "moe_layers": [],
        "intermediate_size_mlp": 32,
    },
    "phi": {"partial_rotary_factor": 0.5},
    "deepseek_v3": {
        "num_key_value_heads": 4,
        "head_dim": 8,
        "qk_rope_head_dim": 8,
        "qk_nope_head_dim": 16,
        "v_head_dim": 16,
        "kv_lora_rank": 16,
        "q_lora_rank": 16,
    },
    "gemma4_text": {
        "num_hidden_layers": 4,
        "layer_types": ["sliding_attention", "full_attention"] * 2,
        "num_kv_shared_layers": 2,
        "sliding_window": WINDOW,
        "global_head_dim": 32,
        "vocab_size_per_layer_input": VOCABULARY,
        "hidden_size_per_layer_input": 8,
    },
}


def tiny(family, device, **changes):
    """In fp32, with eager attention."""
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(family, **SIZES | FAMILIES.get(family, {}) | changes)
    model = transformers.AutoModelForCausalLM.from_config(config, attn_implementation="eager")
    model.set_experts_implementation("eager")
    model.eval().requires_grad_(False)
    for name, weight in model.named_parameters():
        if name.endswith(("norm.weight", "bias", "sinks")):  # they start as ones or zeros, which would hide a fault
            weight += 0.2 * torch.randn_like(weight)
        if name.endswith("A_log"):  # a state must fade slowly, or a wrong one would not show
            weight.uniform_(-4, -2)
    return model.to(device)


def word_tokenizer():
    """For the tiny models. Its words are w0, w1 and so on."""
    from tokenizers import Tokenizer, pre_tokenizers
    from tokenizers.models import WordLevel

    vocabulary = {f"w{index}": index for index in range(VOCABULARY)} | {"abcdef": VOCABULARY}  # stop strings need it
    words = Tokenizer(WordLevel(vocabulary, unk_token="w0"))
    words.pre_tokenizer = pre_tokenizers.Whitespace()
    return transformers.PreTrainedTokenizerFast(tokenizer_object=words)


def real_model(name=REAL_MODEL):
    """The name, once the weights are in the cache. The test is skipped if they cannot be downloaded."""
    from huggingface_hub import hf_hub_download

    try:
        hf_hub_download(name, "model.safetensors")
    except Exception as error:  # each release of the client has its own errors for a missing network
        pytest.skip(f"{name} cannot be had: {type(error).__name__}")
    return name
