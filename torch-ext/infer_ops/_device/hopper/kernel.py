"""One warp feeds queries, keys and values through shared memory to two warpgroups, which do the arithmetic."""

from ..specs import View
from . import schedule, transfers
from .consumer import ROWS, consume
from .schedule import Work
from .transfers import Ring, Tiled
from .versions import Descriptor, fence_async_shared, gl, jit


@jit
def produce(
    work: Work, q_ring: Ring, k_ring: Ring, v_ring: Ring, q: Tiled, k: Tiled, v: Tiled, SPEC: gl.constexpr
) -> None:
    q_use, use = gl.to_tensor(0), gl.to_tensor(0)
    for turn in range(schedule.rounds(work)):
        item = schedule.item(work, turn, SPEC)
        if item.q_first < item.q_end:
            kv_head, end = item.head // SPEC.group, item.kv_start + item.keys
            for block in range(item.blocks):
                token = item.kv_start + (item.blocks - 1 - block) * SPEC.keys
                transfers.refill(k_ring, use + block, k, item.kv_outer, kv_head, token, end)
                if block == 0:
                    for half in gl.static_range(2):
                        first = item.q_first + half * ROWS
                        transfers.refill(q_ring, q_use + half, q, item.q_outer, item.head, first, item.q_end)
                transfers.refill(v_ring, use + block, v, item.kv_outer, kv_head, token, end)
            q_use, use = q_use + 2, use + item.blocks


@jit(
    do_not_specialize="q_outer k_outer v_outer out_outer lanes section_lanes slots batch tokens capacity right".split(),
    do_not_specialize_on_alignment="lse carry_lse sinks cu_seqlens_q cu_seqlens_k kv_starts kv_lens".split(),
)
def attend(
    q: Descriptor,
    k: Descriptor,
    v: Descriptor,
    out: Descriptor,
    q_outer: gl.tensor,
    k_outer: gl.tensor,
    v_outer: gl.tensor,
    out_outer: gl.tensor,
    wide_out: View | None,  # replaces `out`
    lse: gl.tensor | None,
    carry: View | None,
    carry_lse: gl.tensor | None,
    sinks: gl.tensor | None,
    scale: gl.tensor,  # positive, and times log2(e)
    lanes: gl.tensor,
    section_lanes: gl.tensor,
    slots: gl.tensor,
    batch: gl.tensor,
    tokens: gl.tensor,
    capacity: gl.tensor,
    right: gl.tensor,
    cu_seqlens_q: gl.tensor | None,
    cu_seqlens_k: gl.tensor | None,
    kv_starts: gl.tensor | None,
    kv_lens: gl.tensor | None,
    SPEC: gl.constexpr,
) -> None:
    """`q`, `k`, `v` and `out` are descriptors of the form that `transfers` explains."""
    work = Work(
        lanes, section_lanes, slots, batch, tokens, capacity, right, cu_seqlens_q, cu_seqlens_k, kv_starts, kv_lens
    )
    q_ring = transfers.make_ring(q, 2, 1)
    k_ring = transfers.make_ring(k, SPEC.stages, 2)
    v_ring = transfers.make_ring(v, SPEC.stages, 2)
    staging = transfers.allocate(out, 2)
    result = Tiled(out, out_outer)
    fence_async_shared()
    gl.warp_specialize(
        [
            (consume, (work, q_ring, k_ring, v_ring, staging, result, wide_out, lse,
                       carry, carry_lse, sinks, scale, 0, SPEC)),
            (consume, (work, q_ring, k_ring, v_ring, staging, result, wide_out, lse,
                       carry, carry_lse, sinks, scale, 1, SPEC)),
            (produce, (work, q_ring, k_ring, v_ring, Tiled(q, q_outer), Tiled(k, k_outer), Tiled(v, v_outer), SPEC)),
        ],
        [4, 1],
        [240, 24],
    )  # fmt: skip
