"""Folds one block of keys into a consumer's softmax state. QK of a block and PV of the last are in flight together."""

from typing import Any, NamedTuple

from ..common import segments
from ..common.logits import tanh
from ..common.softmax import FLOOR, LOG2_E, invariant_total
from . import rings
from .rings import Ring
from .versions import constexpr_function, gl, jit, mma, mma_wait

ROWS = gl.constexpr(64)


class Operands(NamedTuple):
    """What the products of one item need."""

    q_ring: Any
    q_stage: Any
    k_ring: Any
    v_ring: Any
    scale: Any
    tanh_scale: Any
    slope: Any  # of ALiBi, over `scale`
    position: Any  # of each row


@constexpr_function
def layout(columns: int) -> gl.NVMMADistributedLayout:
    """Of a warpgroup's product."""
    return gl.NVMMADistributedLayout([3, 0], warps_per_cta=[4, 1], instr_shape=[16, columns, 16])


@jit
def _pack(weights: gl.tensor, DTYPE: gl.constexpr) -> gl.tensor:
    """Rounds each pair into its first word. 16-bit values that cross a loop's back edge would be shuffled there."""
    PAIR: gl.constexpr = "bf16x2" if DTYPE == gl.bfloat16 else "f16x2"
    ASM: gl.constexpr = "cvt.rn." + PAIR + ".f32 $0, $3, $2; mov.b32 $1, 0;"
    return gl.inline_asm_elementwise(ASM, "=r,=r,r,r", [weights], gl.int32, is_pure=True, pack=2)


@jit
def _start_scores(operands: Operands, use: gl.tensor) -> gl.tensor:
    q_ring, q_stage, k_ring, _, _, _, _, _ = operands
    KEYS: gl.constexpr = k_ring.buffers.shape[1]
    stage = rings.acquire(k_ring, use)
    product = gl.zeros([ROWS, KEYS], gl.float32, layout(KEYS))
    for index in gl.static_range(k_ring.buffers.shape[0] // k_ring.full.shape[0]):
        q = rings.panel(q_ring, q_stage, index)
        k = rings.panel(k_ring, stage, index)
        product = mma(q, k.permute((1, 0)), product, use_acc=index > 0, is_async=True)
    return product


@jit
def start_values(v_ring: Ring, use: gl.tensor, acc: gl.tensor, words: gl.tensor) -> tuple[gl.tensor, gl.tensor]:
    """The product, and its operand, which must be kept alive until it is done. Unpacking costs no instruction."""
    DTYPE: gl.constexpr = v_ring.buffers.dtype
    weights = gl.inline_asm_elementwise("mov.b32 $0, $1;", "=r,r,r", [words], DTYPE.value, is_pure=True, pack=2)
    operand = gl.convert_layout(weights, gl.DotOperandLayout(0, acc.type.layout, k_width=2), assert_trivial=True)
    return mma(operand, v_ring.buffers.index(rings.acquire(v_ring, use)), acc, is_async=True), operand


@jit
def _to_logits(
    scores: gl.tensor, operands: Operands, stop: gl.tensor, edge: gl.tuple | None, SPEC: gl.constexpr
) -> gl.tensor:
    """Without an `edge`, each row sees the whole block.

    With lists, the edge is the rows' words of bits. Otherwise it is where their keys end in the block, and start.
    """
    # This is `soft_cap` without its last product. Scores are scaled late, in the fused multiply-add before the
    # exponential, and the cap takes the place of the scale there.
    if SPEC.softcap and SPEC.invariant:
        # Rounded as in the portable kernel.
        scores = tanh(scores * (operands.tanh_scale * LOG2_E) * (1 / operands.scale))
    elif SPEC.softcap:
        scores = tanh(scores * operands.tanh_scale)
    column = gl.arange(0, scores.shape[1], gl.SliceLayout(0, scores.type.layout))[None, :]
    # Only these bits differ between threads. The rest of a column is a constant, which takes no register.
    thread_bits = column & 6
    fixed_bits = column & ~6
    if SPEC.alibi:
        ahead = (stop - scores.shape[1] - operands.position)[:, None] + thread_bits
        scores -= operands.slope * gl.abs(ahead.to(gl.float32) + fixed_bits.to(gl.float32))
    if edge is not None:
        if SPEC.list_lanes:
            word = edge[0][:, None] >> thread_bits
            for index in gl.static_range(1, len(edge)):
                word = gl.where(fixed_bits >= 32 * index, edge[index][:, None] >> thread_bits, word)
            visible = (word & (1 << (fixed_bits & 31))) != 0
        else:
            end, first = edge
            visible = fixed_bits < end[:, None] - thread_bits
            if SPEC.window:
                visible &= fixed_bits >= first[:, None] - thread_bits
        scores = gl.where(visible, scores, float("-inf"))
    return scores


@jit
def for_values(rows: gl.tensor, acc: gl.tensor) -> gl.tensor:
    """One number for each row, as a column beside `acc`."""
    return gl.convert_layout(rows, gl.SliceLayout(1, acc.type.layout), assert_trivial=True)[:, None]


@constexpr_function
def _rescaling(count: int) -> str:
    """PTX for a thread's `count` results, sums and factors. Its sums alternate in pairs between two rows."""
    upper = f"${2 * count}"
    lower = f"${2 * count + 2}"
    copies = "".join(f"mov.b32 ${i}, ${count + i};" for i in range(count))
    products = "".join(f"mul.f32 ${i}, ${i}, ${2 * count + i};" for i in range(count))
    test = f"setp.eq.f32 p, {upper}, 1.0; setp.eq.and.f32 p, {lower}, 1.0, p; vote.sync.all.pred p, p, -1;"
    return f"{{ .reg .pred p; {copies} {test} @p bra.uni DONE; {products} DONE: }}"


@constexpr_function
def _constraints(count: int) -> str:
    return ",".join(["=f"] * count + ["f"] * (2 * count))


@jit
def _rescale(acc: gl.tensor, decay: gl.tensor) -> gl.tensor:
    """`acc * decay`. A warp skips it if none of its rows has a new maximum, as is usual in a long sequence."""
    COUNT: gl.constexpr = acc.shape[1] // 2
    operands = [acc, for_values(decay, acc)]
    return gl.inline_asm_elementwise(_rescaling(COUNT), _constraints(COUNT), operands, gl.float32, True, COUNT)


@jit
def _total(weights: gl.tensor, SPEC: gl.constexpr) -> gl.tensor:
    return invariant_total(weights) if SPEC.invariant else gl.sum(weights, 1)


@jit
def first_step(operands: Operands, use: gl.tensor, stop: gl.tensor, edge: gl.tuple, SPEC: gl.constexpr) -> gl.tuple:
    V_DIM: gl.constexpr = SPEC.v_dim
    scores = mma_wait(0, deps=[_start_scores(operands, use)])
    rings.release(operands.k_ring, use)
    scores = _to_logits(scores, operands, stop, edge, SPEC)
    peak = gl.maximum(gl.max(scores, 1) * operands.scale, FLOOR)
    weights = gl.exp2(scores * operands.scale - peak[:, None])
    acc = gl.zeros([ROWS, V_DIM], gl.float32, layout(V_DIM))
    return acc, _pack(weights, operands.v_ring.buffers.dtype), peak, _total(weights, SPEC)


@jit
def fold(folded: gl.tuple, acc: gl.tensor, peak: gl.tensor, total: gl.tensor) -> gl.tuple:
    """Adds a segment to the sums, the peak and the total of those after it."""
    sums, joint_peak, joint_total = folded
    joint_peak, joint_total, decay, weight = segments.shares(joint_peak, joint_total, peak, total)
    return sums * for_values(decay, acc) + acc * for_values(weight, acc), joint_peak, joint_total


@jit
def step(
    state: gl.tuple,
    folded: gl.tuple,
    operands: Operands,
    use: gl.tensor,
    stop: gl.tensor,  # the index of the key after this block
    edge: gl.tuple | None,
    SPEC: gl.constexpr,
) -> gl.tuple:
    """`state` is the sums, the last block's packed weights, the peak and the total. Only segments use `folded`."""
    # A release is a barrier of the warpgroup. At this width, one between the two products costs more than it gains.
    RELEASE_LATE: gl.constexpr = SPEC.qk_dim <= 128 and SPEC.v_dim == 128
    acc, words, peak, total = state
    if SPEC.invariant:
        is_new = segments.is_start(stop)
        last_peak = peak
        last_total = total
        peak = gl.where(is_new, FLOOR, peak)
    qk = _start_scores(operands, use)
    pv, operand = start_values(operands.v_ring, use - 1, acc, words)
    scores = mma_wait(1, deps=[qk])
    if not RELEASE_LATE:
        rings.release(operands.k_ring, use)
    scores = _to_logits(scores, operands, stop, edge, SPEC)
    new_peak = gl.maximum(peak, gl.max(scores, 1) * operands.scale)
    weights = gl.exp2(scores * operands.scale - new_peak[:, None])
    decay = gl.exp2(peak - new_peak)
    if SPEC.invariant:
        decay = gl.where(is_new, 0.0, decay)  # a new segment starts from nothing
    total = total * decay + _total(weights, SPEC)
    # No product may stay in flight across the loop's back edge, or ptxas serialises them all.
    acc, operand = mma_wait(0, deps=[pv, operand])
    if RELEASE_LATE:
        rings.release(operands.k_ring, use)
    rings.release(operands.v_ring, use - 1)
    if SPEC.invariant:
        if is_new:
            folded = fold(folded, acc, last_peak, last_total)
    # Skipping the rescaling pays only for the widest values.
    if SPEC.v_dim == 256:
        acc = _rescale(acc, decay)
    else:
        acc = acc * for_values(decay, acc)
    return (acc, _pack(weights, operand.dtype), new_peak, total), folded
