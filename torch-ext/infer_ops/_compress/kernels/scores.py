"""Scores of keys. One program for each block of one head's keys, dense or paged."""

import triton
import triton.language as tl

from ..._attention.kernels.common import reach
from ..._attention.kernels.common.logits import soft_cap
from ..._attention.kernels.common.softmax import LOG2_E
from ..._kv.kernels.pages import Source, load_rows, locate, row_starts
from ..._kv.kernels.sequences import find_keys
from ..._runtime.kernels.specs import View

_INTEGERS = ["table_stride", "pages", "width"]
_POINTERS = ["page_table", "kv_starts", "kv_lens"]


@triton.jit
def _load(
    k: View,
    page_table: tl.tensor | None,
    table_stride: tl.tensor,
    pages: tl.tensor,
    kv_starts: tl.tensor | None,
    kv_lens: tl.tensor | None,
    width: tl.tensor,
    DTYPE: tl.constexpr,
    SPEC: tl.constexpr,
) -> tuple[tl.tensor, ...]:
    """The program's keys, zero where absent, and where they are."""
    FP8: tl.constexpr = SPEC.fp8
    blocks = tl.cdiv(width, SPEC.keys)
    head = tl.program_id(0) % SPEC.heads
    block = tl.program_id(0) // SPEC.heads % blocks
    sequence = tl.program_id(0) // SPEC.heads // blocks
    start, count = find_keys(sequence, None, kv_starts, kv_lens, width)
    key = block * SPEC.keys + tl.arange(0, SPEC.keys)
    present = (key >= start) & (key < start + count)
    table = None if page_table is None else page_table + sequence.to(tl.int64) * table_stride
    source = Source(sequence, start * 0, head, table, pages)
    page, offset, readable = locate(source, key, present, SPEC.page_size)
    starts = row_starts(k, page, offset, head)
    rows = load_rows(starts, readable, 0, SPEC.columns, SPEC.dim, SPEC.columns == SPEC.dim, FP8, DTYPE)
    return rows, present, sequence, head, block, key, start + count


@triton.jit(do_not_specialize=_INTEGERS, do_not_specialize_on_alignment=_POINTERS)
def geometry(
    out: tl.tensor,
    k: View,
    page_table: tl.tensor | None,
    table_stride: tl.tensor,
    pages: tl.tensor,
    kv_starts: tl.tensor | None,
    kv_lens: tl.tensor | None,
    width: tl.tensor,
    anchor: tl.tensor | None,  # [B, H, columns], of unit length
    SUM: tl.constexpr,
    SPEC: tl.constexpr,
) -> None:
    """Each key's norm, negated; with `anchor`, its cosine to that, negated; with `SUM`, a block's sum of unit keys."""
    rows, present, sequence, head, block, key, _ = _load(
        k, page_table, table_stride, pages, kv_starts, kv_lens, width, tl.float32, SPEC
    )
    row = sequence.to(tl.int64) * SPEC.heads + head
    column = tl.arange(0, SPEC.columns)
    norm = tl.sqrt(tl.sum(rows * rows, 1))
    if SUM:
        at = (row * tl.cdiv(width, SPEC.keys) + block) * SPEC.columns
        tl.store(out + at + column, tl.sum(rows * (1 / tl.maximum(norm, 1e-12))[:, None], 0))
    else:
        score = norm
        if anchor is not None:
            direction = tl.load(anchor + row * SPEC.columns + column)
            score = tl.sum(rows * direction[None, :], 1) / tl.maximum(norm, 1e-12)
        tl.store(out + row * width + key, tl.where(present, -score, float("-inf")), key < width)


@triton.jit(
    do_not_specialize=[*_INTEGERS, "tokens", "left", "right"], do_not_specialize_on_alignment=[*_POINTERS, "lse"]
)
def mass(
    out: tl.tensor,
    k: View,
    page_table: tl.tensor | None,
    table_stride: tl.tensor,
    pages: tl.tensor,
    kv_starts: tl.tensor | None,
    kv_lens: tl.tensor | None,
    width: tl.tensor,
    q: View,
    lse: tl.tensor,
    tokens: tl.tensor,
    left: tl.tensor,
    right: tl.tensor,
    scale: tl.tensor,
    softcap: tl.tensor,
    GROUP: tl.constexpr,
    CAPPED: tl.constexpr,
    UPCAST: tl.constexpr,
    SPEC: tl.constexpr,
) -> None:
    """Recomputes the weights of the queries that reach the block, as (token, head in group) pairs, and adds them up."""
    DTYPE: tl.constexpr = tl.float32 if UPCAST else q.base.dtype.element_ty
    ROWS: tl.constexpr = SPEC.keys
    rows, present, sequence, kv_head, block, key, end = _load(
        k, page_table, table_stride, pages, kv_starts, kv_lens, width, DTYPE, SPEC
    )
    prefix = end - tokens
    # The queries `first .. after - 1` see the block. Seen from a key, the reach is mirrored.
    first = tl.minimum(tl.maximum(reach.first_key(block * SPEC.keys - prefix, right), 0), tokens)
    block_end = tl.minimum(block * SPEC.keys + SPEC.keys - prefix, tokens - left)
    after = tl.maximum(reach.last_key(block_end, left), 0)
    after = tl.where(block * SPEC.keys < end, after, 0)
    sums = tl.zeros([ROWS, ROWS], tl.float32)
    for start in range(first * GROUP, after * GROUP, ROWS):
        pair = start + tl.arange(0, ROWS)
        token = pair // GROUP
        head = kv_head * GROUP + pair % GROUP
        starts = row_starts(q, sequence, token, head)
        valid = token < tokens
        queries = load_rows(starts, valid, 0, SPEC.columns, SPEC.dim, SPEC.columns == SPEC.dim, None, DTYPE)
        at = (sequence.to(tl.int64) * tokens + token) * (SPEC.heads * GROUP) + head
        row_lse = tl.load(lse + at, valid, float("-inf"))
        logits = tl.dot(rows, tl.trans(queries), input_precision="ieee") * scale
        if CAPPED:
            logits = soft_cap(logits, softcap)
        distance = key[:, None] - (prefix + token)[None, :]
        visible = reach.includes(distance, left, right) & (row_lse != float("-inf"))[None, :]
        sums += tl.where(visible, tl.exp2((logits - row_lse[None, :]) * LOG2_E), 0.0)
    at = (sequence.to(tl.int64) * SPEC.heads + kv_head) * width + key
    tl.store(out + at, tl.where(present, tl.sum(sums, 1), 0.0), key < width)
