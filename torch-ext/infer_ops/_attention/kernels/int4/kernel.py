"""Attention over a 4-bit cache. A query reads its own page from the open pages, and all earlier ones sealed."""

import triton
import triton.language as tl

from ...._kv.kernels.int4 import PAGE
from ...._kv.kernels.pages import row_starts
from ...._kv.kernels.sequences import read_length
from ...._runtime.kernels.specs import View
from .. import balance
from ..common import reach, segments, softmax
from ..common.softmax import LOG2_E
from .sweep import Rows, Scales, over_open, over_sealed

OPEN_COST = tl.constexpr(4)  # an exact key takes as long as this many sealed ones
_INTEGERS = [
    "splits",
    "batch",
    "tokens",
    "capacity",
    "table_stride",
    "pages",
    "open_stride",
    "open_width",
    "open_pages",
    "left",
    "right",
]
_POINTERS = ["lse", "carry_lse", "kv_lens", "page_table", "open_table", "key_ranges", "sinks"]


@triton.jit
def _cut_into_strips(SPEC: tl.constexpr) -> tl.tuple:
    """For each strip, the numbers of its rows within the tile."""
    strips = (tl.arange(0, SPEC.first_strip),)
    if SPEC.rows > SPEC.first_strip:
        strips = strips + (tl.arange(SPEC.first_strip, SPEC.rows),)
    return strips


@triton.jit
def _find_rows(
    row: tl.tensor,
    q: View,
    sequence: tl.tensor,
    kv_head: tl.tensor,
    q_count: tl.tensor,
    length: tl.tensor,
    left: tl.tensor,
    right: tl.tensor,
    key_ranges: tl.tensor | None,  # from the sequence's first query on
    GROUP: tl.constexpr,
) -> Rows:
    token = row // GROUP
    head = kv_head * GROUP + row % GROUP
    valid = token < q_count
    position = length - q_count + token
    first = tl.maximum(reach.first_key(position, left), 0)
    end = tl.minimum(reach.last_key(position, right) + 1, length)
    if key_ranges is not None:
        first = tl.maximum(first, reach.clamp(tl.load(key_ranges + 2 * token, valid, 0)))
        end = tl.minimum(end, reach.clamp(tl.load(key_ranges + 2 * token + 1, valid, 0)))
    open_from = tl.where(right > 0, length, tl.maximum(position, 0)) // PAGE * PAGE
    return Rows(token, head, row_starts(q, sequence, token, head), valid, first, end, open_from)


@triton.jit
def _bounds(strips: tl.tuple) -> tuple[tl.tensor, ...]:
    """The first key and the end of those that some row reads from sealed pages, and then from open pages."""
    sealed_low = reach.NO_KEY
    sealed_high = 0
    open_low = reach.NO_KEY
    open_high = 0
    for n in tl.static_range(len(strips)):
        rows = strips[n]
        low, high, _, _ = reach.bounds(rows.first, tl.minimum(rows.end, rows.open_from), rows.valid)
        sealed_low = tl.minimum(sealed_low, low)
        sealed_high = tl.maximum(sealed_high, high)
        low, high, _, _ = reach.bounds(tl.maximum(rows.first, rows.open_from), rows.end, rows.valid)
        open_low = tl.minimum(open_low, low)
        open_high = tl.maximum(open_high, high)
    return sealed_low, sealed_high, open_low, open_high


@triton.jit(do_not_specialize=_INTEGERS, do_not_specialize_on_alignment=_POINTERS)
def attend(
    q: View,
    out: View,
    lse: tl.tensor | None,
    carry: View | None,
    carry_lse: tl.tensor | None,
    sealed: tl.tensor,
    open_k: View,
    open_v: View,
    split_out: tl.tensor,  # these four are as in the portable kernel
    split_lse: tl.tensor,
    splits: tl.tensor,
    plan: tl.tensor | None,
    batch: tl.tensor,
    tokens: tl.tensor,
    capacity: tl.tensor,
    kv_lens: tl.tensor,
    page_table: tl.tensor,
    table_stride: tl.tensor,
    pages: tl.tensor,
    open_table: tl.tensor,
    open_stride: tl.tensor,
    open_width: tl.tensor,
    open_pages: tl.tensor,
    left: tl.tensor,
    right: tl.tensor,
    key_ranges: tl.tensor | None,
    scale: tl.tensor,
    softcap: tl.tensor,
    sinks: tl.tensor | None,
    SPEC: tl.constexpr,
) -> None:
    """One program for each tile of rows, split of the keys, and KV head. The last split has the open pages."""
    ROWS: tl.constexpr = SPEC.rows
    GROUP: tl.constexpr = SPEC.group
    KV_HEADS: tl.constexpr = SPEC.kv_heads
    LAYOUT: tl.constexpr = SPEC.layout
    V_BLOCK: tl.constexpr = SPEC.v_block
    if SPEC.dependent_launch:
        tl.extra.cuda.gdc_wait()  # first, since the merge reads the plan as soon as it starts
        tl.extra.cuda.gdc_launch_dependents()
    program = tl.program_id(0)
    kv_head = program % KV_HEADS
    slots = tl.num_programs(0) // (KV_HEADS * splits)
    slot = (tl.num_programs(0) - 1 - program) // (KV_HEADS * splits)
    sequence, _, q_count, tile, split, splits = balance.find_tile(
        slot, slots, program // KV_HEADS % splits, splits, plan, None, batch, tokens, GROUP, ROWS, True
    )
    if tile * ROWS >= q_count * GROUP:
        return

    length = read_length(kv_lens + sequence, capacity)
    own_ranges = None if key_ranges is None else key_ranges + 2 * sequence * tokens
    in_tile = _cut_into_strips(SPEC)
    strips = [
        _find_rows(tile * ROWS + row, q, sequence, kv_head, q_count, length, left, right, own_ranges, GROUP)
        for row in in_tile
    ]
    scales = Scales(scale * LOG2_E, softcap * LOG2_E)

    sealed_low, sealed_high, open_low, open_high = _bounds(strips)
    first_block = sealed_low // SPEC.keys
    blocks = tl.maximum(tl.cdiv(sealed_high, SPEC.keys) - first_block, 0)
    work = blocks + tl.maximum(open_high - open_low, 0) * OPEN_COST // SPEC.keys
    own_first = first_block + split * work // splits
    own_end = first_block + tl.minimum((split + 1) * work // splits, blocks)

    head_start = sealed + kv_head * LAYOUT.words
    table = page_table + sequence.to(tl.int64) * table_stride
    states = over_sealed(strips, scales, head_start, table, pages, own_first, own_end, SPEC)
    open_table += sequence.to(tl.int64) * open_stride
    open_high = tl.where(split == splits - 1, open_high, 0)
    for n in tl.static_range(len(strips)):
        rows = strips[n]
        acc, peak, total = over_open(
            states[n],
            rows,
            scales,
            open_k,
            open_v,
            kv_head,
            open_table,
            open_width,
            open_pages,
            open_low,
            open_high,
            SPEC,
        )

        decay = 1.0
        if sinks is not None:
            sink = tl.where(split == 0, tl.load(sinks + rows.head).to(tl.float32) * LOG2_E, float("-inf"))
            peak, total, decay, _ = segments.shares(peak, total, sink, 1.0)
        flat_row = (sequence * tokens + rows.token).to(tl.int64) * (KV_HEADS * GROUP) + rows.head
        if carry is not None:
            carried_lse = tl.load(carry_lse + flat_row, rows.valid & (split == 0), float("-inf")) * LOG2_E
            peak, total, own_weight, carried_weight = segments.shares(peak, total, carried_lse, 1.0)
            decay *= own_weight
        normaliser, row_lse = softmax.finish(peak, total)

        place = flat_row * splits + split
        if plan is not None:
            place = (slot.to(tl.int64) * KV_HEADS + kv_head) * ROWS + in_tile[n]
        word = tl.arange(0, V_BLOCK)[:, None]
        for quarter in tl.static_range(4):
            channel = quarter * LAYOUT.v_words + word
            inside = rows.valid[None, :] & (word < LAYOUT.v_words) & (channel < LAYOUT.v_dim)
            result = acc[quarter] * (normaliser * decay)[None, :]
            if carry is not None:
                carry_rows = row_starts(carry, sequence, rows.token, rows.head)[None, :]
                carried = tl.load(carry_rows + channel, inside & (carried_lse != float("-inf"))[None, :], 0.0)
                result += carried * (normaliser * carried_weight)[None, :]
            if splits > 1:
                tl.store(split_out + place[None, :] * LAYOUT.v_dim + channel, result, inside)
            else:
                tl.store(row_starts(out, sequence, rows.token, rows.head)[None, :] + channel, result, inside)
        if splits > 1:
            tl.store(split_lse + place, row_lse, rows.valid)
        elif lse is not None:
            tl.store(lse + flat_row, row_lse, rows.valid)
