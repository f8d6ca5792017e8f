"""Copies the kept keys and values out of a cache, or back to the front of a paged one."""

import triton
import triton.language as tl

from ..._kv.kernels.pages import Source, locate, row_starts
from ..._runtime.kernels.specs import View


@triton.jit
def _copy(source: tl.tensor, target: tl.tensor, read: tl.tensor, written: tl.tensor, DIM: tl.constexpr) -> None:
    column = tl.arange(0, triton.next_power_of_2(DIM))[None, :]
    rows = tl.load(source[:, None] + column, read[:, None] & (column < DIM), 0)
    tl.store(target[:, None] + column, rows, written[:, None] & (column < DIM))


@triton.jit(
    do_not_specialize=["table_stride", "pages", "keep"], do_not_specialize_on_alignment=["page_table", "positions"]
)
def compact(
    k: View,
    v: View,
    kept_k: View,
    kept_v: View,
    positions: tl.tensor,  # [B, H, keep], -1 past a head's length
    page_table: tl.tensor | None,
    table_stride: tl.tensor,
    pages: tl.tensor,
    keep: tl.tensor,
    HEADS: tl.constexpr,
    K_DIM: tl.constexpr,
    V_DIM: tl.constexpr,
    SLOTS: tl.constexpr,
    PAGE_SIZE: tl.constexpr,
    BACK: tl.constexpr,  # copy from `kept_k` and `kept_v` to the first slots of the cache
) -> None:
    """Runs from the end, since the keys that were scored last may still be in L2."""
    program = tl.num_programs(0) - 1 - tl.program_id(0)
    blocks = tl.cdiv(keep, SLOTS)
    head = program % HEADS
    sequence = program // HEADS // blocks
    slot = program // HEADS % blocks * SLOTS + tl.arange(0, SLOTS)
    position = tl.load(positions + (sequence.to(tl.int64) * HEADS + head) * keep + slot, slot < keep, -1)
    table = None if page_table is None else page_table + sequence.to(tl.int64) * table_stride
    source = Source(sequence, sequence * 0, head, table, pages)
    page, offset, present = locate(source, slot if BACK else position, position >= 0, PAGE_SIZE)
    k_rows = row_starts(k, page, offset, head)
    kept_k_rows = row_starts(kept_k, sequence, slot, head)
    v_rows = row_starts(v, page, offset, head)
    kept_v_rows = row_starts(kept_v, sequence, slot, head)
    if BACK:
        _copy(kept_k_rows, k_rows, present, present, K_DIM)
        _copy(kept_v_rows, v_rows, present, present, V_DIM)
    else:
        _copy(k_rows, kept_k_rows, present, slot < keep, K_DIM)
        _copy(v_rows, kept_v_rows, present, slot < keep, V_DIM)
