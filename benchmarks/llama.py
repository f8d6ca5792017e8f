"""A model of Llama-3-8B's shape with random bf16 weights, and the loop that the cache benchmarks drive it with."""

import functools
import inspect
from typing import Any

import torch
from torch import Tensor


@functools.cache
def model() -> Any:
    from transformers import AutoModelForCausalLM, LlamaConfig

    config = LlamaConfig(
        vocab_size=128256, intermediate_size=14336, num_key_value_heads=8, max_position_embeddings=2**20
    )
    with torch.device("cuda"):
        return AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval().requires_grad_(False)


def prompt(tokens: int) -> Tensor:
    return torch.randint(128256, (1, tokens), device="cuda")


def cache_keyword(model: Any) -> str:
    return "cache" if "cache" in inspect.signature(model.forward).parameters else "past_key_values"


def forward(attention: str, cache: Any, ids: Tensor, chunk: int | None = None) -> Tensor:
    """The last token's logits."""
    model().config._attn_implementation = attention
    for part in ids.split(chunk or ids.shape[1], 1):
        logits = model()(part, logits_to_keep=1, **{cache_keyword(model()): cache}).logits
    return logits[:, -1]
