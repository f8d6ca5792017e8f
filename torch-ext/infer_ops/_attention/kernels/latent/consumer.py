"""A warpgroup that sums half of the values' columns. The first of the two also scores the keys, for both."""

from typing import Any, NamedTuple

from ...._kv.kernels.pages import row_starts
from ...._runtime.kernels.specs import View
from ..common import reach, segments
from ..common.softmax import FLOOR, finish, invariant_total
from ..hopper import rings
from ..hopper.blocks import ROWS, for_values, layout
from ..hopper.versions import barrier, fence_async_shared, gl, jit, mma, mma_wait
from .work import HALF, KEYS, Shared, Span, Work, span, span_count

SCORES = gl.constexpr(layout(KEYS))
SUMS = gl.constexpr(layout(HALF))
BY_ROW = gl.constexpr(gl.SliceLayout(1, layout(KEYS)))


class Scoring(NamedTuple):
    gain: Any
    left: Any
    right: Any


class Results(NamedTuple):
    """The tile's first row is number `flat_row` in `lse`. Row r's partial result is at `place + r * place_step`."""

    lse: Any
    flat_row: Any
    split_out: Any
    split_lse: Any
    place: Any
    place_step: Any


@jit
def _start() -> tuple[gl.tensor, gl.tensor, gl.tensor]:
    """The sums, the peak and the total of no keys."""
    total = gl.zeros([ROWS], gl.float32, BY_ROW)
    return gl.zeros([ROWS, HALF], gl.float32, SUMS), total + FLOOR, total


@jit
def _score(shared: Shared, stage: gl.tensor) -> gl.tensor:
    scores = gl.zeros([ROWS, KEYS], gl.float32, SCORES)
    for index in gl.static_range(2):
        keys = rings.panel(shared.keys, stage, index).permute((1, 0))
        scores = mma(shared.q_halves.index(index), keys, scores, use_acc=index > 0, is_async=True)
    scores = mma(shared.q_rest.index(0), shared.key_rests.index(stage).permute((1, 0)), scores, is_async=True)
    return mma_wait(0, deps=[scores])


@jit
def _send(shared: Shared, use: gl.tensor, weights: gl.tensor, peak: gl.tensor, total: gl.tensor) -> None:
    stage = rings.claim(shared.weights, use)
    shared.weights.buffers.index(stage).store(weights)
    shared.peak.store(peak)
    shared.total.store(total)
    fence_async_shared()
    barrier()
    rings.publish(shared.weights, use)


@jit
def _lead(
    shared: Shared, keys: Span, use: gl.tensor, position: gl.tensor, scoring: Scoring, INVARIANT: gl.constexpr
) -> tuple[gl.tensor, gl.tensor, gl.tensor]:
    """The first half of the sums of the span's keys, their peak and their total."""
    first = reach.first_key(position, scoring.left)
    end = gl.minimum(reach.last_key(position, scoring.right) + 1, keys.high)
    column = gl.arange(0, KEYS, gl.SliceLayout(0, SCORES))[None, :]
    acc, peak, total = _start()
    for block in range(keys.blocks):
        stage = rings.acquire(shared.keys, use + block)
        fence_async_shared()
        scores = _score(shared, stage)
        start = keys.origin + block * keys.step
        visible = (column >= (first - start)[:, None]) & (column < (end - start)[:, None])
        logits = gl.where(visible, scores * scoring.gain, float("-inf"))
        new_peak = gl.maximum(peak, gl.max(logits, 1))
        weights = gl.exp2(logits - new_peak[:, None])
        decay = gl.exp2(peak - new_peak)
        added = invariant_total(weights) if INVARIANT else gl.sum(weights, 1)
        total = total * decay + added
        peak = new_peak

        narrow = weights.to(shared.q_rest.dtype)
        _send(shared, use + block, narrow, peak, total)
        operand = gl.convert_layout(narrow, gl.DotOperandLayout(0, SUMS, k_width=2), assert_trivial=True)
        product = mma(operand, rings.panel(shared.keys, stage, 0), acc * for_values(decay, acc), is_async=True)
        acc, operand = mma_wait(0, deps=[product, operand])
        barrier()
        rings.release(shared.keys, use + block)
    return acc, peak, total


@jit
def _follow(shared: Shared, keys: Span, use: gl.tensor) -> tuple[gl.tensor, gl.tensor, gl.tensor]:
    """The same with the second half."""
    acc, peak, total = _start()
    for block in range(keys.blocks):
        stage = rings.acquire(shared.keys, use + block)
        weights = shared.weights.buffers.index(rings.acquire(shared.weights, use + block))
        fence_async_shared()
        new_peak = shared.peak.load(BY_ROW)
        total = shared.total.load(BY_ROW)
        decay = gl.exp2(peak - new_peak)
        peak = new_peak
        product = mma(weights, rings.panel(shared.keys, stage, 1), acc * for_values(decay, acc), is_async=True)
        acc = mma_wait(0, deps=[product])
        barrier()
        rings.release(shared.keys, use + block)
        rings.release(shared.weights, use + block)
    return acc, peak, total


@jit
def _sweep(
    shared: Shared,
    keys: Span,
    use: gl.tensor,
    position: gl.tensor,
    scoring: Scoring,
    PART: gl.constexpr,
    INVARIANT: gl.constexpr,
) -> tuple[gl.tensor, gl.tensor, gl.tensor]:
    if PART == 0:
        acc, peak, total = _lead(shared, keys, use, position, scoring, INVARIANT)
    else:
        acc, peak, total = _follow(shared, keys, use)
    return acc, peak, total


@jit
def consume(
    work: Work,
    shared: Shared,
    scoring: Scoring,
    out: View,
    results: Results,
    PART: gl.constexpr,
    HEADS: gl.constexpr,
    INVARIANT: gl.constexpr,
) -> None:
    own_row = gl.arange(0, ROWS, BY_ROW)
    row = work.first_row + own_row
    valid = row < work.end_row
    position = work.prefix + row // HEADS
    place = results.place + own_row * results.place_step
    acc, peak, total = _start()
    inside = for_values(valid, acc)
    column = PART * HALF + gl.arange(0, HALF, gl.SliceLayout(0, SUMS))[None, :]
    part = results.split_out + for_values(place, acc) * (2 * HALF) + column

    use = gl.to_tensor(0)
    if INVARIANT:
        # Registers hold only one set of sums, so those of the fold wait in the split's result, which is there even for
        # a single split.
        for index in range(span_count(work, True)):
            if index > 0:
                gl.store(part, acc, inside)
            keys = span(work, index, True)
            acc, own_peak, own_total = _sweep(shared, keys, use, position, scoring, PART, True)
            use = use + keys.blocks
            peak, total, decay, weight = segments.shares(peak, total, own_peak, own_total)
            if index > 0:
                acc = gl.load(part, inside, 0.0) * for_values(decay, acc) + acc * for_values(weight, acc)
    else:
        acc, peak, total = _sweep(shared, span(work, 0, False), use, position, scoring, PART, False)

    normaliser, row_lse = finish(peak, total)
    if work.splits > 1:
        if INVARIANT:
            part_lse = segments.pack(peak, total)
            gl.store(part, acc, inside)
        else:
            part_lse = row_lse
            gl.store(part, acc * for_values(normaliser, acc), inside)
        if PART == 0:
            gl.store(results.split_lse + place, part_lse, valid)
    else:
        target = row_starts(out, work.q_outer, work.q_start + row // HEADS, row % HEADS)
        gl.store(for_values(target, acc) + column, acc * for_values(normaliser, acc), inside)
        if PART == 0 and results.lse is not None:
            gl.store(results.lse + results.flat_row + own_row, row_lse, valid)
