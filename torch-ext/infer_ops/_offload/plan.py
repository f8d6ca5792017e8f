"""Shares a GPU memory budget out between staging buffers and fp32 partial results. Pure functions of shapes."""

from collections.abc import Iterator
from typing import NamedTuple

from .._tuning import ceil_div

DEFAULT_BUDGET = 2**30
BUFFERS = 3  # one is read, one is filled, and one absorbs a chunk that takes little time to attend to
TILE = 128  # tokens; chunks are multiples of it where they can be
MAX_CHUNK_BYTES = 2**27
FIRST_CHUNK_BYTES = 2**23  # nothing hides the first copy, so chunks start small and grow
GROWTH = 4
LINK_BOUND_QUERIES = 512  # with fewer, only the copies count, and small ones would leave the link waiting for Python
SLACK_BYTES = 2**13  # alignment, and the allocator's rounding of small tensors


class Plan(NamedTuple):
    rows: int  # sequences that are attended to at once
    queries: int  # of each, in a block
    keys: int  # of each, in a chunk
    scratch_bytes: int  # for split KV


def query_bytes(heads: int, v_dim: int) -> int:
    """An fp32 result, and up to three LSEs: the block's, a copy of a part of that, and a launch's."""
    return 4 * heads * (v_dim + 3)


def choose(
    name: str, budget: int, rows: int, queries: int, keys: int, per_query: int, per_key: int, all_rows: bool = False
) -> Plan:
    """Long chunks and blocks come before several rows at once: each block copies the keys that it sees anew."""
    unit = rows if all_rows else 1
    per_query, per_key, queries, keys = unit * per_query, unit * per_key, max(queries, 1), max(keys, 1)
    few_queries, few_keys = min(queries, TILE), min(keys, TILE)
    least = few_queries * per_query + BUFFERS * few_keys * per_key + SLACK_BYTES
    if budget < least:
        raise ValueError(f"{name} must be at least {least} bytes for these shapes, got {budget}")
    spare = budget - least
    chunk_bytes = max(min(few_keys * per_key + spare // 10, MAX_CHUNK_BYTES), few_keys * per_key)
    scratch_bytes = min(spare // 32, 2**26)
    # An eighth of what is left stays free: the allocator hands out up to 1 MiB more than each large tensor needs.
    state_bytes = (
        few_queries * per_query + (spare - scratch_bytes - BUFFERS * (chunk_bytes - few_keys * per_key)) * 7 // 8
    )
    keys, queries = _fit(keys, chunk_bytes // per_key), _fit(queries, state_bytes // per_query)
    units = min(rows // unit, chunk_bytes // (keys * per_key), state_bytes // (queries * per_query))
    return Plan(unit * max(units, 1), queries, keys, scratch_bytes)


def spans(first: int, end: int, most: int, start_with: int | None = None, unit: int = TILE) -> Iterator[slice]:
    """Cuts a range into even spans of at most `most`, in whole `unit`s, after some that grow from `start_with`."""
    size = most if start_with is None else _fit(most, max(start_with, TILE))
    while size < most and end - first > 2 * size:
        yield slice(first, first + size)
        first, size = first + size, GROWTH * size
    if first < end:
        even = ceil_div(end - first, ceil_div(end - first, most))
        size = min(ceil_div(even, unit) * unit, most)
        yield from (slice(start, min(start + size, end)) for start in range(first, end, size))


def _fit(count: int, room: int) -> int:
    return count if count <= room else room // TILE * TILE
