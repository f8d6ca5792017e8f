"""Folds sealed and open pages into a tile's softmax.

Keys are the left operand of each product, and the tile's rows its columns. So a group of four heads is padded to
eight columns, not to sixteen rows. Channels come in the four quarters that a word of codes holds.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from ...._kv.kernels import int4
from ...._kv.kernels.int4 import KEY_STEP_UNIT, KEY_UNIT, PAGE, VALUE_UNIT
from ...._kv.kernels.pages import load_rows, row_starts
from ...._kv.kernels.seal import find_page
from ...._runtime.kernels.specs import View
from ..common.logits import soft_cap
from ..common.softmax import FLOOR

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
    """Four quarters `[words, rows]` of fp16 that are less than 2^14 in size, and what each row was divided by."""
    quarters = _load_quarters(rows.starts, rows.valid, SPEC.layout.k_words, SPEC.layout.k_dim, SPEC.k_block)
    largest = tl.zeros(quarters[0].shape, tl.float32)
    for quarter in tl.static_range(4):
        largest = tl.maximum(largest, tl.abs(quarters[quarter].to(tl.float32)))
    exponent = tl.minimum(tl.maximum(tl.max(largest, 0).to(tl.int32, bitcast=True) >> 23, 64), 254)
    factor = ((267 - exponent) << 23).to(tl.float32, bitcast=True)[None, :]
    divisor = ((exponent - 13) << 23).to(tl.float32, bitcast=True)
    return [(own.to(tl.float32) * factor).to(tl.float16) for own in quarters], divisor


@triton.jit
def _products(page: tl.tensor, token: tl.tensor, in_pool: tl.tensor, q: tl.tuple, SPEC: tl.constexpr) -> tl.tensor:
    """`[keys, rows]`, with the keys as they are stored."""
    LAYOUT: tl.constexpr = SPEC.layout
    BLOCK: tl.constexpr = SPEC.k_block
    word = tl.arange(0, BLOCK)[None, :]
    readable = in_pool & (word < LAYOUT.k_words)
    words = tl.load(page + token[:, None] * LAYOUT.k_words + word, readable, 0)
    products = tl.zeros([token.shape[0], q[0].shape[1]], tl.float32)
    for quarter in tl.static_range(4):
        channel = quarter * LAYOUT.k_words + word
        step = tl.load(int4.part(page, LAYOUT.k_steps, tl.float16) + channel, readable, 0.0)
        low = tl.load(int4.part(page, LAYOUT.k_lows, tl.float16) + channel, readable, 0.0)
        codes = int4.unpack(words, quarter, SPEC.subnormal)
        if SPEC.subnormal:
            k = codes * (step * (1 / (KEY_STEP_UNIT * int4.code_unit(quarter, True)))).to(tl.float16) + low
        else:
            k = (codes * (step.to(tl.float32) * (1 / KEY_STEP_UNIT)) + low).to(tl.float16)
        products = tl.dot(k, q[quarter], products)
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
    q, divisor = _load_queries(rows, SPEC)
    gain = divisor * (scales.scale / KEY_UNIT)
    end = tl.minimum(rows.end, rows.open_from)
    shared_low = tl.max(tl.where(rows.valid, rows.first, 0))
    shared_high = -tl.max(tl.where(rows.valid, -end, -end_block * KEYS))

    # Values are summed as codes times steps, and their lows apart, both in units of the largest scale so far.
    unit = tl.full([], 2.0**-100, tl.float32)
    peak = tl.full([ROWS], FLOOR, tl.float32)
    sums = [tl.zeros([BLOCK, ROWS], tl.float32) for _ in (0, 1, 2, 3)]
    lows = tl.zeros([KEYS, ROWS], tl.float32)
    totals = tl.zeros([KEYS, ROWS], tl.float32)
    word = tl.arange(0, BLOCK)[:, None]
    for turn in tl.range(end_block - first_block, num_stages=SPEC.stages):
        block = first_block + turn
        start = block * KEYS
        number, in_pool = find_page(table, start // PAGE, pages)
        page = sealed + number * (SPEC.kv_heads * LAYOUT.words)
        token = start % PAGE + tl.arange(0, KEYS)
        token = tl.max_contiguous(tl.multiple_of(token, KEYS), KEYS)
        k_scale, v_scale = int4.load_scales(page, in_pool, LAYOUT)
        logits = _products(page, token, in_pool, q, SPEC) * gain[None, :] * k_scale
        if SPEC.softcap:
            logits = soft_cap(logits, scales.softcap)
        if (start < shared_low) | (start + KEYS > shared_high):
            key = start + tl.arange(0, KEYS)[:, None]
            logits = tl.where((key >= rows.first[None, :]) & (key < end[None, :]), logits, float("-inf"))

        new_peak = tl.maximum(peak, tl.max(logits, 0))
        weights = tl.exp2(logits - new_peak[None, :])
        decay = tl.exp2(peak - new_peak)[None, :]
        peak = new_peak
        totals = totals * decay + weights
        new_unit = tl.maximum(unit, v_scale)
        decay *= unit / new_unit
        unit = new_unit

        share = v_scale / unit
        step = tl.load(int4.part(page, LAYOUT.v_steps, tl.float16) + token[:, None], in_pool, 0.0)
        low = tl.load(int4.part(page, LAYOUT.v_lows, tl.float16) + token[:, None], in_pool, 0.0)
        lows = lows * decay + weights * (low.to(tl.float32) * share)
        scaled = (weights * (step.to(tl.float32) * share)).to(tl.float16)
        words = tl.load(page + LAYOUT.v_codes + word * PAGE + token[None, :], in_pool & (word < LAYOUT.v_words), 0)
        sums = [tl.dot(int4.unpack(words, part, SUBNORMAL), scaled, sums[part] * decay) for part in (0, 1, 2, 3)]

    low_sum = tl.sum(lows, 0)[None, :]
    stored = [sums[part] * (1 / int4.code_unit(part, SUBNORMAL)) + low_sum for part in (0, 1, 2, 3)]
    acc = [quarter * (unit * (1 / VALUE_UNIT)) for quarter in stored]
    return acc, peak, tl.sum(totals, 0)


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
