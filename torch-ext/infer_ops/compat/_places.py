"""Finds each token's sequence and position, on the device and without waiting for it."""

from typing import NamedTuple

import torch
from torch import Tensor

from .._attention import AttentionCall


class Places(NamedTuple):
    """Of each token. The tensors broadcast together."""

    sequence: Tensor  # a token outside every sequence gets the nearest
    offset: Tensor  # within its sequence


def packed(bounds: Tensor, tokens: int) -> Places:
    """`[tokens]`, of the sequences whose running sum is `bounds`."""
    token = torch.arange(tokens, dtype=bounds.dtype, device=bounds.device)
    sequence = torch.searchsorted(bounds[1:-1], token, right=True)
    return Places(sequence, (token - bounds[sequence]).long())


def is_inside(bounds: Tensor, tokens: int) -> Tensor:
    """`[tokens]`: whether each belongs to one of the sequences whose running sum is `bounds`."""
    token = torch.arange(tokens, device=bounds.device)
    return (token >= bounds[0]) & (token < bounds[-1])


def batched(batch: int, tokens: int, device: torch.device) -> Places:
    """`[batch, tokens]`."""
    return Places(torch.arange(batch, device=device)[:, None], torch.arange(tokens, device=device)[None])


def of_queries(call: AttentionCall) -> Places:
    """Like the first two dimensions of the call's queries."""
    queries = call.queries
    if queries.cu_seqlens is None:
        return batched(queries.batch, queries.tokens, queries.q.device)
    sequence, offset = packed(queries.cu_seqlens, queries.tokens)
    return Places(sequence[None], offset[None])


def first_positions(call: AttentionCall, query_counts: Tensor | None = None) -> Tensor:
    """`[batch]`: where each sequence's first query sits among its keys. By default, all of its queries count."""
    queries = call.queries
    if query_counts is not None:
        return _key_counts(call) - query_counts
    if queries.cu_seqlens is None:
        return _key_counts(call) - queries.tokens
    return _key_counts(call) - queries.cu_seqlens.diff()


def _key_counts(call: AttentionCall) -> Tensor:
    kv = call.kv
    if kv.cu_seqlens is None:
        counts = kv.k.new_full((call.queries.batch,), kv.capacity, dtype=torch.int64)
    else:
        counts = kv.cu_seqlens.diff().long()
    if kv.lengths is None:
        return counts
    return counts.minimum(kv.lengths.clamp_min(0))
