"""Launches the padding kernel."""

import functools
from typing import Any

import torch

from .._padding import Move
from .._tuning import ceil_div, power_of_two
from . import runtime

MAX_UNSUMMED_ROWS = 2048
BLOCK_BYTES = 2**14


def move(call: Move) -> None:
    padded, packed, lengths = call.padded, call.packed, call.lengths
    batch, width, *rest = padded.shape
    features, token_num = rest[0] if rest else 1, packed.shape[0]
    (row_stride, token_stride, *_), packed_stride = padded.stride(), packed.stride(0)
    unit = 1 if (row_stride | token_stride | packed_stride) % 8 else 8
    kernel, tokens, columns, column_blocks = _blocks(features, padded.dtype)
    blocks = batch * (ceil_div(width, tokens) or 1) + (call.pack and (ceil_div(token_num, tokens) or 1))
    sums = lengths.clamp(0, width).cumsum(0, dtype=torch.int32) if batch > MAX_UNSUMMED_ROWS else None
    constants = features, unit, tokens, columns, call.left, call.pack, call.with_offsets
    alignment = padded.data_ptr() % 16 == 0, packed.data_ptr() % 16 == 0
    runtime.launch(
        kernel, blocks * column_blocks, padded.device, padded, packed, lengths, sums, call.ranks, call.indices,
        batch, width, token_num, row_stride // unit, token_stride // unit, packed_stride // unit, call.fill, *constants,
        variant=(padded.dtype, lengths.dtype, alignment, sums is None, call.ranks is None, constants),
    )  # fmt: skip


@functools.cache
def _blocks(features: int, dtype: torch.dtype) -> tuple[Any, int, int, int]:
    from .._device.rows.padding import move

    elements = min(BLOCK_BYTES // dtype.itemsize, 4096)
    columns = min(power_of_two(features), elements)
    return move, min(elements // columns, 1024), columns, max(ceil_div(features, columns), 1)
