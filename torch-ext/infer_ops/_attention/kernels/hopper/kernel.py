"""A producer feeds queries, keys and values through shared memory to the warpgroups that do the arithmetic."""

from ...._runtime.kernels.specs import View
from ..common.softmax import LOG2_E
from . import gather, rings
from .blocks import ROWS
from .consumer import Extras, Staged, consume
from .gather import Pages
from .producer import produce
from .schedule import Work
from .transfers import Tiled
from .versions import Descriptor, fence_async_shared, gl, jit

_INTEGERS = [
    "q_outer",
    "k_outer",
    "v_outer",
    "out_outer",
    "table_stride",
    "pages",
    "lanes",
    "section_lanes",
    "slots",
    "sequence_slots",
    "batch",
    "tokens",
    "capacity",
    "left",
    "right",
    "least_queries",
    "slopes_stride",
    "list_width",
]
_POINTERS = [
    "page_table",
    "lse",
    "carry_lse",
    "sinks",
    "alibi_slopes",
    "key_ranges",
    "cu_seqlens_q",
    "cu_seqlens_k",
    "kv_starts",
    "kv_lens",
]


@jit(do_not_specialize=_INTEGERS, do_not_specialize_on_alignment=_POINTERS)
def attend(
    q: Descriptor,
    k: Descriptor | View,  # views if they are gathered
    v: Descriptor | View,
    out: Descriptor | View,  # a view if it is not staged
    q_outer: gl.tensor,
    k_outer: gl.tensor,
    v_outer: gl.tensor,
    out_outer: gl.tensor,
    fresh_k: View | None,
    fresh_v: View | None,
    page_table: gl.tensor | None,
    table_stride: gl.tensor,
    pages: gl.tensor,
    lse: gl.tensor | None,
    carry: View | None,
    carry_lse: gl.tensor | None,
    sinks: gl.tensor | None,
    alibi_slopes: gl.tensor | None,
    slopes_stride: gl.tensor,
    key_ranges: gl.tensor | None,
    lists: gl.tensor | None,  # see survey.py
    list_bits: gl.tensor | None,
    list_width: gl.tensor,
    scale: gl.tensor,  # positive; under a soft cap it is the cap, and follows the tanh
    tanh_scale: gl.tensor,  # the scale over the cap, or if invariant, the scale itself
    lanes: gl.tensor,
    section_lanes: gl.tensor,
    slots: gl.tensor,
    sequence_slots: gl.tensor,
    batch: gl.tensor,
    tokens: gl.tensor,
    capacity: gl.tensor,
    left: gl.tensor,
    right: gl.tensor,
    least_queries: gl.tensor,
    cu_seqlens_q: gl.tensor | None,
    cu_seqlens_k: gl.tensor | None,
    kv_starts: gl.tensor | None,
    kv_lens: gl.tensor | None,
    SPEC: gl.constexpr,
) -> None:
    """Descriptors have the form that `transfers` explains."""
    PANELS: gl.constexpr = SPEC.qk_dim // SPEC.panel
    WRITERS: gl.constexpr = gather.THREADS if SPEC.gather else 1
    CONSUMERS: gl.constexpr = SPEC.consumers
    STAGES: gl.constexpr = SPEC.stages
    work = Work(
        lanes=lanes,
        section_lanes=section_lanes,
        slots=slots,
        sequence_slots=sequence_slots,
        batch=batch,
        tokens=tokens,
        capacity=capacity,
        left=left,
        right=right,
        least_queries=least_queries,
        cu_seqlens_q=cu_seqlens_q,
        cu_seqlens_k=cu_seqlens_k,
        kv_starts=kv_starts,
        kv_lens=kv_lens,
        key_ranges=key_ranges,
        lists=lists,
        list_bits=list_bits,
        list_width=list_width,
    )
    q_ring = rings.make(rings.allocate(q.dtype, CONSUMERS * PANELS, ROWS, SPEC.panel), CONSUMERS, 1, 1)
    k_ring = rings.make(rings.allocate(q.dtype, STAGES * PANELS, SPEC.keys, SPEC.panel), STAGES, WRITERS, CONSUMERS)
    v_ring = rings.make(rings.allocate(q.dtype, STAGES, SPEC.keys, SPEC.v_dim), STAGES, WRITERS, CONSUMERS)
    if SPEC.staged:
        result = Staged(Tiled(out, out_outer), rings.allocate(q.dtype, CONSUMERS, ROWS, SPEC.v_dim))
    else:
        result = out
    if SPEC.gather:
        inputs = (Tiled(q, q_outer), k, v)
    else:
        inputs = (Tiled(q, q_outer), Tiled(k, k_outer), Tiled(v, v_outer))
    extras = Extras(scale * LOG2_E, tanh_scale, lse, carry_lse, sinks, alibi_slopes, slopes_stride)
    table = Pages(page_table, table_stride, pages)
    fence_async_shared()
    # After the partitions come the warps, then the registers, of each but the first.
    if CONSUMERS == 2:
        gl.warp_specialize(
            [
                (consume, (work, q_ring, k_ring, v_ring, result, carry, extras, 0, SPEC)),
                (consume, (work, q_ring, k_ring, v_ring, result, carry, extras, 1, SPEC)),
                (produce, (work, q_ring, k_ring, v_ring, inputs, fresh_k, fresh_v, table, SPEC)),
            ],
            [4, 4 if SPEC.gather else 1],
            [SPEC.registers, 504 - 2 * SPEC.registers],
        )
    else:
        gl.warp_specialize(
            [
                (consume, (work, q_ring, k_ring, v_ring, result, carry, extras, 0, SPEC)),
                (consume, (work, q_ring, k_ring, v_ring, result, carry, extras, 1, SPEC)),
                (consume, (work, q_ring, k_ring, v_ring, result, carry, extras, 2, SPEC)),
                (produce, (work, q_ring, k_ring, v_ring, inputs, fresh_k, fresh_v, table, SPEC)),
            ],
            [4, 4, 1],
            [160, 160, 32],
        )
