"""Adds tokens to a 4-bit cache. The arguments are fields of `SealCall`, and formats/int4.py describes the format."""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from ..._runtime.kernels.specs import View
from . import int4
from .int4 import KEY_STEP_UNIT, KEY_UNIT, PAGE, TOP_CODE, VALUE_UNIT
from .pages import row_starts
from .sequences import find_queries, read_length

BLOCK = tl.constexpr(32)  # channels or words that a program handles at once
INFINITY = tl.constexpr(float("inf"))
_INTEGERS = ["batch", "tokens", "pages", "open_pages", "table_stride", "table_width", "open_stride", "open_width"]
_POINTERS = ["cu_seqlens", "kv_lens", "page_table", "open_table"]


class Tokens(NamedTuple):
    """A page's tokens: the earlier ones are in its open page, and the others are new."""

    old_rows: Any
    is_old: Any
    new_rows: Any
    is_new: Any


@triton.jit
def find_page(table: tl.tensor, column: tl.tensor, pages: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """A table's entry, and whether the pool has that page."""
    page = tl.load(table + column).to(tl.int64)
    return page, (page >= 0) & (page < pages)


@triton.jit
def _load(tokens: Tokens, channel: tl.tensor, wanted: tl.tensor) -> tl.tensor:
    old = tl.load(tokens.old_rows[:, None] + channel, tokens.is_old[:, None] & wanted, 0.0)
    new = tl.load(tokens.new_rows[:, None] + channel, tokens.is_new[:, None] & wanted, 0.0)
    return tl.where(tokens.is_new[:, None], new.to(tl.float32), old.to(tl.float32))


@triton.jit
def _round_down(size: tl.tensor) -> tl.tensor:
    """To a power of two."""
    return (size.to(tl.int32, bitcast=True) & 0x7F800000).to(tl.float32, bitcast=True)


@triton.jit
def _survey(tokens: Tokens, DIM: tl.constexpr) -> tuple[tl.tensor, ...]:
    """Each token's least and largest number, the page's scale, and whether all of its numbers are finite."""
    least = tl.full([PAGE, BLOCK], INFINITY, tl.float32)
    most = tl.full([PAGE, BLOCK], -INFINITY, tl.float32)
    for first in range(0, DIM, BLOCK):
        channel = first + tl.arange(0, BLOCK)[None, :]
        block = _load(tokens, channel, channel < DIM)
        block = tl.where(block == block, block, INFINITY)
        least = tl.minimum(least, tl.where(channel < DIM, block, INFINITY))
        most = tl.maximum(most, tl.where(channel < DIM, block, -INFINITY))
    token_least = tl.min(least, 1)
    token_most = tl.max(most, 1)
    largest = tl.max(tl.maximum(-token_least, token_most))
    scale = 2 * _round_down(tl.minimum(tl.maximum(largest, 2.0**-100), 2.0**125))
    return token_least, token_most, scale, largest < INFINITY


@triton.jit
def _grid(least: tl.tensor, most: tl.tensor, STEP_UNIT: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """The low and the step, rounded as they will be stored."""
    low = least.to(tl.float16).to(tl.float32)
    step = tl.maximum(most - low, 0.0) * (STEP_UNIT / TOP_CODE)
    return low, step.to(tl.float16).to(tl.float32) * (1 / STEP_UNIT)


@triton.jit
def _stable_grid(least: tl.tensor, most: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    finest = tl.maximum(tl.maximum(-least, most) * 2.0**-10, 1 / KEY_STEP_UNIT)
    step = _round_down(tl.maximum((most - least) * 0.125, 2 * finest))
    step = tl.where(most - least <= TOP_CODE * step, step, 2 * step)
    return tl.floor(tl.div_rn(least, step) + 0.5) * step, step


@triton.jit
def _codes(numbers: tl.tensor, low: tl.tensor, step: tl.tensor, wanted: tl.tensor) -> tl.tensor:
    steps = tl.div_rn(numbers - low, tl.where(step > 0, step, INFINITY))
    return tl.where(wanted, tl.minimum(tl.maximum(tl.floor(steps + 0.5), 0.0), TOP_CODE), 0.0).to(tl.int32)


@triton.jit
def _seal_keys(page: tl.tensor, tokens: Tokens, LAYOUT: tl.constexpr, STABLE: tl.constexpr) -> None:
    WORDS: tl.constexpr = LAYOUT.k_words
    _, _, scale, is_finite = _survey(tokens, LAYOUT.k_dim)
    tl.store(int4.part(page, LAYOUT.scales, tl.float32), tl.where(is_finite, scale, float("nan")))
    factor = tl.div_rn(1.0, scale)
    for first in range(0, WORDS, BLOCK):
        word = first + tl.arange(0, BLOCK)[None, :]
        packed = tl.zeros([PAGE, BLOCK], tl.int32)
        for quarter in tl.static_range(4):
            channel = quarter * WORDS + word
            wanted = (word < WORDS) & (channel < LAYOUT.k_dim)
            block = _load(tokens, channel, wanted & is_finite) * factor * KEY_UNIT
            least = tl.min(block, 0, keep_dims=True)
            most = tl.max(block, 0, keep_dims=True)
            if STABLE:
                low, step = _stable_grid(least, most)
            else:
                low, step = _grid(least, most, KEY_STEP_UNIT)
            packed |= _codes(block, low, step, wanted) << (4 * quarter)
            stored_step = tl.where(wanted, step * KEY_STEP_UNIT, 0.0)
            tl.store(int4.part(page, LAYOUT.k_steps, tl.float16) + channel, stored_step, word < WORDS)
            tl.store(int4.part(page, LAYOUT.k_lows, tl.float16) + channel, low, word < WORDS)
        tl.store(page + tl.arange(0, PAGE)[:, None] * WORDS + word, packed.to(tl.int16), word < WORDS)


@triton.jit
def _seal_values(page: tl.tensor, tokens: Tokens, LAYOUT: tl.constexpr) -> None:
    WORDS: tl.constexpr = LAYOUT.v_words
    token = tl.arange(0, PAGE)
    least, most, scale, is_finite = _survey(tokens, LAYOUT.v_dim)
    tl.store(int4.part(page, LAYOUT.scales, tl.float32) + 1, tl.where(is_finite, scale, float("nan")))
    factor = tl.div_rn(1.0, scale)
    least = tl.where(is_finite, least, 0.0) * factor * VALUE_UNIT
    most = tl.where(is_finite, most, 0.0) * factor * VALUE_UNIT
    low, step = _grid(least, most, 1.0)
    tl.store(int4.part(page, LAYOUT.v_steps, tl.float16) + token, step)
    tl.store(int4.part(page, LAYOUT.v_lows, tl.float16) + token, low)
    for first in range(0, WORDS, BLOCK):
        word = first + tl.arange(0, BLOCK)[None, :]
        packed = tl.zeros([PAGE, BLOCK], tl.int32)
        for quarter in tl.static_range(4):
            channel = quarter * WORDS + word
            wanted = (word < WORDS) & (channel < LAYOUT.v_dim)
            block = _load(tokens, channel, wanted & is_finite) * factor * VALUE_UNIT
            packed |= _codes(block, low[:, None], step[:, None], wanted) << (4 * quarter)
        tl.store(page + LAYOUT.v_codes + word * PAGE + token[:, None], packed.to(tl.int16), word < WORDS)


@triton.jit(do_not_specialize=_INTEGERS, do_not_specialize_on_alignment=_POINTERS)
def seal(
    k: View,
    v: View,
    open_k: View,
    open_v: View,
    sealed: tl.tensor,
    batch: tl.tensor,
    tokens: tl.tensor,
    cu_seqlens: tl.tensor | None,
    kv_lens: tl.tensor,
    page_table: tl.tensor,
    table_stride: tl.tensor,
    table_width: tl.tensor,
    pages: tl.tensor,
    open_table: tl.tensor,
    open_stride: tl.tensor,
    open_width: tl.tensor,
    open_pages: tl.tensor,
    HEADS: tl.constexpr,
    LAYOUT: tl.constexpr,
    STABLE: tl.constexpr,
    DEPENDENT: tl.constexpr,
) -> None:
    """Two programs for each head of each page that the new tokens may fill: one for its keys, one for its values."""
    if DEPENDENT:
        tl.extra.cuda.gdc_launch_dependents()
        tl.extra.cuda.gdc_wait()
    head = tl.program_id(0) // 2 % HEADS
    sequence, start, count, tile = find_queries(tl.program_id(0) // (2 * HEADS), cu_seqlens, batch, tokens, 1, PAGE)
    if (sequence < 0) | (sequence >= batch):
        return
    length = read_length(kv_lens + sequence, table_width * PAGE)
    earlier = length - count
    column = earlier // PAGE + tile
    if (earlier < 0) | ((column + 1) * PAGE > length):
        return
    target, is_kept = find_page(page_table + sequence.to(tl.int64) * table_stride, column, pages)
    if not is_kept:
        return

    source, has_source = find_page(open_table + sequence.to(tl.int64) * open_stride, column % open_width, open_pages)
    offset = tl.arange(0, PAGE)
    token = column * PAGE + offset - earlier  # among the new ones
    is_new = token >= 0
    is_old = (token < 0) & has_source
    outer = sequence if cu_seqlens is None else sequence * 0
    page = sealed + (target * HEADS + head) * LAYOUT.words
    if tl.program_id(0) % 2 == 0:
        old_keys = row_starts(open_k, source, offset, head)
        _seal_keys(page, Tokens(old_keys, is_old, row_starts(k, outer, start + token, head), is_new), LAYOUT, STABLE)
    else:
        old_values = row_starts(open_v, source, offset, head)
        _seal_values(page, Tokens(old_values, is_old, row_starts(v, outer, start + token, head), is_new), LAYOUT)


@triton.jit
def _copy(targets: tl.tensor, sources: tl.tensor, wanted: tl.tensor, DIM: tl.constexpr) -> None:
    channel = tl.arange(0, triton.next_power_of_2(DIM))[None, :]
    mask = wanted[:, None] & (channel < DIM)
    tl.store(targets[:, None] + channel, tl.load(sources[:, None] + channel, mask), mask)


@triton.jit(
    do_not_specialize=["batch", "tokens", "open_pages", "table_width", "open_stride", "open_width"],
    do_not_specialize_on_alignment=["cu_seqlens", "kv_lens", "open_table"],
)
def keep_open(
    k: View,
    v: View,
    open_k: View,
    open_v: View,
    batch: tl.tensor,
    tokens: tl.tensor,
    cu_seqlens: tl.tensor | None,
    kv_lens: tl.tensor,
    table_width: tl.tensor,
    open_table: tl.tensor,
    open_stride: tl.tensor,
    open_width: tl.tensor,
    open_pages: tl.tensor,
    HEADS: tl.constexpr,
    ROWS: tl.constexpr,
    LAYOUT: tl.constexpr,
    DEPENDENT: tl.constexpr,
) -> None:
    """Copies those of the new tokens that lie in their sequence's last `open_width` pages."""
    if DEPENDENT:
        tl.extra.cuda.gdc_launch_dependents()
        tl.extra.cuda.gdc_wait()
    head = tl.program_id(0) % HEADS
    sequence, start, count, tile = find_queries(tl.program_id(0) // HEADS, cu_seqlens, batch, tokens, 1, ROWS)
    if (sequence < 0) | (sequence >= batch):
        return
    length = read_length(kv_lens + sequence, table_width * PAGE)
    token = tile * ROWS + tl.arange(0, ROWS)
    index = length - count + token
    wanted = (token < count) & (count <= length) & (index // PAGE > (length - 1) // PAGE - open_width)
    page = tl.load(open_table + sequence.to(tl.int64) * open_stride + index // PAGE % open_width, wanted, -1)
    wanted = (page >= 0) & (page < open_pages)
    outer = sequence if cu_seqlens is None else sequence * 0
    _copy(row_starts(open_k, page, index % PAGE, head), row_starts(k, outer, start + token, head), wanted, LAYOUT.k_dim)
    _copy(row_starts(open_v, page, index % PAGE, head), row_starts(v, outer, start + token, head), wanted, LAYOUT.v_dim)
