"""Moves tokens between a padded batch and a packed one."""

import triton
import triton.language as tl

SUM_BLOCK = tl.constexpr(512)


@triton.jit
def _length(lengths: tl.tensor, row: tl.tensor, wanted: tl.tensor, width: tl.tensor) -> tl.tensor:
    return tl.minimum(tl.maximum(tl.load(lengths + row, wanted, 0), 0), width).to(tl.int32)


@triton.jit
def _tokens_before(row: tl.tensor, lengths: tl.tensor, sums: tl.tensor | None, width: tl.tensor) -> tl.tensor:
    """Each program adds the lengths up for itself, which saves a launch. Large batches come with their `sums`."""
    if sums is None:
        parts = tl.zeros([SUM_BLOCK], tl.int32)
        for first in range(0, row, SUM_BLOCK):
            earlier = first + tl.arange(0, SUM_BLOCK)
            parts += _length(lengths, earlier, earlier < row, width)
        total = tl.sum(parts)
    else:
        total = tl.load(sums + row - 1, row > 0, 0)
    return total


# The `variant` in launch.py relies on these lists, and on the integers' annotations.
@triton.jit(
    do_not_specialize=["batch", "width", "token_num", "row_stride", "token_stride", "packed_stride", "fill"],
    do_not_specialize_on_alignment=["lengths", "sums", "ranks", "indices"],
)
def move(
    padded: tl.tensor,
    packed: tl.tensor,
    lengths: tl.tensor,
    sums: tl.tensor | None,  # the running sum of the lengths
    ranks: tl.tensor | None,  # [B, S]; a real token's position plus 1, and 0 for padding
    indices: tl.tensor | None,  # as `Move` explains
    batch: tl.int32,
    width: tl.int32,
    token_num: tl.int32,
    row_stride: tl.int64,  # strides count UNITs of elements
    token_stride: tl.int64,
    packed_stride: tl.int64,
    fill: tl.int64,
    FEATURES: tl.constexpr,
    UNIT: tl.constexpr,
    TOKENS: tl.constexpr,
    COLUMNS: tl.constexpr,
    LEFT: tl.constexpr,
    PACK: tl.constexpr,
    OFFSETS: tl.constexpr,
) -> None:
    """One program for each block of a row. To pack, one more row, of `token_num` tokens, fills the unused tail."""
    COLUMN_BLOCKS: tl.constexpr = max((FEATURES + COLUMNS - 1) // COLUMNS, 1)
    column_block = tl.program_id(0) % COLUMN_BLOCKS
    block = tl.program_id(0) // COLUMN_BLOCKS
    blocks_per_row = tl.maximum(tl.cdiv(width, TOKENS), 1)
    row = tl.minimum(block // blocks_per_row, batch)
    block -= row * blocks_per_row
    length = _length(lengths, row, row < batch, width)
    if PACK and ranks is None:
        # A block of nothing but padding has no work. A row's first block always stores the row's indices.
        first = block * TOKENS
        if LEFT:
            first -= width - length
        if (block > 0) & (row < batch) & ((first >= length) | (first + TOKENS <= 0)):
            return

    token = block * TOKENS + tl.arange(0, TOKENS)
    position = token  # among the row's real tokens
    if LEFT:
        position = token - (width - length)
    if ranks is not None:
        position = tl.load(ranks + row.to(tl.int64) * width + token, (row < batch) & (token < width), 0) - 1
    real = (position >= 0) & (position < length)
    column = column_block * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    padded_offset = (row.to(tl.int64) * row_stride + token.to(tl.int64) * token_stride) * UNIT
    padded_at = padded + padded_offset[:, None] + column
    if PACK:  # before the sum, so that the two wait for memory together
        data = tl.load(padded_at, real[:, None] & (column < FEATURES))

    start = _tokens_before(row, lengths, sums, width)
    real &= start + position < token_num
    place = tl.where(row < batch, start + position, token)  # in the packed batch
    packed_at = packed + (place.to(tl.int64) * packed_stride * UNIT)[:, None] + column
    if not PACK:
        data = tl.load(packed_at, real[:, None] & (column < FEATURES))
    data = tl.where(real[:, None], data, tl.cast(fill, data.dtype))

    if PACK:
        written = real | ((row == batch) & (token >= start) & (token < token_num))
        tl.store(packed_at, data, written[:, None] & (column < FEATURES))
        if column_block == 0:
            cu_seqlens = indices + token_num
            by_row = cu_seqlens + batch + 1  # each row's offset, or its last index
            tl.store(indices + place, tl.where(real, row, -1), written)
            if not OFFSETS:
                tl.store(by_row + batch + place, tl.where(real, position, 0), written)
            if block == 0:
                tl.store(cu_seqlens + row, start)
                if OFFSETS:
                    tl.store(by_row + row, row * width - start, row < batch)
                    tl.store(by_row + batch + row, start)
                else:
                    end = start + length
                    tl.store(by_row + row, tl.where((length > 0) & (end <= token_num), end - 1, -1), row < batch)
    else:
        tl.store(padded_at, data, (token < width)[:, None] & (column < FEATURES))
