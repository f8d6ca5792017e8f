"""Copies a piece of some sequences' fp8 or 4-bit KV into scratch pages of the queries' dtype, for prefill."""

import triton
import triton.language as tl

from ..._kv.kernels import int4
from ..._kv.kernels.int4 import PAGE, VALUE_UNIT
from ..._kv.kernels.pages import Source, load_rows, locate, row_starts
from ..._kv.kernels.seal import find_page
from ..._kv.kernels.sequences import find_keys, read_length
from ..._runtime.kernels.specs import View
from .common import reach

WORDS = tl.constexpr(32)  # that a program decodes at once
CHANNELS = tl.constexpr(64)  # that it copies at once
_INTEGERS = [
    "first_column",
    "columns",
    "scratch_width",
    "tokens",
    "capacity",
    "table_stride",
    "pages",
    "sealed_pages",
    "open_stride",
    "open_width",
    "left",
]
_POINTERS = [
    "scratch_table",
    "scratch_lens",
    "cu_seqlens_q",
    "cu_seqlens_k",
    "kv_starts",
    "kv_lens",
    "page_table",
    "open_table",
    "k_scale",
    "v_scale",
]


@triton.jit
def _store(targets: tl.tensor, block: tl.tensor, mask: tl.tensor) -> None:
    """Rounding to 4 bits can take the largest fp16 numbers past the end of their range."""
    if targets.dtype.element_ty == tl.float16:
        block = tl.where(tl.abs(block) > 65504.0, tl.where(block > 0, 65504.0, -65504.0), block)
    tl.store(targets, block, mask)


@triton.jit
def _decode_page(
    page: tl.tensor, in_pool: tl.tensor, k_rows: tl.tensor, v_rows: tl.tensor, LAYOUT: tl.constexpr
) -> None:
    token = tl.arange(0, PAGE)[:, None]
    k_scale, v_scale = int4.load_scales(page, in_pool, LAYOUT)
    for first in range(0, LAYOUT.k_words, WORDS):
        word = first + tl.arange(0, WORDS)[None, :]
        is_word = word < LAYOUT.k_words
        words = tl.load(page + token * LAYOUT.k_words + word, in_pool & is_word, 0)
        for quarter in tl.static_range(4):
            channel = quarter * LAYOUT.k_words + word
            k = int4.decode_keys(page, words, word, in_pool & is_word, quarter, LAYOUT) * k_scale
            _store(k_rows[:, None] + channel, k, is_word & (channel < LAYOUT.k_dim))

    step = tl.load(int4.part(page, LAYOUT.v_steps, tl.float16) + token, in_pool, 0.0).to(tl.float32)
    low = tl.load(int4.part(page, LAYOUT.v_lows, tl.float16) + token, in_pool, 0.0).to(tl.float32)
    for first in range(0, LAYOUT.v_words, WORDS):
        word = first + tl.arange(0, WORDS)[None, :]
        is_word = word < LAYOUT.v_words
        words = tl.load(page + LAYOUT.v_codes + word * PAGE + token, in_pool & is_word, 0)
        for quarter in tl.static_range(4):
            channel = quarter * LAYOUT.v_words + word
            v = (int4.codes(words, quarter) * step + low) * (1 / VALUE_UNIT) * v_scale
            _store(v_rows[:, None] + channel, v, is_word & (channel < LAYOUT.v_dim))


@triton.jit
def _copy(
    targets: tl.tensor,
    sources: tl.tensor,
    wanted: tl.tensor,
    readable: tl.tensor,
    factor: tl.tensor,
    DIM: tl.constexpr,
    FORMAT: tl.constexpr,
) -> None:
    """The `wanted` rows. Those that are not `readable` become zeros."""
    for first in tl.static_range(0, DIM, CHANNELS):
        block = load_rows(
            sources, readable, first, CHANNELS, DIM, DIM // CHANNELS * CHANNELS == DIM, FORMAT, tl.float32
        )
        channel = first + tl.arange(0, CHANNELS)[None, :]
        tl.store(targets[:, None] + channel, block * factor, wanted[:, None] & (channel < DIM))


@triton.jit
def _factor(number: tl.tensor, scale: tl.tensor | None, head: tl.tensor, STEP: tl.constexpr) -> tl.tensor:
    factor = tl.cast(number, tl.float32)
    if scale is not None:
        factor *= tl.load(scale + head * STEP).to(tl.float32)
    return factor


@triton.jit(do_not_specialize=_INTEGERS, do_not_specialize_on_alignment=_POINTERS)
def expand(
    scratch_k: View,
    scratch_v: View,
    scratch_table: tl.tensor,  # [batch, scratch_width]. It gets the entries of this piece's columns
    scratch_lens: tl.tensor,  # it gets each sequence's keys, the fresh ones included
    scratch_width: tl.tensor,
    first_column: tl.tensor,
    columns: tl.tensor,
    k: View,
    v: View,
    sealed: tl.tensor | None,
    fresh_k: View | None,
    fresh_v: View | None,
    tokens: tl.tensor,
    capacity: tl.tensor,
    cu_seqlens_q: tl.tensor | None,
    cu_seqlens_k: tl.tensor | None,
    kv_starts: tl.tensor | None,
    kv_lens: tl.tensor | None,
    page_table: tl.tensor | None,
    table_stride: tl.tensor,
    pages: tl.tensor,
    sealed_pages: tl.tensor,
    open_table: tl.tensor | None,
    open_stride: tl.tensor,
    open_width: tl.tensor,
    left: tl.tensor,
    k_factor: tl.tensor,
    v_factor: tl.tensor,
    k_scale: tl.tensor | None,
    v_scale: tl.tensor | None,
    SPEC: tl.constexpr,
) -> None:
    """One program for each KV head of each scratch page. The other arguments are fields of `AttentionCall`."""
    head = tl.program_id(0) % SPEC.kv_heads
    target = tl.program_id(0) // SPEC.kv_heads
    sequence = target // columns
    column = first_column + target % columns

    q_outer = sequence
    q_start = sequence * 0
    q_count = tokens
    if cu_seqlens_q is not None:
        q_outer = sequence * 0
        q_start = read_length(cu_seqlens_q + sequence, tokens)
        q_count = tl.maximum(read_length(cu_seqlens_q + sequence + 1, tokens) - q_start, 0)
    kv_start, cached = find_keys(sequence, cu_seqlens_k, kv_starts, kv_lens, capacity)
    keys = cached if fresh_k is None else cached + q_count
    if head == 0:
        tl.store(scratch_table + sequence.to(tl.int64) * scratch_width + column, target)
        if column == first_column:
            tl.store(scratch_lens + sequence, keys)
    first_seen = reach.first_key(keys - q_count, left)
    if (column * PAGE >= keys) | ((column + 1) * PAGE <= first_seen) | (q_count == 0):
        return

    offset = tl.arange(0, PAGE)
    key = column * PAGE + offset
    k_rows = row_starts(scratch_k, target, offset, head)
    v_rows = row_starts(scratch_v, target, offset, head)
    table = None if page_table is None else page_table + sequence.to(tl.int64) * table_stride
    is_cached = key < cached
    if sealed is None:
        source = Source(sequence, kv_start, head, table, pages)
        page, place, readable = locate(source, key, is_cached & (key >= first_seen), SPEC.page_size)
    else:
        LAYOUT: tl.constexpr = SPEC.layout
        if (column + 1) * PAGE <= cached:
            number, in_pool = find_page(table, column, sealed_pages)
            _decode_page(sealed + (number * SPEC.kv_heads + head) * LAYOUT.words, in_pool, k_rows, v_rows, LAYOUT)
            return
        page, is_open = find_page(open_table + sequence.to(tl.int64) * open_stride, column % open_width, pages)
        place = offset
        readable = is_cached & is_open

    if column * PAGE < cached:
        FP8: tl.constexpr = SPEC.fp8
        k_gain = _factor(k_factor, k_scale, head, SPEC.k_scale_step)
        v_gain = _factor(v_factor, v_scale, head, SPEC.v_scale_step)
        _copy(k_rows, row_starts(k, page, place, head), is_cached, readable, k_gain, SPEC.k_dim, FP8)
        _copy(v_rows, row_starts(v, page, place, head), is_cached, readable, v_gain, SPEC.v_dim, FP8)
    if fresh_k is not None:
        if (column + 1) * PAGE > cached:
            is_fresh = (key >= cached) & (key < keys)
            token = q_start + key - cached
            _copy(k_rows, row_starts(fresh_k, q_outer, token, head), is_fresh, is_fresh, 1.0, SPEC.k_dim, None)
            _copy(v_rows, row_starts(fresh_v, q_outer, token, head), is_fresh, is_fresh, 1.0, SPEC.v_dim, None)


@triton.jit(do_not_specialize=["queries", "first_key", "end_key"], do_not_specialize_on_alignment=["key_ranges"])
def narrow_ranges(
    narrowed: tl.tensor,
    key_ranges: tl.tensor | None,
    queries: tl.tensor,
    first_key: tl.tensor,
    end_key: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:
    """Each query's range, cut to one piece of the keys."""
    query = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    valid = query < queries
    first = tl.full([BLOCK], first_key, tl.int32)
    end = tl.full([BLOCK], end_key, tl.int32)
    if key_ranges is not None:
        first = tl.maximum(first, reach.clamp(tl.load(key_ranges + 2 * query, valid, 0)))
        end = tl.minimum(end, reach.clamp(tl.load(key_ranges + 2 * query + 1, valid, 0)))
    tl.store(narrowed + 2 * query, first, valid)
    tl.store(narrowed + 2 * query + 1, end, valid)
