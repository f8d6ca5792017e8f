"""Folds sealed and open pages into a tile's softmax.

Keys are the left operand of each product, and the tile's rows its columns. So a group of four heads is padded to
eight columns, not to sixteen rows. Channels come in the four quarters that a word of codes holds.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from ...._kv.kernels import int4
from ...._kv.kernels.int4 import LEAST_SCALE, PAGE
from ...._kv.kernels.pages import load_rows, row_starts
from ...._kv.kernels.seal import find_page
from ...._runtime.kernels.specs import View
from ..common import reach
from ..common.logits import soft_cap
from ..common.softmax import FLOOR

SCALE_SPREAD = tl.constexpr(2.0**-40)
OPEN_CHANNELS = tl.constexpr(64)  # of the exact keys, in one product


class Rows(NamedTuple):
    """One entry for each row of the tile."""

    starts: Any  # the address of its query
    valid: Any
    first: Any  # the first key that it sees
    end: Any
    open_from: Any  # the first key of its own page. It reads the earlier ones from sealed pages


class Scales(NamedTuple):
    """In units of log 2."""

    scale: Any
    softcap: Any


@triton.jit
def _load_quarter(
    starts: tl.tensor,
    wanted: tl.tensor,
    FIRST: tl.constexpr,
    COUNT: tl.constexpr,
    DIM: tl.constexpr,
    BLOCK: tl.constexpr,
) -> tl.tensor:
    """`COUNT` channels from `FIRST` on, as `[BLOCK, tokens]`."""
    word = tl.arange(0, BLOCK)[:, None]
    return tl.load(starts[None, :] + FIRST + word, wanted[None, :] & (word < COUNT) & (FIRST + word < DIM), 0.0)


@triton.jit
def _load_quarters(
    starts: tl.tensor, wanted: tl.tensor, WORDS: tl.constexpr, DIM: tl.constexpr, BLOCK: tl.constexpr
) -> tl.tuple:
    return [_load_quarter(starts, wanted, quarter * WORDS, WORDS, DIM, BLOCK) for quarter in (0, 1, 2, 3)]


@triton.jit
def _load_queries(rows: Rows, SPEC: tl.constexpr) -> tuple[tl.tuple, tl.tensor]:
    """Four quarters `[words, rows]` of fp16 that are less than 2^14 in size, and what they were divided by."""
    quarters = _load_quarters(rows.starts, rows.valid, SPEC.layout.k_words, SPEC.layout.k_dim, SPEC.k_block)
    largest = tl.zeros(quarters[0].shape, tl.float32)
    for quarter in tl.static_range(4):
        size = tl.abs(quarters[quarter].to(tl.float32))
        largest = tl.maximum(largest, tl.where(size < float("inf"), size, 0.0))
    exponent = tl.maximum(tl.max(largest).to(tl.int32, bitcast=True) >> 23, 14)
    factor = ((267 - exponent) << 23).to(tl.float32, bitcast=True)
    divisor = ((exponent - 13) << 23).to(tl.float32, bitcast=True)
    return [(own.to(tl.float32) * factor).to(tl.float16) for own in quarters], divisor


@triton.jit
def _products(page: tl.tensor, token: tl.tensor, in_pool: tl.tensor, q: tl.tuple, SPEC: tl.constexpr) -> tl.tensor:
    """`[keys, rows]`, with the keys as `int4.to_half` gives them."""
    LAYOUT: tl.constexpr = SPEC.layout
    BLOCK: tl.constexpr = SPEC.k_block
    word = tl.arange(0, BLOCK)[None, :]
    readable = in_pool & (word < LAYOUT.k_words)
    words = tl.load(page + token[:, None] * LAYOUT.k_words + word, readable, 0)
    products = tl.zeros([token.shape[0], q[0].shape[1]], tl.float32)
    for quarter in tl.static_range(4):
        step, low = int4.load_grid(page, quarter * LAYOUT.k_words + word, readable, LAYOUT.k_steps, LAYOUT.k_lows)
        products = tl.dot(int4.to_half(words, step, low, quarter, SPEC.subnormal), q[quarter], products)
    return products


@triton.jit
def over_sealed(
    rows: Rows,
    scales: Scales,
    sealed: tl.tensor,  # the address of this head in page 0
    table: tl.tensor,
    pages: tl.tensor,
    first_block: tl.tensor,
    end_block: tl.tensor,
    SPEC: tl.constexpr,
) -> tuple[tl.tuple, tl.tensor, tl.tensor]:
    """The four quarters `[words, rows]` of the weighted sum of the values, and each row's peak and total."""
    LAYOUT: tl.constexpr = SPEC.layout
    KEYS: tl.constexpr = SPEC.keys
    ROWS: tl.constexpr = SPEC.rows
    BLOCK: tl.constexpr = SPEC.v_block
    SUBNORMAL: tl.constexpr = SPEC.subnormal
    HALF_UNIT: tl.constexpr = int4.half_unit(SUBNORMAL)
    q, divisor = _load_queries(rows, SPEC)
    end = tl.minimum(rows.end, rows.open_from)
    _, _, shared_low, shared_high = reach.bounds(rows.first, end, rows.valid)

    # The sums are multiples of the latest page's scale. So that they cannot overflow, no scale counts as less than a
    # tiny share of the largest.
    unit = tl.full([], LEAST_SCALE, tl.float32)
    least_unit = unit
    peak = tl.full([ROWS], FLOOR, tl.float32)
    sums = [tl.zeros([BLOCK, ROWS], tl.float32) for _ in (0, 1, 2, 3)]
    totals = tl.zeros(
        [BLOCK, ROWS], tl.float32
    )  # a product with ones adds the weights up, with no wait for other warps
    ones = tl.full([BLOCK, KEYS], 1, tl.float16)
    word = tl.arange(0, BLOCK)[:, None]
    for turn in tl.range(end_block - first_block, num_stages=SPEC.stages):
        start = (first_block + turn) * KEYS
        number, in_pool = find_page(table, start // PAGE, pages)
        page = sealed + number * (SPEC.kv_heads * LAYOUT.words)
        token = tl.max_contiguous(tl.multiple_of(start % PAGE + tl.arange(0, KEYS), KEYS), KEYS)
        k_scale, v_scale = int4.load_scales(page, in_pool, LAYOUT)
        gain = divisor * k_scale * (scales.scale * (1 / HALF_UNIT))
        logits = _products(page, token, in_pool, q, SPEC) * gain
        if SPEC.softcap:
            logits = soft_cap(logits, scales.softcap)
        if (start < shared_low) | (start + KEYS > shared_high):
            key = start + tl.arange(0, KEYS)[:, None]
            logits = tl.where((key >= rows.first[None, :]) & (key < end[None, :]), logits, float("-inf"))

        new_peak = tl.maximum(peak, tl.max(logits, 0))
        weights = tl.exp2(logits - new_peak[None, :]).to(tl.float16)
        decay = tl.exp2(peak - new_peak)[None, :]
        peak = new_peak
        totals = tl.dot(ones, weights, totals * decay)
        least_unit = tl.maximum(least_unit, v_scale * SCALE_SPREAD)
        new_unit = tl.where(v_scale < least_unit, least_unit, v_scale)
        decay *= unit / new_unit
        unit = new_unit

        step, low = int4.load_grid(page, token[None, :], in_pool, LAYOUT.v_steps, LAYOUT.v_lows)
        words = tl.load(page + LAYOUT.v_codes + word * PAGE + token[None, :], in_pool & (word < LAYOUT.v_words), 0)
        values = [int4.to_half(words, step, low, part, SUBNORMAL) for part in (0, 1, 2, 3)]
        sums = [tl.dot(values[part], weights, sums[part] * decay) for part in (0, 1, 2, 3)]
    return [quarter * (1 / HALF_UNIT) * unit for quarter in sums], peak, tl.max(totals, 0)


@triton.jit
def _dot(a: tl.tensor, b: tl.tensor, start: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    return tl.dot(a.to(DTYPE), b.to(DTYPE), start, input_precision="ieee")


@triton.jit
def over_open(
    acc: tl.tuple,
    peak: tl.tensor,
    total: tl.tensor,
    rows: Rows,
    scales: Scales,
    k: View,
    v: View,
    kv_head: tl.tensor,
    table: tl.tensor,
    table_width: tl.tensor,
    pages: tl.tensor,
    low: tl.tensor,
    high: tl.tensor,
    SPEC: tl.constexpr,
) -> tuple[tl.tuple, tl.tensor, tl.tensor]:
    """Goes on from `over_sealed`, with the exact keys `low .. high - 1`."""
    LAYOUT: tl.constexpr = SPEC.layout
    DTYPE: tl.constexpr = tl.float32 if SPEC.upcast else k.base.dtype.element_ty
    OPEN_KEYS: tl.constexpr = SPEC.open_keys
    first = tl.maximum(rows.first, rows.open_from)
    first_start = low // OPEN_KEYS * OPEN_KEYS
    for block in tl.range(tl.cdiv(tl.maximum(high - first_start, 0), OPEN_KEYS), num_stages=1):
        start = first_start + block * OPEN_KEYS
        key = start + tl.arange(0, OPEN_KEYS)
        page, in_pool = find_page(table, start // PAGE % table_width, pages)
        readable = in_pool & (key >= low) & (key < high)
        k_rows = row_starts(k, page, key % PAGE, kv_head)
        v_rows = row_starts(v, page, key % PAGE, kv_head)
        values = _load_quarters(v_rows, readable, LAYOUT.v_words, LAYOUT.v_dim, SPEC.v_block)
        products = tl.zeros([OPEN_KEYS, peak.shape[0]], tl.float32)
        for channel in tl.range(0, LAYOUT.k_dim, OPEN_CHANNELS, num_stages=1, loop_unroll_factor=2):
            q = load_rows(rows.starts, rows.valid, channel, OPEN_CHANNELS, LAYOUT.k_dim, False, None, DTYPE)
            keys = load_rows(k_rows, readable, channel, OPEN_CHANNELS, LAYOUT.k_dim, False, None, DTYPE)
            products = _dot(keys, tl.trans(q), products, DTYPE)

        logits = products * scales.scale
        if SPEC.softcap:
            logits = soft_cap(logits, scales.softcap)
        is_visible = (key[:, None] >= first[None, :]) & (key[:, None] < rows.end[None, :])
        logits = tl.where(is_visible, logits, float("-inf"))
        new_peak = tl.maximum(peak, tl.max(logits, 0))
        weights = tl.exp2(logits - new_peak[None, :])
        decay = tl.exp2(peak - new_peak)
        peak = new_peak
        total = total * decay + tl.sum(weights, 0)
        acc = [_dot(values[part], weights, acc[part] * decay[None, :], DTYPE) for part in (0, 1, 2, 3)]
    return acc, peak, total
