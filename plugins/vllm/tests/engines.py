"""Tiny random models, the engine that runs them, and transformers' tokens for them."""

import contextlib

import torch
import transformers
from vllm import LLM, SamplingParams
from vllm.distributed import cleanup_dist_env_and_memory

VOCABULARY = 96
NEW_TOKENS = 8
PAGE_SIZE = 16
WINDOW = 10

# Large weights make attention sharp, so that the tokens depend on which keys each query sees.
SIZES = {
    "vocab_size": VOCABULARY,
    "hidden_size": 64,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "initializer_range": 0.2,
    "tie_word_embeddings": False,
    "pad_token_id": 0,
    "bos_token_id": None,
    "eos_token_id": None,
}
GROUPED = {"num_key_value_heads": 2, "head_dim": 16, "intermediate_size": 64, "max_position_embeddings": 128}
WINDOWED = GROUPED | {"sliding_window": WINDOW, "layer_types": ["sliding_attention", "full_attention"]}
FAMILIES = {
    "llama": GROUPED,
    "gemma2": WINDOWED | {"attn_logit_softcapping": 1.0, "query_pre_attn_scalar": 8, "tie_word_embeddings": True},
    "granite_swa": WINDOWED | {"attention_multiplier": 0.25},
    "bloom": {"tie_word_embeddings": True},
    "llama4_text": GROUPED
    | {
        "attention_chunk_size": 2 * PAGE_SIZE,
        "no_rope_layers": [1, 0],
        "interleave_moe_layer_step": 3,  # so no layer has experts, which vLLM cannot run here
        "intermediate_size_mlp": 64,
    },
    "gemma4_text": WINDOWED
    | {
        "num_hidden_layers": 4,
        "layer_types": ["sliding_attention", "full_attention"] * 2,
        "num_kv_shared_layers": 2,
        "global_head_dim": 32,
        "vocab_size_per_layer_input": VOCABULARY,
        "hidden_size_per_layer_input": 8,
    },
}

OPTIONS = {
    "attention_backend": "CUSTOM",
    "dtype": "float32",
    "block_size": PAGE_SIZE,
    "max_model_len": 128,
    "max_num_seqs": 4,
    "max_num_batched_tokens": 24,  # so that a long prompt comes in chunks, beside the others' decodes
    "kv_cache_memory_bytes": 2**21,
    "enforce_eager": True,
    "compilation_config": {"custom_ops": ["none"]},  # those are CUDA
}


def random_tokens(count, seed):
    return torch.randint(1, VOCABULARY, (count,), generator=torch.Generator().manual_seed(seed)).tolist()


DOCUMENT = random_tokens(3 * PAGE_SIZE + 5, seed=0)
PROMPTS = [random_tokens(3, seed=1), random_tokens(PAGE_SIZE + 1, seed=2), DOCUMENT]
FOLLOW_UPS = [DOCUMENT + random_tokens(4, seed=3), DOCUMENT + random_tokens(9, seed=4)]


def save_model(folder, family, **changes):
    """Returns the model, in fp32 with eager attention."""
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(family, **SIZES | FAMILIES[family] | changes)
    model = transformers.AutoModelForCausalLM.from_config(config, attn_implementation="eager")
    model.eval().requires_grad_(False)
    for name, weight in model.named_parameters():
        if name.endswith("sinks"):
            weight.uniform_(1, 5)
    if family == "bloom":  # vLLM's Bloom has the exact GELU, and transformers' an approximation
        for block in model.transformer.h:
            block.mlp.gelu_impl = torch.nn.GELU()
    model.save_pretrained(folder)
    return model


@contextlib.contextmanager
def engine(folder, **options):
    try:
        llm = LLM(str(folder), skip_tokenizer_init=True, **OPTIONS | options)
        try:
            yield llm
        finally:
            llm.llm_engine.engine_core.shutdown()
    finally:
        cleanup_dist_env_and_memory()


def check(model, prompt, tokens, logprobs, tolerance=1e-4):
    """The tokens are transformers' greedy ones. Their log-probabilities show a fault that changes no token."""
    assert len(tokens) == NEW_TOKENS
    logits = model(torch.tensor([prompt + tokens[:-1]])).logits[0, -NEW_TOKENS:]
    best = logits.log_softmax(-1).max(-1)
    assert tokens == best.indices.tolist()
    torch.testing.assert_close(torch.tensor(logprobs), best.values, rtol=0, atol=tolerance)


def check_generation(llm, model, prompts, **options):
    greedy = SamplingParams(temperature=0, max_tokens=NEW_TOKENS, logprobs=0, detokenize=False)
    results = llm.generate([{"prompt_token_ids": prompt} for prompt in prompts], greedy, use_tqdm=False)
    for prompt, result in zip(prompts, results, strict=True):
        (output,) = result.outputs
        tokens = list(output.token_ids)
        logprobs = [choices[token].logprob for token, choices in zip(tokens, output.logprobs, strict=True)]
        check(model, prompt, tokens, logprobs, **options)
    return results
