"""Chooses the products' tiles: pure functions of shapes and of the card's limits. Nothing is tuned at run time."""

import dataclasses
import functools
from typing import NamedTuple

from ..._runtime.card import Card
from ..._runtime.sizes import ceil_div, power_of_two
from ..kernels.specs import Tiles

CACHE_LINE_BYTES = 128
MOST_SPLIT_ROWS = 16
PREFETCH_BYTES = 2 << 20  # more slows the kernel that is still running


class Product(NamedTuple):
    rows: int
    inputs: int
    outputs: int
    is_gated: bool  # each output then has two rows of weights
    itemsize: int


def beats_library(product: Product) -> bool:
    """Whether our kernel is faster than cuBLAS with the norm and the gate as kernels of their own.

    The smaller the weight, the more the launches count that ours saves. The limits were measured on an H100.
    """
    if product.rows == 1:
        return True
    if product.itemsize != 2:
        return False
    weight_bytes = product.inputs * product.outputs * product.itemsize * (2 if product.is_gated else 1)
    if weight_bytes <= 16 << 20:
        return product.rows <= 256
    if weight_bytes <= 128 << 20:
        return product.rows <= 128
    return product.rows <= 64


@functools.lru_cache(maxsize=4096)
def linear_tiles(card: Card, product: Product) -> Tiles:
    if product.rows == 1:
        return one_row_tiles(card, product)
    if product.rows <= MOST_SPLIT_ROWS:
        return _split_tiles(card, product)
    return _tall_tiles(card, product)


def one_row_tiles(card: Card, product: Product) -> Tiles:
    """Thousands of small programs, in which each thread reads 16 bytes at a time."""
    inputs = min(power_of_two(product.inputs), 1024)
    warps = max(inputs // 256, 1)
    if card.interpreted:
        return Tiles(rows=1, outputs=64, inputs=inputs, warps=1, stages=1)
    if product.is_gated:
        return Tiles(rows=1, outputs=4, inputs=inputs, warps=warps, stages=1)
    return Tiles(rows=1, outputs=2, inputs=inputs, warps=warps, stages=4)


def _split_tiles(card: Card, product: Product) -> Tiles:
    """The fewest outputs that a tensor core takes, so that there are many programs. Their warps split the inputs."""
    outputs = 64 if card.interpreted else 16
    rows = max(power_of_two(product.rows), 8 if card.arch else 16)
    stages = 5 if ceil_div(product.outputs, outputs) <= 2 * card.cores else 3
    return _fitted(card, product, Tiles(rows, outputs, inputs=512, warps=4, stages=stages, splits=4))


def _tall_tiles(card: Card, product: Product) -> Tiles:
    """The rows are shared out until most cores have a program. One that has a core to itself reads further ahead."""
    blocks = ceil_div(product.outputs, 64)
    rows = min(power_of_two(product.rows), 64)
    while rows > 16 and blocks * ceil_div(product.rows, rows // 2) <= card.cores:
        rows //= 2
    stages = 8 if blocks * ceil_div(product.rows, rows) <= card.cores else 4
    return _fitted(card, product, Tiles(rows, outputs=64, inputs=128, warps=4, stages=stages))


def pair_sum_tiles(card: Card, k: int, inner: int) -> Tiles:
    """For the last product of a token's `k` experts, which one program reads side by side."""
    inputs = min(max(2048 // power_of_two(k), 16), power_of_two(inner))
    return Tiles(rows=1, outputs=64 if card.interpreted else 2, inputs=inputs, warps=4, stages=4)


def strip_tiles(card: Card, inputs: int, itemsize: int, is_interleaved: bool) -> Tiles:
    """For one row and a transposed weight, of which a program reads a strip that is one cache line wide."""
    outputs = CACHE_LINE_BYTES // itemsize
    if is_interleaved:
        outputs //= 2
    return Tiles(rows=1, outputs=outputs, inputs=min(max(power_of_two(inputs), 16), 64), warps=4, stages=5)


def strip_splits(card: Card, strips: int, blocks: int) -> int:
    """Into how many parts to cut a token's strips, of `blocks` of inputs each, so that every core has a few."""
    return max(min(ceil_div(4 * card.cores, strips), blocks // 2), 1)


def state_tiles(card: Card, heads: int, k_dim: int, v_dim: int) -> tuple[int, int]:
    """How many columns of a head's recurrent state a program takes, and its warps. `heads` counts those of all rows.

    Each program of a head repeats its convolution, so they are narrow only while the card would have idle cores.
    """
    column_elements = power_of_two(k_dim)
    block = min(power_of_two(v_dim), max(8192 // column_elements, 8))
    while block > 16 and not card.interpreted and heads * ceil_div(v_dim, block) < card.cores * 3 // 4:
        block //= 2
    return block, min(max(block * column_elements // 512, 1), 4)


def has_few_pairs(tokens: int, k: int, experts: int) -> bool:
    """Whether so few tokens share an expert that sorting them would cost more than it saves."""
    return tokens == 1 or 2 * tokens * k <= experts


def group_tiles(card: Card, product: Product) -> Tiles:
    """For the experts of sorted pairs. `rows` is how many an expert has on average."""
    rows = min(max(power_of_two(2 * product.rows), 16), 64)
    if product.itemsize == 4:
        inputs = 32  # fp32 products do not run on tensor cores, and keep their blocks in registers
    elif rows == 64:
        inputs = 64
    else:
        inputs = 128
    return _fitted(card, product, Tiles(rows, outputs=64, inputs=inputs, warps=4, stages=4))


def _fitted(card: Card, product: Product, tiles: Tiles) -> Tiles:
    """These tiles, or the nearest that fit the card's shared memory."""
    least_inputs = 16 * tiles.splits
    inputs = min(tiles.inputs, max(power_of_two(product.inputs), least_inputs))
    stages = tiles.stages
    height = tiles.rows + tiles.outputs * (2 if product.is_gated else 1)
    while stages * height * inputs * product.itemsize > card.shared_bytes - 1024:
        if stages > 3 or inputs == least_inputs:
            stages -= 1
        else:
            inputs //= 2
    return dataclasses.replace(tiles, inputs=inputs, stages=stages)
