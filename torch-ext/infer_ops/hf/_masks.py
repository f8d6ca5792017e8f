"""The mask function that a transformers model calls once a forward pass: it turns masks into lengths where it can."""

import dataclasses
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from .._models import private
from .._models.patterns import Pattern, block_spans, recognise
from .._runtime import dispatch
from ._visibility import LazyMask, Visibility


def describe_mask(
    batch_size: int,
    q_length: int,
    kv_length: int,
    *,
    mask_function: Callable[..., Any],
    q_offset: int | Tensor = 0,
    kv_offset: int = 0,
    attention_mask: Visibility | Tensor | None = None,
    dtype: torch.dtype = torch.float32,
    device: torch.device | str = "cpu",
    **options: Any,
) -> Visibility | Tensor | None:
    """What the queries from position `q_offset` on see of the keys from `kv_offset` on.

    `attention_mask` is `[B, positions]`, False for padding. As in eager attention, None means that all keys are seen.
    """
    from transformers.masking_utils import sdpa_mask

    if isinstance(attention_mask, Visibility):
        return attention_mask
    if private.has_own_attention(options.get("config")):
        refuse_own_attention(options["config"])

    def draw_visible() -> Tensor:
        no_skip = options | {"allow_is_causal_skip": False, "allow_is_bidirectional_skip": False}
        sizes = batch_size, q_length, kv_length, q_offset, kv_offset
        return sdpa_mask(*sizes, mask_function, attention_mask, device=device, **no_skip)

    def draw_additive() -> Tensor:
        return torch.where(draw_visible(), torch.zeros((), dtype=dtype, device=device), torch.finfo(dtype).min)

    # A static cache gives its offset as a tensor, and `generate` compiles the steps on such a cache.
    may_be_compiled = torch.compiler.is_compiling() or isinstance(q_offset, Tensor)
    pattern = recognise(mask_function, options)
    visibility = None
    if pattern is not None and pattern.sequence_ids is not None:
        visibility = Visibility(pattern.causal, pattern.window, cu_seqlens=_boundaries(pattern.sequence_ids))
    elif pattern is not None and (pattern.block_ids is not None or pattern.chunk is not None):
        queries = torch.arange(q_length, device=device) + q_offset
        real = _real_keys(attention_mask, kv_offset, kv_length)
        visibility = _by_ranges(pattern, queries.expand(batch_size, -1), kv_offset, kv_length, real)
    elif pattern is not None:
        end = _keys_in_use(pattern, q_offset + (q_length - kv_offset), kv_length)
        if end is not None:
            real = _real_keys(attention_mask, kv_offset, kv_length)
            visibility = _by_lengths(pattern, real, end, batch_size, kv_length, device)

    if visibility is None:
        if may_be_compiled:
            return draw_visible()
        visibility = Visibility(mask=draw_visible())
    elif options.get("allow_is_bidirectional_skip") and _sees_everything(visibility):
        return None
    if attention_mask is not None:
        visibility = dataclasses.replace(visibility, mask_width=attention_mask.shape[1])
    if may_be_compiled:
        return visibility
    placeholder = torch.zeros((), dtype=dtype, device=device).expand(batch_size, 1, q_length, kv_length)
    return LazyMask.make(visibility, draw_additive, placeholder)


def refuse_own_attention(config: Any) -> None:
    raise NotImplementedError(
        f"{config.model_type} models compute attention themselves, not through transformers' attention interface, "
        "so they cannot use infer-ops: load this one with another attn_implementation"
    )


def _sees_everything(visibility: Visibility) -> bool:
    limits = visibility.window, visibility.kv_lens, visibility.cu_seqlens, visibility.mask, visibility.key_ranges
    return not visibility.causal and all(limit is None for limit in limits)


def _boundaries(sequence_ids: Tensor) -> Tensor:
    """The running sum of the sequences' lengths. This syncs."""
    is_start = sequence_ids.diff(prepend=sequence_ids[:, :1] - 1).flatten() != 0
    return torch.nn.functional.pad(is_start, (0, 1), value=True).nonzero()[:, 0].int()


def _keys_in_use(pattern: Pattern, query_end: int | Tensor, keys: int) -> int | Tensor | None:
    """`attention` takes the last query to sit on the last key, so a static cache is cut there.

    None if no cut gives the queries their positions.
    """
    if not pattern.causal and not pattern.window:
        return keys
    if isinstance(query_end, Tensor) or query_end == keys or (pattern.causal and query_end < keys):
        return query_end
    return None


def _real_keys(attention_mask: Tensor | None, first: int, count: int) -> Tensor | None:
    if attention_mask is None:
        return None
    real = attention_mask[:, first : first + count].bool()
    return torch.nn.functional.pad(real, (0, count - real.shape[1]))


def _by_ranges(pattern: Pattern, queries: Tensor, first_key: int, keys: int, real: Tensor | None) -> Visibility | None:
    """`queries [B, T]` are positions. None if a query's keys are not all in one range, apart from padding."""
    firsts = torch.zeros_like(queries) if pattern.window is None else queries - pattern.window + 1
    ends = queries + 1
    if pattern.chunk is not None and pattern.chunk_starts is not None:
        firsts = queries - (queries - pattern.chunk_starts[:, None]) % pattern.chunk
    if pattern.block_ids is not None:
        spans = block_spans(pattern.block_ids)
        if spans is None:
            return None
        block_firsts, ends = spans.take_along_dim(queries[..., None], 1).unbind(2)
        if not pattern.window_bounds_blocks:
            firsts = torch.minimum(firsts, block_firsts)
    ranges = (torch.stack([firsts, ends], 2) - first_key).clamp(0, keys).int()
    if real is None:
        return Visibility(key_ranges=ranges)

    if dispatch.is_traced(real) or dispatch.is_capturing(real) or (_runs(real) > 1).any():
        return Visibility(key_ranges=ranges, mask=real[:, None, None])
    starts = (real.cumsum(1) == 0).sum(1, dtype=torch.int32)[:, None, None]
    return Visibility(key_ranges=ranges.clamp(starts, starts + real.sum(1, dtype=torch.int32)[:, None, None]))


def _runs(real: Tensor) -> Tensor:
    """How many stretches without padding each row has."""
    return (real[:, 1:] & ~real[:, :-1]).sum(1) + real[:, :1].sum(1)


def _by_lengths(
    pattern: Pattern, real: Tensor | None, end: int | Tensor, batch: int, keys: int, device: torch.device | str
) -> Visibility:
    """`real [B, keys]` is False for padding, and the keys from `end` on are unused."""
    causal, window = pattern.causal, pattern.window
    kv_lens = None
    if isinstance(end, Tensor):
        kv_lens = end.to(torch.int32).expand(batch).contiguous()
    elif end != keys:
        kv_lens = torch.full((batch,), end, dtype=torch.int32, device=device)
    if real is None:
        return Visibility(causal, window, kv_lens=kv_lens)

    masked = Visibility(causal, window, kv_lens=kv_lens, mask=real[:, None, None])
    if dispatch.is_traced(real) or dispatch.is_capturing(real):
        return masked
    counts = real.sum(1, dtype=torch.int32)
    starts = (real.cumsum(1) == 0).sum(1, dtype=torch.int32)
    facts = ((starts > 0) | (counts < end)).any(), (_runs(real) > 1).any()
    is_padded, has_gaps = torch.stack(facts).tolist()  # the one sync of a forward pass
    if not is_padded:
        return Visibility(causal, window, kv_lens=kv_lens)
    if has_gaps or (window and not causal):
        return masked
    # No real causal query sees the padding on its right. That stays, so that queries keep their positions.
    lengths = (end - starts).clamp_min(0) if causal else counts
    return Visibility(causal, window, kv_starts=starts, kv_lens=lengths, kv_ends=starts + counts)
