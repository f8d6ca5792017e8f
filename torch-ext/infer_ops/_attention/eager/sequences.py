"""Reads a batch's lengths and clamps them, so that no bad value leads outside a tensor."""

from collections.abc import Iterator
from typing import NamedTuple

from torch import Tensor

from ..call import Problem


class Sequence(NamedTuple):
    id: int | None  # None for the rows outside every sequence
    q_batch: int
    q_start: int
    queries: int
    kv_start: int = 0
    cached: int = 0
    keys: int = 0


def sequences(problem: Problem) -> Iterator[Sequence]:
    tokens, capacity = problem.q.shape[1], problem.capacity
    q_sums, k_sums = _read(problem.cu_seqlens_q, tokens), _read(problem.cu_seqlens_k, capacity)
    starts, lengths = _read(problem.kv_starts, capacity), _read(problem.kv_lens, capacity)
    if q_sums and problem.clear_padding:
        yield Sequence(None, 0, 0, q_sums[0])
        yield Sequence(None, 0, q_sums[-1], tokens - q_sums[-1])
    for index in range(problem.batch):
        q_start, q_end = q_sums[index : index + 2] if q_sums else (0, tokens)
        start, end = k_sums[index : index + 2] if k_sums else (0, capacity)
        start += starts[index] if starts else 0
        cached = max(0, min(end - start, lengths[index] if lengths else capacity))
        queries = max(0, q_end - q_start)
        keys = cached if problem.fresh_k is None else cached + queries
        yield Sequence(index, 0 if q_sums else index, q_start, queries, start, cached, keys)


def _read(values: Tensor | None, limit: int) -> list[int]:
    return [] if values is None else values.clamp(0, limit).tolist()
