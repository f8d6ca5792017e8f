"""Chooses the products' tiles: pure functions of shapes and of the card's limits. Nothing is tuned at run time."""

import functools
from typing import NamedTuple

from ..._runtime.card import Card
from ..._runtime.sizes import ceil_div, power_of_two
from ..kernels.specs import Tiles

MOST_ROWS = 64
PREFETCH_BYTES = 16 << 20


class Product(NamedTuple):
    rows: int
    inputs: int
    outputs: int
    is_gated: bool  # each output then has two rows of weights
    itemsize: int


def beats_library(card: Card, product: Product) -> bool:
    """Whether our kernel is faster than cuBLAS with the norm and the gate as kernels of their own."""
    if product.rows == 1:
        return True
    return product.itemsize == 2 and product.rows <= MOST_ROWS


@functools.lru_cache(maxsize=4096)
def linear_tiles(card: Card, product: Product) -> Tiles:
    if product.rows == 1:
        return one_row_tiles(card, product)
    rows = min(max(power_of_two(product.rows), 16), 64)
    outputs = 64
    while outputs > 16 and ceil_div(product.outputs, outputs) < card.cores * 3 // 4:
        outputs //= 2
    return _fitted(card, product, rows, outputs, 128, 4)


def one_row_tiles(card: Card, product: Product) -> Tiles:
    inputs = min(power_of_two(product.inputs), 1024)
    if card.interpreted:
        return Tiles(1, 64, inputs, 1, 1)
    return Tiles(1, 2 if product.is_gated else 4, inputs, max(inputs // 256, 1), 2)


def pair_sum_tiles(card: Card, k: int, inner: int) -> Tiles:
    """For the last product of a token's `k` experts, which one program reads side by side."""
    inputs = min(max(2048 // power_of_two(k), 16), power_of_two(inner))
    return Tiles(1, 64 if card.interpreted else 2, inputs, 4, 2)


def has_few_pairs(tokens: int, k: int, experts: int) -> bool:
    """Whether so few tokens share an expert that sorting them would cost more than it saves."""
    return tokens == 1 or 2 * tokens * k <= experts


def group_tiles(card: Card, product: Product) -> Tiles:
    """For the experts of sorted pairs. `rows` is how many an expert has on average."""
    rows = min(max(power_of_two(2 * product.rows), 16), 64)
    return _fitted(card, product, rows, 64, 64 if rows == 64 else 128, 4)


def _fitted(card: Card, product: Product, rows: int, outputs: int, inputs: int, stages: int) -> Tiles:
    """These tiles, or the nearest that fit the card's shared memory."""
    if product.itemsize == 4:
        inputs = 32  # fp32 products do not run on tensor cores, and keep their blocks in registers
    inputs = min(inputs, max(power_of_two(product.inputs), 16))
    height = rows + outputs * (2 if product.is_gated else 1)
    while stages * height * inputs * product.itemsize > card.shared_bytes - 1024:
        if stages > 3 or inputs == 16:
            stages -= 1
        else:
            inputs //= 2
    return Tiles(rows, outputs, inputs, 4, stages)
