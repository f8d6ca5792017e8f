"""Folds sealed and open pages into a tile's softmax.

Keys are the left operand of each product, and the tile's rows its columns. So a group of four heads is padded to
eight columns, not to sixteen rows. Channels come in the four quarters that a word of codes holds.

A tile is one or two *strips* of rows, each a power of two. So 20 rows are padded to 16 + 8, and not to 32.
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
from ..common.softmax import FLOOR, State

SCALE_SPREAD = tl.constexpr(2.0**-40)
OPEN_CHANNELS = tl.constexpr(64)  # of the exact keys, in one product


class Rows(NamedTuple):
    """One entry for each row of a strip."""

    token: Any
    head: Any
    starts: Any  # the address of its query
    valid: Any
    first: Any  # the first key that it sees
    end: Any
    open_from: Any  # the first key of its own page. It reads the earlier ones from sealed pages


class Strip(NamedTuple):
    """What the loop over sealed pages needs of a strip's rows."""

    q: Any  # these two are from `_load_queries`
    divisor: Any
    first: Any
    end: Any
    shared_low: Any  # every row sees the keys `shared_low .. shared_high - 1`
    shared_high: Any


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
def _open_strip(rows: Rows, SPEC: tl.constexpr) -> Strip:
    q, divisor = _load_queries(rows, SPEC)
    end = tl.minimum(rows.end, rows.open_from)
    _, _, shared_low, shared_high = reach.bounds(rows.first, end, rows.valid)
    return Strip(q, divisor, rows.first, end, shared_low, shared_high)


@triton.jit
def _zeros(HEIGHT: tl.constexpr, strips: tl.tuple) -> tl.tuple:
    return [tl.zeros([HEIGHT, strip.end.shape[0]], tl.float32) for strip in strips]


@triton.jit
def _dot_each(left: tl.tensor, rights: tl.tuple, starts: tl.tuple, decays: tl.tuple | None) -> tl.tuple:
    """For each strip, `left @ right + start * decay`."""
    results = ()
    for n in tl.static_range(len(rights)):
        start = starts[n] if decays is None else starts[n] * decays[n]
        results = results + (tl.dot(left, rights[n], start),)
    return results


@triton.jit
def _products(page: tl.tensor, token: tl.tensor, in_pool: tl.tensor, strips: tl.tuple, SPEC: tl.constexpr) -> tl.tuple:
    """`[keys, rows]` for each strip, with the keys as `int4.to_half` gives them."""
    LAYOUT: tl.constexpr = SPEC.layout
    BLOCK: tl.constexpr = SPEC.k_block
    word = tl.arange(0, BLOCK)[None, :]
    readable = in_pool & (word < LAYOUT.k_words)
    words = tl.load(page + token[:, None] * LAYOUT.k_words + word, readable, 0)
    products = _zeros(SPEC.keys, strips)
    for quarter in tl.static_range(4):
        step, low = int4.load_grid(page, quarter * LAYOUT.k_words + word, readable, LAYOUT.k_steps, LAYOUT.k_lows)
        keys = int4.to_half(words, step, low, quarter, SPEC.subnormal)
        products = _dot_each(keys, [strip.q[quarter] for strip in strips], products, None)
    return products


@triton.jit
def _weigh(
    products: tl.tuple,
    peaks: tl.tuple,
    strips: tl.tuple,
    start: tl.tensor,
    k_scale: tl.tensor,
    scales: Scales,
    SPEC: tl.constexpr,
) -> tuple[tl.tuple, tl.tuple, tl.tuple]:
    """For each strip, the weights of the block of keys from `start` on, the decay of earlier sums, and the new peak."""
    weights = ()
    decays = ()
    new_peaks = ()
    for n in tl.static_range(len(strips)):
        strip = strips[n]
        gain = strip.divisor * k_scale * (scales.scale * (1 / int4.half_unit(SPEC.subnormal)))
        logits = products[n] * gain
        if SPEC.softcap:
            logits = soft_cap(logits, scales.softcap)
        if (start < strip.shared_low) | (start + SPEC.keys > strip.shared_high):
            key = start + tl.arange(0, SPEC.keys)[:, None]
            logits = tl.where((key >= strip.first[None, :]) & (key < strip.end[None, :]), logits, float("-inf"))
        peak = tl.maximum(peaks[n], tl.max(logits, 0))
        weights = weights + (tl.exp2(logits - peak[None, :]).to(tl.float16),)
        decays = decays + (tl.exp2(peaks[n] - peak)[None, :],)
        new_peaks = new_peaks + (peak,)
    return weights, decays, new_peaks


@triton.jit
def over_sealed(
    tile: tl.tuple,  # the `Rows` of each strip
    scales: Scales,
    sealed: tl.tensor,  # the address of this head in page 0
    table: tl.tensor,
    pages: tl.tensor,
    first_block: tl.tensor,
    end_block: tl.tensor,
    SPEC: tl.constexpr,
) -> tl.tuple:
    """A `State` for each strip. Its weighted sum of the values is four quarters `[words, rows]`."""
    LAYOUT: tl.constexpr = SPEC.layout
    KEYS: tl.constexpr = SPEC.keys
    BLOCK: tl.constexpr = SPEC.v_block
    SUBNORMAL: tl.constexpr = SPEC.subnormal
    strips = [_open_strip(rows, SPEC) for rows in tile]

    # The sums are multiples of the latest page's scale. So that they cannot overflow, no scale counts as less than a
    # tiny share of the largest.
    unit = tl.full([], LEAST_SCALE, tl.float32)
    least_unit = unit
    peaks = [tl.full(strip.end.shape, FLOOR, tl.float32) for strip in strips]
    sums = [_zeros(BLOCK, strips) for _ in (0, 1, 2, 3)]
    # A product with ones adds the weights up, with no wait for other warps.
    ones = tl.full([BLOCK, KEYS], 1, tl.float16)
    totals = _zeros(BLOCK, strips)
    word = tl.arange(0, BLOCK)[:, None]
    for turn in tl.range(end_block - first_block, num_stages=SPEC.stages):
        start = (first_block + turn) * KEYS
        number, in_pool = find_page(table, start // PAGE, pages)
        page = sealed + number * (SPEC.kv_heads * LAYOUT.words)
        token = tl.max_contiguous(tl.multiple_of(start % PAGE + tl.arange(0, KEYS), KEYS), KEYS)
        k_scale, v_scale = int4.load_scales(page, in_pool, LAYOUT)
        products = _products(page, token, in_pool, strips, SPEC)
        weights, decays, peaks = _weigh(products, peaks, strips, start, k_scale, scales, SPEC)
        totals = _dot_each(ones, weights, totals, decays)
        least_unit = tl.maximum(least_unit, v_scale * SCALE_SPREAD)
        new_unit = tl.where(v_scale < least_unit, least_unit, v_scale)
        decays = [decay * (unit / new_unit) for decay in decays]
        unit = new_unit

        step, low = int4.load_grid(page, token[None, :], in_pool, LAYOUT.v_steps, LAYOUT.v_lows)
        words = tl.load(page + LAYOUT.v_codes + word * PAGE + token[None, :], in_pool & (word < LAYOUT.v_words), 0)
        values = [int4.to_half(words, step, low, part, SUBNORMAL) for part in (0, 1, 2, 3)]
        sums = [_dot_each(values[part], weights, sums[part], decays) for part in (0, 1, 2, 3)]

    states = ()
    for n in tl.static_range(len(strips)):
        acc = [quarter[n] * (1 / int4.half_unit(SUBNORMAL)) * unit for quarter in sums]
        states = states + (State(acc, peaks[n], tl.max(totals[n], 0)),)
    return states


@triton.jit
def _dot(a: tl.tensor, b: tl.tensor, start: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    return tl.dot(a.to(DTYPE), b.to(DTYPE), start, input_precision="ieee")


@triton.jit
def over_open(
    state: State,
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
) -> State:
    """Goes on from `over_sealed`, with the exact keys `low .. high - 1`."""
    LAYOUT: tl.constexpr = SPEC.layout
    DTYPE: tl.constexpr = tl.float32 if SPEC.upcast else k.base.dtype.element_ty
    OPEN_KEYS: tl.constexpr = SPEC.open_keys
    acc, peak, total = state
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
    return State(acc, peak, total)
