"""Folds a range of keys into a tile's softmax state. Which blocks to visit is kept apart from what to mask."""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from ...._kv.kernels.pages import Source, load_rows, locate, row_starts
from ...._runtime.kernels.specs import View
from .. import specs
from ..common import logits, softmax
from ..common.logits import Rows, Rules
from ..common.softmax import State

LIST_HEADER = tl.constexpr(specs.LIST_HEADER)


class Queries(NamedTuple):
    main: Any  # the first `Tiles.qk_main` columns
    rest: Any
    gain: Any  # each row's scale
    v_first: Any  # the first column of the values that this program sums


@triton.jit
def narrowed(queries: Queries) -> Queries:
    """As fp16. A power of two moves from each row into its gain, which puts the row's largest element near 2^14."""
    main = queries.main.to(tl.float32)
    rest = queries.rest.to(tl.float32)
    largest = tl.maximum(tl.max(tl.abs(main), 1), tl.max(tl.abs(rest), 1))
    exponent = tl.minimum(tl.maximum(largest.to(tl.int32, bitcast=True) >> 23, 64), 254)
    factor = ((268 - exponent) << 23).to(tl.float32, bitcast=True)[:, None]
    gain = queries.gain * ((exponent - 14) << 23).to(tl.float32, bitcast=True)
    return Queries((main * factor).to(tl.float16), (rest * factor).to(tl.float16), gain, queries.v_first)


@triton.jit
def _step(
    state: State,
    queries: Queries,
    k: View,
    v: View,
    source: Source,
    rows: Rows,
    rules: Rules,
    start: tl.tensor,
    low: tl.tensor,
    high: tl.tensor,
    EDGE: tl.constexpr,  # whether some row may not see some key of the block
    PART: tl.constexpr,
    TILES: tl.constexpr,
    FEATURES: tl.constexpr,
) -> State:
    """Folds in the block of keys from `start` on."""
    q_main, q_rest, gain, v_first = queries
    DTYPE: tl.constexpr = q_main.dtype
    FP8: tl.constexpr = PART.fp8
    QK: tl.constexpr = FEATURES.qk_dim
    MAIN: tl.constexpr = TILES.qk_main
    key = start + tl.arange(0, PART.keys)
    wanted = key < high if EDGE else tl.full([PART.keys], True, tl.int1)
    if FEATURES.invariant:
        wanted &= key >= low
    page, offset, readable = locate(source, key, wanted, PART.page_size)

    k_rows = row_starts(k, page, offset, source.head)
    k_main = load_rows(k_rows, readable, 0, MAIN, QK, MAIN <= QK, FP8, DTYPE)
    products = tl.dot(q_main, tl.trans(k_main), input_precision="ieee")
    if TILES.qk_rest > 0:
        k_rest = load_rows(k_rows, readable, MAIN, TILES.qk_rest, QK, MAIN + TILES.qk_rest == QK, FP8, DTYPE)
        products = tl.dot(q_rest, tl.trans(k_rest), products, input_precision="ieee")
    if PART.v_in_k:
        values = k_main
    else:
        v_rows = row_starts(v, page, offset, source.head)
        WHOLE: tl.constexpr = FEATURES.v_dim % TILES.v_block == 0
        values = load_rows(v_rows, readable, v_first, TILES.v_block, FEATURES.v_dim, WHOLE, FP8, DTYPE)

    position = logits.key_positions(key, wanted, rules, FEATURES) if EDGE else key
    block = logits.apply_scoring(products, gain, position, rows, rules, FEATURES)
    if EDGE:
        visible = logits.in_reach(key, position, wanted, rows, rules, FEATURES)
        if PART.masked:
            block, visible = logits.apply_mask(block, visible, key, rows, rules, FEATURES)
            # A masked-out slot may hold NaN, which a weight of 0 would not remove.
            values = tl.where((tl.max(visible.to(tl.int32), 0) != 0)[:, None], values, 0.0)
        block = tl.where(visible, block, float("-inf"))
    return softmax.update(state, block, values, FEATURES.invariant)


@triton.jit
def sweep(
    state: State,
    queries: Queries,
    k: View,
    v: View,
    source: Source,
    rows: Rows,
    rules: Rules,
    low: tl.tensor,
    high: tl.tensor,
    shared: tl.tuple,
    PART: tl.constexpr,
    TILES: tl.constexpr,
    FEATURES: tl.constexpr,
) -> State:
    """Visits the keys `low .. high - 1`. Every row sees those among them that are in the range `shared`."""
    shared_low, shared_high = shared
    KEYS: tl.constexpr = PART.keys
    # Loading page ids is a level of its own in the pipeline, and Triton shares the stages out between the levels.
    STAGES: tl.constexpr = 1 + TILES.lookahead * (2 if PART.page_size > 0 else 1)
    blocks = tl.cdiv(tl.maximum(high - low, 0), KEYS)
    if FEATURES.invariant:
        end = tl.where(low < high, tl.cdiv(high, KEYS), 0)
        for block in tl.range(end - low // KEYS, num_stages=STAGES):
            start = (end - 1 - block) * KEYS
            state = _step(state, queries, k, v, source, rows, rules, start, low, high, True, PART, TILES, FEATURES)
    elif TILES.interior and not PART.masked:
        # Interior blocks are those that every row sees whole.
        leading = tl.cdiv(tl.maximum(shared_low - low, 0), KEYS)
        interior = tl.maximum(tl.maximum(tl.minimum(high, shared_high) - low, 0) // KEYS - leading, 0)
        for block in tl.range(leading, leading + interior, num_stages=STAGES):
            start = low + block * KEYS
            state = _step(state, queries, k, v, source, rows, rules, start, low, high, False, PART, TILES, FEATURES)
        # One loop serves both edges. They are short, so pipelining them would only cost compile time.
        for block in tl.range(blocks - interior, num_stages=1):
            start = low + tl.where(block < leading, block, block + interior) * KEYS
            state = _step(state, queries, k, v, source, rows, rules, start, low, high, True, PART, TILES, FEATURES)
    else:
        for block in tl.range(blocks, num_stages=STAGES):
            start = low + block * KEYS
            state = _step(state, queries, k, v, source, rows, rules, start, low, high, True, PART, TILES, FEATURES)
    return state


@triton.jit
def sweep_listed(
    state: State,
    queries: Queries,
    k: View,
    v: View,
    source: Source,
    rows: Rows,
    rules: Rules,
    high: tl.tensor,
    own_list: tl.tensor,
    PART: tl.constexpr,
    TILES: tl.constexpr,
    FEATURES: tl.constexpr,
) -> State:
    """Visits the blocks that a survey has listed, and masks only the partial ones."""
    STAGES: tl.constexpr = 1 + TILES.lookahead * (3 if PART.page_size > 0 else 2)
    partial = tl.load(own_list)
    for entry in tl.range(partial, tl.load(own_list + 1), num_stages=STAGES):
        start = tl.load(own_list + LIST_HEADER + entry) * PART.keys
        state = _step(state, queries, k, v, source, rows, rules, start, start, high, False, PART, TILES, FEATURES)
    for entry in tl.range(partial, num_stages=STAGES):
        start = tl.load(own_list + LIST_HEADER + entry) * PART.keys
        state = _step(state, queries, k, v, source, rows, rules, start, start, high, True, PART, TILES, FEATURES)
    return state
