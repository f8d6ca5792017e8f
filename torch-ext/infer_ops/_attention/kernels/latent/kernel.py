"""Attention over latent KV (MLA): keys of 512 + 64 columns, whose first 512 are also the values.

A tile's sums fill the registers of two warpgroups, and a third copies the keys. Tiles, splits and their results are
those of the portable kernel.
"""

from ...._kv.kernels.pages import Source
from ...._kv.kernels.sequences import find_keys
from ...._runtime.kernels.specs import View
from ..balance import find_tile
from ..common import reach
from ..common.softmax import LOG2_E
from ..hopper import gather, rings
from ..hopper.blocks import ROWS
from ..hopper.versions import fence_async_shared, gl, jit
from .consumer import Results, Scoring, consume
from .producer import produce
from .work import HALF, KEYS, REST, Shared, Work

STAGES = gl.constexpr(2)  # beside the queries, they fill the shared memory
REGISTERS = gl.constexpr(216)  # for each thread of a consumer; the producer gets the rest

_INTEGERS = ["splits", "batch", "tokens", "capacity", "table_stride", "pages", "left", "right"]
_POINTERS = ["lse", "cu_seqlens_q", "cu_seqlens_k", "kv_starts", "kv_lens", "page_table"]


@jit
def _allocate(DTYPE: gl.constexpr) -> Shared:
    PLAIN: gl.constexpr = gl.SwizzledSharedLayout(1, 1, 1, [0])
    return Shared(
        q_halves=rings.allocate(DTYPE, 2, ROWS, HALF),
        q_rest=rings.allocate(DTYPE, 1, ROWS, REST),
        keys=rings.make(rings.allocate(DTYPE, 2 * STAGES, KEYS, HALF), STAGES, gather.THREADS, 2),
        key_rests=rings.allocate(DTYPE, STAGES, KEYS, REST),
        weights=rings.make(rings.allocate(DTYPE, 1, ROWS, KEYS), 1, 1, 1),
        peak=gl.allocate_shared_memory(gl.float32, [ROWS], PLAIN),
        total=gl.allocate_shared_memory(gl.float32, [ROWS], PLAIN),
    )


@jit(do_not_specialize=_INTEGERS, do_not_specialize_on_alignment=_POINTERS)
def attend(
    q: View,
    out: View,
    k: View,
    fresh: View | None,
    lse: gl.tensor | None,
    split_out: gl.tensor,
    split_lse: gl.tensor,
    splits: gl.tensor,
    plan: gl.tensor | None,
    batch: gl.tensor,
    tokens: gl.tensor,
    capacity: gl.tensor,
    cu_seqlens_q: gl.tensor | None,
    cu_seqlens_k: gl.tensor | None,
    kv_starts: gl.tensor | None,
    kv_lens: gl.tensor | None,
    page_table: gl.tensor | None,
    table_stride: gl.tensor,
    pages: gl.tensor,
    left: gl.tensor,
    right: gl.tensor,
    scale: gl.tensor,
    HEADS: gl.constexpr,  # all on one KV head
    PAGE_SIZE: gl.constexpr,
    CLEAR_PADDING: gl.constexpr,
    INVARIANT: gl.constexpr,
) -> None:
    # Gluon has no names for these two steps of a dependent launch.
    if plan is not None:
        gl.inline_asm_elementwise("griddepcontrol.wait; // $0", "=r", [], gl.int32, False, 1)
    gl.inline_asm_elementwise("griddepcontrol.launch_dependents; // $0", "=r", [], gl.int32, False, 1)
    program = gl.program_id(0)
    slots = gl.num_programs(0) // splits
    slot = slots - 1 - program // splits
    sequence, q_start, q_count, tile, split, splits = find_tile(
        slot, slots, program % splits, splits, plan, cu_seqlens_q, batch, tokens, HEADS, ROWS, True
    )
    is_real = (sequence >= 0) & (sequence < batch)
    if (tile * ROWS >= q_count * HEADS) | ~(is_real | CLEAR_PADDING):
        return
    sequence = gl.where(is_real, sequence, 0)
    q_outer = sequence if cu_seqlens_q is None else sequence * 0
    kv_start, cached = find_keys(sequence, cu_seqlens_k, kv_starts, kv_lens, capacity)

    first_row = tile * ROWS
    prefix = cached - q_count if fresh is None else cached
    low = gl.maximum(reach.first_key(prefix + first_row // HEADS, left), 0)
    high = reach.last_key(prefix + (first_row + ROWS - 1) // HEADS, right) + 1
    high = gl.where(is_real, gl.minimum(high, prefix + q_count), 0)
    work = Work(q_outer, q_start, first_row, q_count * HEADS, prefix, cached, low, high, split, splits)
    table = None if page_table is None else page_table + sequence.to(gl.int64) * table_stride
    source = Source(sequence, kv_start, sequence * 0, table, pages)
    scoring = Scoring(scale * LOG2_E, left, right)

    flat_row = (q_outer * tokens + q_start).to(gl.int64) * HEADS + first_row
    if plan is None:
        results = Results(lse, flat_row, split_out, split_lse, flat_row * splits + split, splits)
    else:
        results = Results(lse, flat_row, split_out, split_lse, slot.to(gl.int64) * ROWS, gl.to_tensor(1))

    shared = _allocate(q.base.dtype.element_ty)
    fence_async_shared()
    gl.warp_specialize(
        [
            (consume, (work, shared, scoring, out, results, 0, HEADS, INVARIANT)),
            (consume, (work, shared, scoring, out, results, 1, HEADS, INVARIANT)),
            (produce, (work, shared, q, k, fresh, source, HEADS, PAGE_SIZE, INVARIANT)),
        ],
        [4, 4],
        [REGISTERS, 504 - 2 * REGISTERS],
    )
