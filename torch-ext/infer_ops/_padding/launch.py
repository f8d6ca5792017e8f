"""Launches the padding kernel."""

import functools
from dataclasses import dataclass
from typing import Any

import torch

from .._runtime import driver
from .._runtime.sizes import ceil_div, power_of_two
from .call import Move

MAX_UNSUMMED_ROWS = 2048  # up to here, each program adds up the earlier rows' lengths for itself
BLOCK_BYTES = 2**14
MAX_BLOCK_ELEMENTS = 4096
MAX_BLOCK_TOKENS = 1024


@dataclass(frozen=True, slots=True)
class _Plan:
    """All of a launch that follows from shapes and strides. A block is the part of a row that one program moves."""

    kernel: Any
    batch: int
    width: int
    features: int
    unit: int  # the strides count this many elements, which tells the compiler how they are aligned
    row_stride: int
    token_stride: int
    packed_stride: int
    block_tokens: int
    block_columns: int
    token_blocks: int  # of all rows together
    column_blocks: int


def move(call: Move) -> None:
    padded = call.padded
    packed = call.packed
    dtype = padded.dtype
    token_num = packed.shape[0]
    plan = _plan(padded.shape, padded.stride(), packed.stride(0), dtype)
    token_blocks = plan.token_blocks
    if call.pack:  # further programs fill the tail, and one of them stores the total length
        token_blocks += ceil_div(token_num, plan.block_tokens) or 1
    sums = None
    if plan.batch > MAX_UNSUMMED_ROWS:
        sums = call.lengths.clamp(0, plan.width).cumsum(0, dtype=torch.int32)

    # All that Triton compiles the kernel for. Its signature fixes the integers' types, and turns off specialisation on
    # their values and on the alignment of the other tensors. `sums`, `ranks` and `indices` are always int32.
    variant = (
        dtype,  # of `packed` too
        call.lengths.dtype,
        padded.data_ptr() % 16 == 0,
        packed.data_ptr() % 16 == 0,
        sums is None,
        call.ranks is None,
        plan.features,  # with the dtype, this decides TOKENS and COLUMNS
        plan.unit,
        call.left,
        call.pack,  # and so whether there are `indices`
        call.with_offsets,
    )
    driver.launch(
        plan.kernel,
        token_blocks * plan.column_blocks,
        padded.device,
        variant=variant,
        padded=padded,
        packed=packed,
        lengths=call.lengths,
        sums=sums,
        ranks=call.ranks,
        indices=call.indices,
        batch=plan.batch,
        width=plan.width,
        token_num=token_num,
        row_stride=plan.row_stride,
        token_stride=plan.token_stride,
        packed_stride=plan.packed_stride,
        fill=call.fill,
        FEATURES=plan.features,
        UNIT=plan.unit,
        TOKENS=plan.block_tokens,
        COLUMNS=plan.block_columns,
        LEFT=call.left,
        PACK=call.pack,
        OFFSETS=call.with_offsets,
    )


@functools.lru_cache(1024)
def _plan(shape: torch.Size, strides: tuple[int, ...], packed_stride: int, dtype: torch.dtype) -> _Plan:
    from .kernels.move import move

    batch, width = shape[:2]
    features = shape[2] if len(shape) == 3 else 1
    row_stride, token_stride = strides[:2]
    is_aligned = row_stride % 8 == 0 and token_stride % 8 == 0 and packed_stride % 8 == 0
    unit = 8 if is_aligned else 1
    block_elements = min(BLOCK_BYTES // dtype.itemsize, MAX_BLOCK_ELEMENTS)
    block_columns = min(power_of_two(features), block_elements)
    block_tokens = min(block_elements // block_columns, MAX_BLOCK_TOKENS)
    return _Plan(
        kernel=move,
        batch=batch,
        width=width,
        features=features,
        unit=unit,
        row_stride=row_stride // unit,
        token_stride=token_stride // unit,
        packed_stride=packed_stride // unit,
        block_tokens=block_tokens,
        block_columns=block_columns,
        token_blocks=batch * max(ceil_div(width, block_tokens), 1),
        column_blocks=max(ceil_div(features, block_columns), 1),
    )
