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
    strides = *padded.stride()[:2], packed.stride(0)
    unit = 8 if (strides[0] | strides[1] | strides[2]) % 8 == 0 else 1
    kernel, tokens, columns, column_blocks = _blocks(features, padded.element_size())
    blocks = batch * max(ceil_div(width, tokens), 1) + call.pack * max(ceil_div(token_num, tokens), 1)
    sums = lengths.clamp(0, width).cumsum(0, dtype=torch.int32) if batch > MAX_UNSUMMED_ROWS else None
    constants = features, unit, tokens, columns, call.left, call.pack
    alignment = padded.data_ptr() % 16 == 0, packed.data_ptr() % 16 == 0
    variant = padded.dtype, lengths.dtype, alignment, sums is None, call.ranks is None, call.offsets is None, constants
    runtime.launch(
        kernel, blocks * column_blocks, padded.device, padded, packed, lengths, sums, call.ranks,
        call.batch_ids, call.positions, call.cu_seqlens, call.cu_again, call.offsets, call.last,
        batch, width, token_num, strides[0] // unit, strides[1] // unit, strides[2] // unit, call.fill, *constants,
        variant=variant,
    )  # fmt: skip


@functools.cache
def _blocks(features: int, itemsize: int) -> tuple[Any, int, int, int]:
    from .._device.rows.padding import move

    elements = min(BLOCK_BYTES // itemsize, 4096)
    columns = min(power_of_two(features), elements)
    return move, min(elements // columns, runtime.V.get("tokens", 1024)), columns, max(ceil_div(features, columns), 1)
