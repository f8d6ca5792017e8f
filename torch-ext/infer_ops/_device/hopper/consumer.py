"""A warpgroup that owns 64 rows of each tile. It issues QK of one block and PV of the last before it waits for either.

Blocks run from the diagonal backwards, so only the first one or two need a mask.
"""

from ..attention.softmax import FLOOR, LN_2, LOG2_E
from ..specs import View
from . import schedule, transfers
from .schedule import Item, Work
from .transfers import Ring, Tiled
from .versions import Buffer, gl, jit, mma, mma_wait, tma_store_wait

ROWS = gl.constexpr(64)


@jit
def _hide(scores: gl.tensor, visible: gl.tensor) -> gl.tensor:
    """`visible` counts the keys of this block that each row sees."""
    column = gl.arange(0, scores.shape[1], gl.SliceLayout(0, scores.type.layout))
    return gl.where(column[None, :] < visible[:, None], scores, float("-inf"))


@jit
def _pack(weights: gl.tensor, DTYPE: gl.constexpr) -> gl.tensor:
    """Rounds each pair into its first word. 16-bit values that cross a loop's back edge would be shuffled there."""
    ASM: gl.constexpr = "cvt.rn." + ("bf16x2" if DTYPE == gl.bfloat16 else "f16x2") + ".f32 $0, $3, $2; mov.b32 $1, 0;"
    return gl.inline_asm_elementwise(ASM, "=r,=r,r,r", [weights], gl.int32, is_pure=True, pack=2)


@jit
def _unpack(words: gl.tensor, DTYPE: gl.constexpr) -> gl.tensor:
    """Costs no instruction."""
    weights = gl.inline_asm_elementwise("mov.b32 $0, $1;", "=r,r,r", [words], DTYPE.value, is_pure=True, pack=2)
    return gl.convert_layout(weights, gl.DotOperandLayout(operand_index=0, parent=words.type.layout, k_width=2))


@jit
def _step(
    state: gl.tuple, q: Buffer, k_ring: Ring, v_ring: Ring, use: gl.tensor, scale: gl.tensor, visible: gl.tensor | None
) -> tuple[gl.tensor, ...]:
    acc, words, peak, total = state
    p = _unpack(words, q.dtype)
    unused = gl.zeros_like(words, dtype=gl.float32)
    qk = mma(q, transfers.acquire(k_ring, use).permute((1, 0)), unused, use_acc=False, is_async=True)
    pv = mma(p, transfers.acquire(v_ring, use - 1), acc, is_async=True)
    scores = mma_wait(1, deps=[qk])
    transfers.release(k_ring, use)
    if visible is not None:
        scores = _hide(scores, visible)
    new_peak = gl.maximum(peak, gl.max(scores, 1) * scale)
    weights = gl.exp2(scores * scale - new_peak[:, None])
    decay = gl.exp2(peak - new_peak)
    total = total * decay + gl.sum(weights, 1)
    # No product may stay in flight across the loop's back edge, or ptxas serialises them all.
    acc, p = mma_wait(0, deps=[pv, p])
    transfers.release(v_ring, use - 1)
    return acc * decay[:, None], _pack(weights, q.dtype), new_peak, total


@jit
def _addresses(view: View, item: Item, token: gl.tensor, V_DIM: gl.constexpr, MMA: gl.constexpr) -> gl.tensor:
    head = view.base + item.q_outer.to(gl.int64) * view.outer + item.head.to(gl.int64) * view.head
    return (head + token.to(gl.int64) * view.token)[:, None] + gl.arange(0, V_DIM, gl.SliceLayout(0, MMA))[None, :]


@jit
def consume(
    work: Work,
    q_ring: Ring,
    k_ring: Ring,
    v_ring: Ring,
    staging: Buffer,
    out: Tiled,
    wide_out: View | None,
    lse: gl.tensor | None,
    carry: View | None,
    carry_lse: gl.tensor | None,
    sinks: gl.tensor | None,
    scale: gl.tensor,
    HALF: gl.constexpr,
    SPEC: gl.constexpr,
) -> None:
    KEYS: gl.constexpr = SPEC.keys
    V_DIM: gl.constexpr = SPEC.v_dim
    MMA: gl.constexpr = gl.NVMMADistributedLayout([3, 0], warps_per_cta=[4, 1], instr_shape=[16, KEYS, 16])
    row = HALF * ROWS + gl.arange(0, ROWS, gl.SliceLayout(1, MMA))
    q_use, use = gl.to_tensor(HALF), gl.to_tensor(0)
    for turn in range(schedule.rounds(work)):
        item = schedule.item(work, turn, SPEC)
        if item.q_first < item.q_end:
            if SPEC.carry:
                # Fetched now, since it decides which rows of the carry are read at the end.
                own_token = item.q_first + row
                own_row = (item.q_outer * work.tokens + own_token) * SPEC.heads + item.head
                carried_level = gl.load(carry_lse + own_row, own_token < item.q_end, float("-inf"))
            q = transfers.acquire(q_ring, q_use)
            zeros = gl.zeros([ROWS, KEYS], gl.float32, MMA)
            qk = mma(q, transfers.acquire(k_ring, use).permute((1, 0)), zeros, use_acc=False, is_async=True)
            visible = gl.minimum(item.first_row_keys + row, item.keys) - (item.blocks - 1) * KEYS
            scores = mma_wait(0, deps=[qk])
            transfers.release(k_ring, use)
            scores = _hide(scores, visible)
            peak = gl.maximum(gl.max(scores, 1) * scale, FLOOR)
            weights = gl.exp2(scores * scale - peak[:, None])
            state = gl.zeros([ROWS, V_DIM], gl.float32, MMA), _pack(weights, q.dtype), peak, gl.sum(weights, 1)

            shared_blocks = gl.maximum(item.first_row_keys + HALF * ROWS, 0) // KEYS
            masked = gl.maximum(item.blocks - shared_blocks, 1)
            for block in range(1, masked):
                state = _step(state, q, k_ring, v_ring, use + block, scale, visible + block * KEYS)
            for later in range(use + masked, use + item.blocks):
                state = _step(state, q, k_ring, v_ring, later, scale, None)
            transfers.release(q_ring, q_use)
            q_use, use = q_use + 2, use + item.blocks

            acc, words, peak, total = state
            p = _unpack(words, q.dtype)
            pv = mma(p, transfers.acquire(v_ring, use - 1), acc, is_async=True)
            token, top, decay = item.q_first + row, peak, 1.0
            if SPEC.carry:
                is_carried = (carried_level != float("-inf"))[:, None]
                carried = gl.load(_addresses(carry, item, token, V_DIM, MMA), is_carried, 0.0)
                top = gl.maximum(top, carried_level * LOG2_E)
            if sinks is not None:
                sink = gl.load(sinks + item.head).to(gl.float32) * LOG2_E
                top = gl.maximum(top, sink)
            if SPEC.carry or sinks is not None:
                decay = gl.exp2(peak - top)
                total *= decay
            if SPEC.carry:
                carried_weight = gl.exp2(carried_level * LOG2_E - top)
                total += carried_weight
            if sinks is not None:
                total += gl.exp2(sink - top)
            divisor = gl.where(total == 0, 1.0, total)
            normaliser = decay / divisor
            if lse is not None:
                at = (item.q_outer * work.tokens + token) * SPEC.heads + item.head
                level = gl.where(total == 0, float("-inf"), (top + gl.log2(divisor)) * LN_2)
                gl.store(lse + at, level, token < item.q_end)
            acc, p = mma_wait(0, deps=[pv, p])
            transfers.release(v_ring, use - 1)
            result = acc * normaliser[:, None]
            if SPEC.carry:
                result += carried * (carried_weight / divisor)[:, None]
            if SPEC.wide:
                gl.store(_addresses(wide_out, item, token, V_DIM, MMA), result, (token < item.q_end)[:, None])
            else:
                first, narrow = item.q_first + HALF * ROWS, result.to(q.dtype)
                transfers.write(staging.index(HALF), narrow, out, item.q_outer, item.head, first, item.q_end)
    tma_store_wait(0)
