"""Shares a GPU memory budget out between staging buffers and fp32 partial results. Pure functions of shapes."""

import math
from collections.abc import Iterator
from typing import NamedTuple

from .._runtime.sizes import ceil_div

DEFAULT_BUDGET = 2**30
BUFFERS = 3  # one is read, one is filled, and one absorbs a chunk that takes little time to attend to
TILE = 128  # tokens; chunks are multiples of it where they can be
LONG_BLOCK = 2**15  # queries, enough to hide the copies from slow, pageable memory
LONG_CHUNK_BYTES = 2**27  # enough to hide Python
FIRST_CHUNK_BYTES = 3 * 2**23  # nothing hides the first copy, so chunks start small and grow
LINK_BOUND_QUERIES = 512  # with fewer, only the copies count, and small ones would leave the link waiting for Python
DIRECT_FLOPS = 2**14  # that an H100 does while one byte arrives at 40 GB/s
BOUNCED_FLOPS = 2**16  # and at 10 GB/s
SLACK_BYTES = 2**13  # alignment, and the allocator's rounding of small tensors


class Plan(NamedTuple):
    rows: int  # sequences that are attended to at once
    queries: int  # of each, in a block
    keys: int  # of each, in a chunk
    unit: int  # blocks are multiples of it where they can be
    scratch_bytes: int  # for split KV
    expand_bytes: int = 0  # for a chunk of fp8 keys in 16 bits


def query_bytes(heads: int, v_dim: int) -> int:
    """An fp32 result, and up to three LSEs: the block's, a copy of a part of that, and a launch's."""
    return 4 * heads * (v_dim + 3)


def wave_queries(cores: int, heads: int) -> int:
    """The fewest queries whose tiles share out evenly. On a chunk all take equally long, so a few more add a round."""
    return TILE * cores // math.gcd(cores, heads)


def fill_round(queries: int, lanes: int, cores: int) -> int:
    """The most queries that take no more rounds than these, where a core takes one tile of one lane in a round."""
    rounds = ceil_div(ceil_div(queries, TILE) * lanes, cores)
    return rounds * cores // lanes * TILE


def choose(
    name: str,
    budget: int,
    rows: int,
    queries: int,
    keys: int,
    per_query: int,
    per_key: int,
    wave: int = TILE,
    all_rows: bool = False,
) -> Plan:
    """Each block copies the keys that it sees anew, and each chunk reads and rewrites the block's partial results.

    So a long block comes first, then chunks that are as long, which cover its diagonal in one launch, then more rows.
    """
    group = rows if all_rows else 1  # the rows that must be attended to together
    per_query = group * per_query
    per_key = group * per_key
    queries = max(queries, 1)
    keys = max(keys, 1)
    few_keys = min(keys, TILE)
    least = min(queries, TILE) * per_query + BUFFERS * few_keys * per_key + SLACK_BYTES
    if budget < least:
        raise ValueError(f"{name} must be at least {least} bytes for these shapes, got {budget}")

    spare = budget - least
    scratch_bytes = min(spare // 32, 2**26)
    # Some stays free: the allocator hands out up to 1 MiB more than each large tensor needs.
    room = budget - SLACK_BYTES - scratch_bytes - min(spare // 8, 2**24)

    block = min(queries, ceil_div(LONG_BLOCK, wave) * wave)
    chunk_bytes = max(
        few_keys * per_key,
        min(few_keys * per_key + spare // 10, LONG_CHUNK_BYTES),
        min(max(block * per_key, LONG_CHUNK_BYTES), (room - block * per_query) // BUFFERS),
    )
    keys = _fit(keys, chunk_bytes // per_key)
    queries = _fit(queries, (room - BUFFERS * keys * per_key) // per_query, wave)
    groups = min(chunk_bytes // (keys * per_key), room // (queries * per_query + BUFFERS * keys * per_key))
    rows = group * max(min(groups, rows // group), 1)
    unit = wave if queries % wave == 0 else TILE
    return Plan(rows, queries, keys, unit, scratch_bytes)


def growth(queries: int, flops_per_byte: int, is_direct: bool) -> int | None:
    """How many times longer a chunk can be than the last, and still arrive while `queries` attend to that.

    None if chunks should not start small. The FLOPs are those of one query on a byte of KV.
    """
    if queries < LINK_BOUND_QUERIES:
        return None
    flops_while_a_byte_arrives = DIRECT_FLOPS if is_direct else BOUNCED_FLOPS
    return max(queries * flops_per_byte // flops_while_a_byte_arrives, 2)


def blocks(queries: int, most: int, unit: int) -> list[slice]:
    """`spans` in whole `unit`s, unless that leaves one much shorter, since its copies would be hidden by nothing."""
    cuts = list(spans(0, queries, most, unit))
    is_even = len(cuts) < 2 or 4 * (queries - cuts[-1].start) >= 3 * cuts[0].stop
    return cuts if is_even else list(spans(0, queries, most))


def spans(first: int, end: int, most: int, unit: int = TILE) -> Iterator[slice]:
    """Cuts a range into the fewest spans of at most `most`, as even as whole `unit`s allow. Longer ones come first."""
    while first < end:
        even = ceil_div(end - first, ceil_div(end - first, most))
        stop = min(first + min(ceil_div(even, unit) * unit, most), end)
        yield slice(first, stop)
        first = stop


def growing_spans(first: int, end: int, most: int, start_with: int, factor: int) -> Iterator[slice]:
    """Spans that start at `start_with`, of which none is over `factor` times as long as the last."""
    size = _fit(most, max(start_with, TILE))
    while size < most and end - first > 2 * size:
        yield slice(first, first + size)
        first = first + size
        size = factor * size
    yield from spans(first, end, min(size, most))


def _fit(count: int, room: int, unit: int = TILE) -> int:
    """All of `count`, or else the room in whole units, or in whole tiles if that would waste over an eighth of it."""
    if count <= room:
        return count
    if room % unit > room // 8:
        unit = TILE
    return room - room % unit
