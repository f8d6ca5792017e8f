"""A model of Llama-3-8B's shape with random bf16 weights, and the loop that the cache benchmarks drive it with."""

import functools
import inspect
from typing import Any

from torch import Tensor

from . import shapes


@functools.cache
def model() -> Any:
    return shapes.build(shapes.LLAMA_8B)


def prompt(tokens: int) -> Tensor:
    return shapes.prompts(model(), 1, tokens)


def cache_keyword(model: Any) -> str:
    return "cache" if "cache" in inspect.signature(model.forward).parameters else "past_key_values"


def forward(attention: str, cache: Any, ids: Tensor, chunk: int | None = None) -> Tensor:
    """The last token's logits."""
    model().config._attn_implementation = attention
    for part in ids.split(chunk or ids.shape[1], 1):
        logits = model()(part, logits_to_keep=1, **{cache_keyword(model()): cache}).logits
    return logits[:, -1]
