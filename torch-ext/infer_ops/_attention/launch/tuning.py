"""Chooses tiles and splits: pure functions of shapes and of the card's limits. Nothing is tuned at run time."""

import dataclasses
import functools
from typing import NamedTuple

from ..._runtime.card import Card
from ..._runtime.sizes import ceil_div, power_of_two
from ..kernels.specs import LONG_SEGMENT, LONG_SEGMENTS_FROM, SHORT_SEGMENT, Tiles

HOPPER_DIMS = (64, 64), (128, 128), (192, 128), (256, 256)  # of the keys and the values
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
    return 64 if v_dim == 256 else 128


@functools.cache
def attention_tiles(card: Card, rows: int, heads: Heads, most_keys: int = 0) -> Tiles:
    """The fastest tiles of at most `rows` rows that fit the card's shared memory. `most_keys` overrides the block."""
    qk_dim, v_dim, itemsize, fp8, masked, v_in_k = heads
    qk_main, qk_rest = _cover(qk_dim)
    v_block = max(power_of_two(v_dim), 16) if v_dim <= 512 else 256
    keys, lookahead = 64, 2
    # The accumulator must fit in registers, and fp32 products do not run on tensor cores.
    if itemsize == 4:
        rows, keys, lookahead = (min(rows, 32), 32, 1) if max(qk_main, v_block) <= 64 else (16, 16, 1)
    elif max(qk_main, v_block) > 256:
        rows = min(rows, 64 if card.arch == 90 else 32)
    elif rows <= 32:
        # Few rows wait on memory. Several small programs on a core hide that better than one with a deep pipeline.
        keys, lookahead = 4 * rows, 1 + fp8
    keys = most_keys or keys
    if 90 <= card.arch < 120 and rows >= 64 and min(qk_main, qk_rest or 64, v_block) < 64:
        # ptxas 12.8 miscompiles wgmma on blocks that take turns in one buffer with different swizzles, and tcgen05
        # describes its blocks alike. They have the same swizzle if they are equally wide, or all at least 64 columns.
        least = min(max(power_of_two(qk_dim), v_block), 64)
        qk_main, qk_rest, v_block = *_cover(ceil_div(qk_dim, least) * least), max(v_block, least)
    if 100 <= card.arch < 120 and qk_rest:
        rows = min(rows, 32)  # Triton is reported to miscompile two tcgen05 products into one accumulator

    while True:
        # Asynchronous products read their block from shared memory, so it stays there one round longer.
        buffers = max(1, lookahead + (card.arch >= 90 and rows >= 64))
        width = qk_main + qk_rest + (0 if v_in_k and v_block == qk_main else v_block)
        # Few rows convert fp8 in registers. Others may put the converted block back into shared memory.
        blocks = ceil_div(buffers, 2) if fp8 and rows <= 32 and card.arch >= 89 else buffers
        staged = rows * (qk_main + qk_rest) + keys * (blocks * width + rows + masked * v_block)
        size = max(itemsize * staged + masked * 4 * buffers * rows * keys, 4 * rows * v_block) + 2048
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
    is_small = card.arch and itemsize == 2 and rows == 16 and keys <= 64 and width <= 256 and not masked
    return Tiles(rows, keys, qk_main, qk_rest, v_block, warps, 128 if is_small else None, lookahead, rows >= 64, size)


@functools.cache
def invariant_tiles(card: Card, rows: int, heads: Heads) -> Tiles:
    """Tiles whose block of keys, and whose products' rounding, do not depend on `rows`."""
    is_plain = heads.itemsize == 2 and not heads.fp8
    like_hopper = card.arch == 90 and is_plain and not heads.masked and heads[:2] in HOPPER_DIMS
    keys = attention_tiles(card, 16, heads._replace(v_in_k=False), like_hopper * hopper_keys(heads.v_dim)).keys
    # Up to 32 rows, NVIDIA's cards use one instruction for a product. Hopper's other one rounds 16-bit inputs alike.
    rows = min(rows, 16 if not card.arch else 128 if card.arch <= 90 and is_plain and heads.v_dim <= 256 else 32)
    while (tiles := attention_tiles(card, rows, heads, keys)).keys != keys:
        rows //= 2
    return dataclasses.replace(tiles, interior=False)


def fresh_keys(tiles: Tiles) -> int:
    """Short tiles have few fresh keys. A small block for them saves registers, so that more programs fit a core."""
    return min(tiles.keys, 32) if tiles.rows <= 32 else tiles.keys


def resident_programs(card: Card, tiles: Tiles, planned: bool = False) -> int:
    """How many programs it takes to fill the card. Planned ones are uneven, so it takes as many as fit."""
    each = 8 // tiles.warps if tiles.rows > 16 else 4 if planned and tiles.registers else 3
    return card.cores * max(1, min(card.shared_bytes // tiles.shared_bytes, each))


def segments(keys: int) -> int:
    long = max(keys - LONG_SEGMENTS_FROM, 0)
    return ceil_div(keys - long, SHORT_SEGMENT) + ceil_div(long, LONG_SEGMENT)


def key_splits(card: Card, tiles: Tiles, programs: int, keys: int, most: int) -> int:
    """As many splits as run at once, if each has enough keys, and no more than `most`."""
    limits = resident_programs(card, tiles) // programs, keys // MIN_SPLIT_KEYS, most, MAX_SPLITS
    splits = max(1, min(limits))
    return splits if keys - keys // splits >= MERGE_COST_KEYS else 1


def _cover(dim: int) -> tuple[int, int]:
    """Two powers of two, each at least 16 or the second 0, that cover `dim` with little to spare."""
    whole = max(power_of_two(dim), 16)
    rest = max(power_of_two(dim - whole // 2), 16)
    return (whole // 2, rest) if rest < whole // 2 else (whole, 0)
