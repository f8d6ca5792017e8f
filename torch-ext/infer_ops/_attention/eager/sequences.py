"""Reads a batch's lengths and clamps them, so that no bad value leads outside a tensor."""

from collections.abc import Iterator
from typing import NamedTuple

from torch import Tensor

from ..call import AttentionCall


class Sequence(NamedTuple):
    id: int | None  # None for the rows outside every sequence
    q_batch: int  # where its queries are in the first two dimensions of q
    q_start: int
    queries: int
    kv_start: int = 0
    cached: int = 0  # how many of its keys are cached
    keys: int = 0


def sequences(call: AttentionCall) -> Iterator[Sequence]:
    tokens = call.queries.tokens
    capacity = call.kv.capacity
    q_sums = _read(call.queries.cu_seqlens, tokens)
    k_sums = _read(call.kv.cu_seqlens, capacity)
    starts = _read(call.kv.starts, capacity)
    lengths = _read(call.kv.lengths, capacity)

    if q_sums and call.outputs.clear_padding:
        yield Sequence(None, q_batch=0, q_start=0, queries=q_sums[0])
        yield Sequence(None, q_batch=0, q_start=q_sums[-1], queries=tokens - q_sums[-1])
    for index in range(call.queries.batch):
        q_start, q_end = q_sums[index : index + 2] if q_sums else (0, tokens)
        queries = max(q_end - q_start, 0)

        kv_start, kv_end = k_sums[index : index + 2] if k_sums else (0, capacity)
        if starts:
            kv_start += starts[index]
        cached = max(kv_end - kv_start, 0)
        if lengths:
            cached = min(cached, lengths[index])

        keys = cached if call.kv.fresh_k is None else cached + queries
        q_batch = 0 if q_sums else index
        yield Sequence(index, q_batch, q_start, queries, kv_start, cached, keys)


def _read(values: Tensor | None, limit: int) -> list[int]:
    return [] if values is None else values.clamp(0, limit).tolist()
