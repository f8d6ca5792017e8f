"""The mask function that a transformers model calls once a forward pass: it turns masks into lengths where it can."""

import sys
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._runtime import dispatch
from ._patterns import Pattern, recognise


class Visibility(NamedTuple):
    """Travels through a model in place of a `[B, 1, T, S]` mask. The fields are arguments of `attention`."""

    causal: bool = False
    window: int | None = None
    kv_starts: Tensor | None = None
    kv_lens: Tensor | None = None
    cu_seqlens: Tensor | None = None  # over the flattened batch, for queries and keys alike
    mask: Tensor | None = None
    ends: Tensor | None = None  # with kv_starts, where the padding on the right begins; not an argument
    # `generate` hands a prepared mask back to the model, which takes one of two dimensions for padding.
    ndim: int = 4  # not an argument; a field, since torch 2.10 cannot compile a property here

    def contiguous(self) -> "Visibility":
        """On transformers 5.18 to 5.23, `generate` calls this on whatever mask it prepared for a static cache."""
        return self


def describe_mask(
    batch_size: int,
    q_length: int,
    kv_length: int,
    *,
    mask_function: Callable[..., Any],
    q_offset: int | Tensor = 0,
    kv_offset: int = 0,
    attention_mask: Visibility | Tensor | None = None,
    device: torch.device | str = "cpu",
    **options: Any,
) -> Visibility | Tensor | None:
    """What the queries from position `q_offset` on see of the keys from `kv_offset` on.

    `attention_mask` is `[B, positions]`, False for padding. None means that the layer's own `is_causal` says it all.
    """
    from transformers.masking_utils import sdpa_mask

    if isinstance(attention_mask, Visibility):
        return attention_mask
    _refuse_own_attention(options.get("config"))
    pattern = recognise(mask_function, options)
    if pattern is not None and pattern.sequence_ids is not None:
        return Visibility(pattern.causal, pattern.window, cu_seqlens=_boundaries(pattern.sequence_ids))
    # A model that edits the mask forbids a skip. So does every decode step on a static cache, whose offset is a tensor.
    may_skip = options.get("allow_is_causal_skip", True) or options.get("allow_is_bidirectional_skip")
    if pattern is not None and (may_skip or isinstance(q_offset, Tensor)):
        # `attention` takes the last query to sit on the last key, so a static cache is cut there.
        end = q_offset + (q_length - kv_offset) if pattern.causal or pattern.window else kv_length
        if isinstance(end, Tensor) or end == kv_length or (pattern.causal and end < kv_length):
            real = None if attention_mask is None else _real_keys(attention_mask, kv_offset, kv_length)
            return _by_lengths(pattern, real, end, batch_size, kv_length, device)
    options.update(allow_is_causal_skip=False, allow_is_bidirectional_skip=False)
    return sdpa_mask(
        batch_size, q_length, kv_length, q_offset, kv_offset, mask_function, attention_mask, device=device, **options
    )


def _refuse_own_attention(config: Any) -> None:
    """Such a model would take a mask of None to mean that every token sees every other."""
    module = sys.modules.get(type(config).__module__.replace(".configuration_", ".modeling_"))
    if module is not None and ".modeling_" in module.__name__ and not hasattr(module, "ALL_ATTENTION_FUNCTIONS"):
        raise NotImplementedError(
            f"{config.model_type} models compute attention themselves, not through transformers' attention interface, "
            "so they cannot use infer-ops: load this one with another attn_implementation"
        )


def _boundaries(sequence_ids: Tensor) -> Tensor:
    """The running sum of the sequences' lengths. This syncs."""
    starts = sequence_ids.diff(prepend=sequence_ids[:, :1] - 1).flatten() != 0
    return torch.nn.functional.pad(starts, (0, 1), value=True).nonzero()[:, 0].int()


def _real_keys(attention_mask: Tensor, first: int, count: int) -> Tensor:
    real = attention_mask[:, first : first + count].bool()
    return torch.nn.functional.pad(real, (0, count - real.shape[1]))


def _by_lengths(
    pattern: Pattern, real: Tensor | None, end: int | Tensor, batch: int, keys: int, device: torch.device | str
) -> Visibility | None:
    """`real [B, keys]` is False for padding, and the keys from `end` on are unused."""
    causal, window, _ = pattern
    ends = None
    if isinstance(end, Tensor):
        ends = end.to(torch.int32).expand(batch).contiguous()
    elif end != keys:
        ends = torch.full((batch,), end, dtype=torch.int32, device=device)
    if real is not None:
        if dispatch.is_traced(real) or (real.is_cuda and torch.cuda.is_current_stream_capturing()):
            return Visibility(causal, window, kv_lens=ends, mask=real[:, None, None])
        counts = real.sum(1, dtype=torch.int32)
        starts = (real.cumsum(1) == 0).sum(1, dtype=torch.int32)
        runs = (real[:, 1:] & ~real[:, :-1]).sum(1) + real[:, :1].sum(1)
        facts = ((starts > 0) | (counts < end)).any(), (runs > 1).any()
        padded, has_gaps = torch.stack(facts).tolist()  # the one sync of a forward pass
        if has_gaps or (padded and window and not causal):
            return Visibility(causal, window, kv_lens=ends, mask=real[:, None, None])
        if padded:
            # No real causal query sees the padding on its right. That stays, so that queries keep their positions.
            return Visibility(
                causal, window, starts, (end - starts).clamp_min(0) if causal else counts, ends=starts + counts
            )
    return None if ends is None and window is None else Visibility(causal, window, kv_lens=ends)
