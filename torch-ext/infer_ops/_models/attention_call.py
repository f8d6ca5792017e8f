"""Reads the call that a model's layer makes to its attention function, and refuses whatever we would not honour."""

import weakref
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module

from .._engine.stores.base import Scoring
from .._runtime import dispatch
from . import private

# Tensors that pass through attention on their way elsewhere, or that `hf.register` reads itself. Any other is refused.
HARMLESS_TENSORS = frozenset(
    """position_ids cache_position token_type_ids mm_token_type_ids labels shift_labels num_items_in_batch seq_idx
    cu_seq_lens_q cu_seq_lens_k max_length_q max_length_k input_ids logits_to_keep special_tokens_mask length
    offset_mapping overflow_to_sample_mapping decoder_position_ids encoder_attention_mask encoder_hidden_states
    pixel_values pixel_attention_mask pixel_values_videos image_sizes image_grid_thw video_grid_thw
    second_per_grid_ts rope_deltas input_features""".split()
)
MEANINGS = {
    "position_bias": "a learned bias on each pair of positions (position_bias)",
    "indices": "sparse attention over chosen keys (indices)",
    "block_indices": "sparse attention over chosen blocks (block_indices)",
    "sinks": "attention sinks that differ between tokens (sinks)",
}
SCORING_NAMES = "scaling", "softcap", "s_aux"  # among the keywords of a call to attention
PROBE_TOKENS = 4

_probed: weakref.WeakSet[Module] = weakref.WeakSet()


def model_type(module: Any) -> str:
    """What to call the model in a message."""
    return getattr(getattr(module, "config", None), "model_type", None) or type(module).__name__


def scoring_of(arguments: dict[str, Any]) -> Scoring:
    scale, softcap, sinks = map(arguments.get, SCORING_NAMES)
    return Scoring(scale, softcap or None, sinks)


def read_scoring(module: Module, query: Tensor, arguments: dict[str, Any], feature: str, advice: str) -> Scoring:
    """`arguments` are the call's keywords. A refusal names the `feature` that cannot serve it, and gives `advice`."""
    if arguments.get("dropout"):
        raise NotImplementedError(
            f"{feature} is for inference, and has no attention dropout; got {arguments['dropout']}. Call model.eval()"
        )
    for name, value in arguments.items():
        if isinstance(value, Tensor) and name != "s_aux" and name not in HARMLESS_TENSORS:
            meaning = MEANINGS.get(name, f"an argument that it does not know ({name})")
            raise NotImplementedError(f"{feature} cannot serve {model_type(module)}, which needs {meaning}. {advice}")

    scoring = scoring_of(arguments)
    if dispatch.is_traced(query) or not isinstance(module, Module):  # a direct caller may have no module
        return scoring
    if module not in _probed and not dispatch.is_capturing(query):
        if not _matches_eager_attention(module, query, arguments, scoring):
            raise NotImplementedError(
                f"{feature} cannot serve {model_type(module)}, whose eager attention is more than a softmax with a "
                f"scale, a soft cap and sinks. {advice}"
            )
        _probed.add(module)
    return scoring


def wants_weights(module: Module, arguments: dict[str, Any]) -> bool:
    """Whether the call or the model's config asks for the attention weights."""
    if arguments.get("output_attentions") is not None:
        return bool(arguments["output_attentions"])
    return bool(getattr(getattr(module, "config", None), "output_attentions", False))


def plain_weights(query: Tensor, key: Tensor, scoring: Scoring, bias: Tensor | float = 0.0) -> Tensor:
    """fp32 attention weights `[B, H, T, S]` in plain PyTorch, from `[B, heads, tokens, D]`."""
    key = key.float().repeat_interleave(query.shape[1] // key.shape[1], dim=1)
    scale = query.shape[3] ** -0.5 if scoring.scale is None else scoring.scale
    logits = query.float() @ key.mT * scale
    if scoring.softcap:
        logits = scoring.softcap * torch.tanh(logits / scoring.softcap)
    logits = logits + bias
    total = logits.logsumexp(3, keepdim=True)
    if scoring.sinks is not None:
        total = torch.logaddexp(total, scoring.sinks.float().view(-1, 1, 1))
    return (logits - total).exp()


@torch.no_grad()
def _matches_eager_attention(module: Module, query: Tensor, arguments: dict[str, Any], scoring: Scoring) -> bool:
    """Tries the model's own eager function on a few random tokens. It may read anything from its module or keywords."""
    eager = private.eager_attention_of(type(module))
    if eager is None:
        return True
    _, heads, _, dim = query.shape
    group = getattr(module, "num_key_value_groups", 1)
    generator = torch.Generator().manual_seed(0)

    def random(heads: int) -> Tensor:
        values = torch.randn(1, heads, PROBE_TOKENS, dim, generator=generator, device="cpu", dtype=torch.float32)
        return values.to(query.device)

    q = 4 * random(heads)  # large enough for a cap or a clamp to show
    k = random(heads // group)
    v = random(heads // group)
    no_mask = q.new_zeros(1, 1, PROBE_TOKENS, PROBE_TOKENS)  # not every eager function takes None
    settings = {name: value for name, value in arguments.items() if name not in HARMLESS_TENSORS}
    with torch.autocast(query.device.type, enabled=False):
        theirs = eager(module, q, k, v, no_mask, **settings)[0]
        ours = (plain_weights(q, k, scoring) @ v.repeat_interleave(group, dim=1)).transpose(1, 2)
    return theirs.numel() == ours.numel() and torch.allclose(theirs.float().reshape(ours.shape), ours, atol=0.02)
