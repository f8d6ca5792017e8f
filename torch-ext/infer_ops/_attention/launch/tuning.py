"""Chooses tiles and splits: pure functions of shapes and of the card's limits. Nothing is tuned at run time."""

import dataclasses
import functools
from typing import NamedTuple

from ..._runtime.card import Card
from ..._runtime.sizes import ceil_div, power_of_two
from ..kernels.specs import LONG_SEGMENT, LONG_SEGMENTS_FROM, SHORT_SEGMENT, Tiles

INVARIANT_HOPPER_DIMS = ((64, 64), (128, 128), (192, 128), (256, 256))  # of the keys and the values
HOPPER_DIMS = (*INVARIANT_HOPPER_DIMS, (80, 80), (96, 96), (512, 512))
MAX_SPLITS = 256
MIN_SPLIT_KEYS = 128
MERGE_COST_KEYS = 256  # a merge takes about as long as a program needs for this many keys


class Heads(NamedTuple):
    """What the tiles depend on, apart from the number of rows."""

    qk_dim: int
    v_dim: int
    itemsize: int  # of the queries
    fp8: bool
    masked: bool
    v_in_k: bool


def tile_rows(rows_per_sequence: int) -> int:
    return min(max(power_of_two(rows_per_sequence), 16), 128)


def hopper_keys(v_dim: int) -> int:
    return min(2**14 // v_dim, 128)


@functools.cache
def attention_tiles(card: Card, rows: int, heads: Heads, most_keys: int = 0) -> Tiles:
    """The fastest tiles of at most `rows` rows that fit the card's shared memory. `most_keys` overrides the block."""
    qk_dim, v_dim, itemsize, fp8, masked, v_in_k = heads
    qk_main, qk_rest = _cover(qk_dim)
    v_block = max(power_of_two(v_dim), 16) if v_dim <= 512 else 256
    keys = 64
    lookahead = 2
    # The accumulator must fit in registers, and fp32 products do not run on tensor cores.
    if itemsize == 4:
        is_narrow = max(qk_main, v_block) <= 64
        rows = min(rows, 32) if is_narrow else 16
        keys = 32 if is_narrow else 16
        lookahead = 1
    elif max(qk_main, v_block) > 256:
        rows = min(rows, 64 if card.arch == 90 else 32)
    elif rows <= 32:
        # Few rows wait on memory. Several small programs on a core hide that better than one with a deep pipeline.
        keys = 4 * rows
        if qk_dim == v_dim == 64 and not (fp8 or masked):
            keys = 128  # as many bytes as wider heads have in a block
        lookahead = 2 if fp8 else 1
    keys = most_keys or keys
    if 90 <= card.arch < 120 and rows >= 64 and min(qk_main, qk_rest or 64, v_block) < 64:
        # ptxas 12.8 miscompiles wgmma on blocks that take turns in one buffer with different swizzles, and tcgen05
        # describes its blocks alike. They have the same swizzle if they are equally wide, or all at least 64 columns.
        least = min(max(power_of_two(qk_dim), v_block), 64)
        qk_main, qk_rest = _cover(ceil_div(qk_dim, least) * least)
        v_block = max(v_block, least)
    if 100 <= card.arch < 120 and qk_rest:
        rows = min(rows, 32)  # Triton is reported to miscompile two tcgen05 products into one accumulator

    while True:
        width = qk_main + qk_rest  # the columns that are loaded for each key
        if not (v_in_k and v_block == qk_main):
            width += v_block
        size = _shared_bytes(card, heads, rows, keys, qk_main + qk_rest, v_block, width, lookahead)
        if size <= card.shared_bytes:
            break
        if lookahead > 1:
            lookahead -= 1
        elif keys > 32:
            keys //= 2
        elif rows > 32:
            rows //= 2
        elif keys > 16:
            keys //= 2
        elif rows > 16:
            rows //= 2
        elif v_block > 128:
            v_block //= 2
        else:
            lookahead = 0  # then queries, keys and values take turns in the same memory
            break
    warps = 8 if rows * v_block > 8192 or (v_block > 256 and keys > 32) else 4
    # Four of the smallest programs fit a core's shared memory, and must then fit its registers too.
    is_small = card.arch and itemsize == 2 and rows == 16 and keys * width <= 2**14 and width <= 256 and not masked
    return Tiles(
        rows=rows,
        keys=keys,
        qk_main=qk_main,
        qk_rest=qk_rest,
        v_block=v_block,
        warps=warps,
        registers=128 if is_small else None,
        lookahead=lookahead,
        interior=rows >= 64,
        shared_bytes=size,
    )


def spread_evenly(card: Card, tiles: Tiles, programs: int) -> Tiles:
    """Narrow heads keep a core busy, so it matters that where four programs fit, some cores get four and others two.

    If three on each core are enough, they get so many registers that no fourth fits.
    """
    is_narrow = tiles.registers is not None and tiles.keys == 128 and tiles.qk_main == 64
    if card.arch == 90 and is_narrow and programs <= 3 * card.cores:
        return dataclasses.replace(tiles, registers=168, per_core=3)
    return tiles


def _shared_bytes(
    card: Card, heads: Heads, rows: int, keys: int, qk_width: int, v_block: int, width: int, lookahead: int
) -> int:
    """An upper estimate of what a program needs."""
    buffers = max(lookahead, 1)
    if card.arch >= 90 and rows >= 64:
        buffers = lookahead + 1  # asynchronous products read their block from shared memory, so it stays a round longer
    # Few rows convert fp8 in registers. Others may put the converted block back into shared memory.
    blocks = buffers
    if heads.fp8 and rows <= 32 and card.arch >= 89:
        blocks = ceil_div(buffers, 2)

    loop_bytes = heads.itemsize * (rows * qk_width + keys * (blocks * width + rows))
    if heads.masked:
        loop_bytes += heads.itemsize * keys * v_block + 4 * buffers * rows * keys
    result_bytes = 4 * rows * v_block
    return max(loop_bytes, result_bytes) + 2048


@functools.cache
def invariant_tiles(card: Card, rows: int, heads: Heads) -> Tiles:
    """Tiles whose block of keys, and whose products' rounding, do not depend on `rows`."""
    is_plain = heads.itemsize == 2 and not heads.fp8
    most_keys = 0
    if card.arch == 90 and is_plain and not heads.masked and (heads.qk_dim, heads.v_dim) in INVARIANT_HOPPER_DIMS:
        most_keys = hopper_keys(heads.v_dim)  # Hopper's kernel may take other calls of the same model
    keys = attention_tiles(card, 16, heads._replace(v_in_k=False), most_keys).keys

    # Up to 32 rows, NVIDIA's cards use one instruction for a product. Hopper's other one rounds 16-bit inputs alike.
    if not card.arch:
        most_rows = 16
    elif card.arch <= 90 and is_plain and heads.v_dim <= 256:
        most_rows = 128
    else:
        most_rows = 32
    rows = min(rows, most_rows)
    while (tiles := attention_tiles(card, rows, heads, keys)).keys != keys:
        rows //= 2
    return dataclasses.replace(tiles, interior=False)


def fresh_keys(tiles: Tiles) -> int:
    """Short tiles have few fresh keys. A small block for them saves registers, so that more programs fit a core."""
    return min(tiles.keys, tiles.rows) if tiles.rows <= 32 else tiles.keys


def resident_programs(card: Card, tiles: Tiles, planned: bool = False) -> int:
    """How many programs it takes to fill the card. Planned ones are uneven, so it takes as many as fit."""
    if tiles.per_core:
        per_core = tiles.per_core
    elif tiles.rows > 16:
        per_core = 8 // tiles.warps
    elif planned and tiles.registers:
        per_core = 4
    else:
        per_core = 3
    return card.cores * max(1, min(card.shared_bytes // tiles.shared_bytes, per_core))


def segments(keys: int) -> int:
    """Into how many segments batch-invariant attention cuts this many keys."""
    in_long_segments = max(keys - LONG_SEGMENTS_FROM, 0)
    return ceil_div(keys - in_long_segments, SHORT_SEGMENT) + ceil_div(in_long_segments, LONG_SEGMENT)


def key_splits(card: Card, tiles: Tiles, programs: int, keys: int, most: int) -> int:
    """As many splits as run at once, if each has enough keys, and no more than `most`."""
    at_once = resident_programs(card, tiles) // programs
    least_keys = MIN_SPLIT_KEYS
    if tiles.rows <= 16:
        least_keys = max(tiles.keys, MIN_SPLIT_KEYS // 2)
    splits = max(1, min(at_once, keys // least_keys, most, MAX_SPLITS))
    return splits if keys - keys // splits >= MERGE_COST_KEYS else 1


def _cover(dim: int) -> tuple[int, int]:
    """Two powers of two, each at least 16 or the second 0, that cover `dim` with little to spare."""
    whole = max(power_of_two(dim), 16)
    rest = max(power_of_two(dim - whole // 2), 16)
    return (whole // 2, rest) if rest < whole // 2 else (whole, 0)
