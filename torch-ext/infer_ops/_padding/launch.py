"""Launches the padding kernel."""

import functools
from typing import Any

import torch

from .._runtime import driver
from .._runtime.sizes import ceil_div, power_of_two
from .call import Move

MAX_UNSUMMED_ROWS = 2048
BLOCK_BYTES = 2**14


def move(call: Move) -> None:
    padded, packed, lengths, token_num = call.padded, call.packed, call.lengths, call.packed.shape[0]
    kernel, row_blocks, tokens, column_blocks, sizes, strides, constants = _layout(
        padded.shape, padded.stride(), packed.stride(0), padded.dtype, call.left, call.pack, call.with_offsets
    )
    blocks = row_blocks + (call.pack and (ceil_div(token_num, tokens) or 1))
    sums = lengths.clamp(0, sizes[1]).cumsum(0, dtype=torch.int32) if sizes[0] > MAX_UNSUMMED_ROWS else None
    alignment = padded.data_ptr() % 16 == 0, packed.data_ptr() % 16 == 0
    driver.launch(
        kernel, blocks * column_blocks, padded.device, padded, packed, lengths, sums, call.ranks, call.indices,
        *sizes, token_num, *strides, call.fill, *constants,
        variant=(padded.dtype, lengths.dtype, alignment, sums is None, call.ranks is None, constants),
    )  # fmt: skip


@functools.lru_cache(1024)
def _layout(
    shape: torch.Size, strides: tuple[int, ...], packed_stride: int, dtype: torch.dtype, *flags: bool
) -> tuple[Any, ...]:
    from .kernels.move import move

    batch, width, features = (*shape, 1)[:3]
    unit = 1 if (strides[0] | strides[1] | packed_stride) % 8 else 8
    elements = min(BLOCK_BYTES // dtype.itemsize, 4096)
    columns = min(power_of_two(features), elements)
    tokens, steps = min(elements // columns, 1024), tuple(step // unit for step in (*strides[:2], packed_stride))
    row_blocks, column_blocks = batch * (ceil_div(width, tokens) or 1), max(ceil_div(features, columns), 1)
    return move, row_blocks, tokens, column_blocks, (batch, width), steps, (features, unit, tokens, columns, *flags)
