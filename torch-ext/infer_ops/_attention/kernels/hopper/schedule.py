"""Shares the work out. An item is one head's tile of queries; the producer and the consumers each work out the same.

A lane is one head of one batch entry. Lanes are taken in sections whose keys fit in L2, and a section's items are
ordered by length. Programs take items in a zigzag, so a long item in one round meets a short one in the next.
Sections alternate in direction, which keeps neighbouring items alike and ends on the shortest.

With `sequence_slots`, each packed sequence has that many slots in a lane, and a program has one slot. If the sequence
has more tiles than slots, they take them in turns.
"""

from typing import Any, NamedTuple

from ...._kv.kernels.sequences import find_keys, find_queries, own_tokens
from ..common import reach
from . import lists
from .versions import gl, jit


class Work(NamedTuple):
    lanes: Any
    section_lanes: Any
    slots: Any  # tiles in a lane, idle ones included
    sequence_slots: Any  # or 0
    batch: Any
    tokens: Any
    capacity: Any
    left: Any
    right: Any
    least_queries: Any  # sequences with fewer are left to the portable kernel
    cu_seqlens_q: Any
    cu_seqlens_k: Any
    kv_starts: Any
    kv_lens: Any
    key_ranges: Any
    lists: Any
    list_bits: Any
    list_width: Any


class Item(NamedTuple):
    """Its keys are counted from the first that any of its rows sees, or where blocks are fixed, from its block."""

    head: Any
    sequence: Any
    position: Any  # of its first row
    q_outer: Any
    q_first: Any  # the tile's first token; it is idle if this reaches q_end
    q_end: Any
    kv_outer: Any
    kv_start: Any
    origin: Any  # the index of its key 0 in the sequence
    unseen: Any  # how many of its first keys no row sees; they may not be read
    keys: Any  # how many its last row sees
    cached: Any  # how many come before the fresh ones
    fresh_shift: Any  # from a fresh key to its token
    first_row_start: Any  # its first row sees the keys from here on; at most `unseen`, unless there are none
    first_row_end: Any  # and those before this; may be negative or above `keys`
    shared_start: Any  # with ranges, every row sees the keys from here on
    shared_end: Any  # and before this
    blocks: Any  # at least 1, so that rows without keys are written like any others
    tile: Any  # with lists, the number of its own
    partial: Any  # how many of its first blocks need their bits
    listed: Any  # `blocks`, or 0
    is_real: Any  # False for the rows outside every sequence


@jit
def rounds(work: Work, SPEC: gl.constexpr) -> gl.tensor:
    """How many items this program takes."""
    items = work.lanes * work.slots
    programs = gl.num_programs(0)
    whole = items // programs
    count = whole + (_index(whole) < items).to(gl.int32)
    if SPEC.may_be_even:
        if work.sequence_slots > 0:
            _, _, _, _, q_count, tile = _find_even_tile(work, 0, SPEC)
            tiles_left = gl.maximum(gl.cdiv(q_count, 64 * SPEC.consumers) - tile, 0)
            count = gl.cdiv(tiles_left, work.sequence_slots)
    return count


@jit
def _index(turn: gl.tensor) -> gl.tensor:
    program = gl.program_id(0)
    programs = gl.num_programs(0)
    return turn * programs + gl.where(turn % 2 == 0, program, programs - 1 - program)


@jit
def read_ranges(work: Work, q_outer: gl.tensor, token: gl.tensor, q_end: gl.tensor) -> tuple[gl.tensor, gl.tensor]:
    """Each row's first key and its end. Rows from `q_end` on have no keys."""
    own = work.key_ranges + 2 * (q_outer * work.tokens + token)
    return reach.clamp(gl.load(own, token < q_end, 0)), reach.clamp(gl.load(own + 1, token < q_end, 0))


@jit
def _range_bounds(
    work: Work, q_outer: gl.tensor, q_first: gl.tensor, q_end: gl.tensor, position: gl.tensor, ROWS: gl.constexpr
) -> tuple[gl.tensor, ...]:
    """Each warp reads all of the tile's rows, so that none waits for another."""
    LAYOUT: gl.constexpr = gl.BlockedLayout([ROWS // 32], [32], [gl.num_warps()], [0])
    row = gl.arange(0, ROWS, LAYOUT)
    first, end = read_ranges(work, q_outer, q_first + row, q_end)
    first = gl.maximum(first, reach.first_key(position + row, work.left))
    end = gl.minimum(end, reach.last_key(position + row, work.right) + 1)
    return reach.bounds(first, end, q_first + row < q_end)


@jit
def _lane_and_slot(work: Work, index: gl.tensor) -> tuple[gl.tensor, gl.tensor]:
    section = index // (work.section_lanes * work.slots)
    rest = index % (work.section_lanes * work.slots)
    first_lane = section * work.section_lanes
    width = gl.minimum(work.section_lanes, work.lanes - first_lane)
    slot = rest // width
    sections_left = (work.lanes - 1 - first_lane) // work.section_lanes
    return first_lane + rest % width, gl.where(sections_left % 2 == 0, work.slots - 1 - slot, slot)


@jit
def _find_any_tile(work: Work, turn: gl.tensor, SPEC: gl.constexpr) -> tuple[gl.tensor, ...]:
    lane, slot = _lane_and_slot(work, _index(turn))
    flat_slot = lane // SPEC.heads * work.slots + slot
    sequence, q_start, q_count, tile = find_queries(
        flat_slot, work.cu_seqlens_q, work.batch, work.tokens, 1, 64 * SPEC.consumers
    )
    return lane, slot, sequence, q_start, q_count, tile


@jit
def _find_even_tile(work: Work, turn: gl.tensor, SPEC: gl.constexpr) -> tuple[gl.tensor, ...]:
    lane, slot = _lane_and_slot(work, gl.program_id(0))
    sequence = slot // work.sequence_slots
    if SPEC.clear_padding:
        sequence -= 1  # the tokens before the first sequence have slots too
    q_start, q_count = own_tokens(sequence, work.cu_seqlens_q, work.batch, work.tokens)
    return lane, slot, sequence, q_start, q_count, slot % work.sequence_slots + turn * work.sequence_slots


@jit
def _find_tile(work: Work, turn: gl.tensor, SPEC: gl.constexpr) -> tuple[gl.tensor, ...]:
    """The lane and the slot, and what `find_queries` gives."""
    if not SPEC.may_be_even:
        found = _find_any_tile(work, turn, SPEC)
    elif work.sequence_slots > 0:
        found = _find_even_tile(work, turn, SPEC)
    else:
        found = _find_any_tile(work, turn, SPEC)
    return found


@jit
def item(work: Work, turn: gl.tensor, SPEC: gl.constexpr) -> Item:
    ROWS: gl.constexpr = 64 * SPEC.consumers
    lane, slot, sequence, q_start, q_count, tile = _find_tile(work, turn, SPEC)
    q_outer = lane // SPEC.heads
    is_real = (sequence >= 0) & (sequence < work.batch)
    sequence = gl.where(is_real, sequence, 0)
    kv_start, cached = find_keys(sequence, work.cu_seqlens_k, work.kv_starts, work.kv_lens, work.capacity)
    keys = cached + q_count if SPEC.fresh else cached
    position = keys - q_count + tile * ROWS
    last_key = reach.last_key(position, work.right)  # of the first row
    keys = gl.where(is_real, gl.maximum(gl.minimum(keys, last_key + ROWS), 0), 0)
    is_ours = gl.where(is_real, q_count >= work.least_queries, SPEC.clear_padding)
    q_first = q_start + tile * ROWS
    q_end = gl.where(is_ours, q_start + q_count, 0)
    shared_start = keys * 0
    shared_end = keys
    if SPEC.ranges:
        first_seen, end, shared_start, shared_end = _range_bounds(work, q_outer, q_first, q_end, position, ROWS)
        keys = gl.where(first_seen < keys, gl.minimum(keys, end), 0)
        first_seen = gl.minimum(first_seen, keys)
    elif SPEC.window:
        first_seen = gl.minimum(gl.maximum(reach.first_key(position, work.left), 0), keys)
    else:
        first_seen = keys * 0
    low = first_seen
    if SPEC.invariant or (SPEC.ranges and SPEC.page_size and not SPEC.gather):
        low = first_seen & -SPEC.keys  # rounded down to a whole block
    blocks = gl.maximum((keys - low + SPEC.keys - 1) // SPEC.keys, 1)
    list_tile = blocks
    partial = blocks
    listed = blocks
    if SPEC.list_lanes:
        list_tile = (q_outer * work.slots + slot) * SPEC.list_lanes + lane % SPEC.list_lanes
        partial, listed = lists.counts(work, list_tile)
        blocks = gl.maximum(listed, 1)
    kv_outer = sequence if work.cu_seqlens_k is None else sequence * 0
    return Item(
        head=lane % SPEC.heads,
        sequence=sequence,
        position=position - low,
        q_outer=q_outer,
        q_first=q_first,
        q_end=q_end,
        kv_outer=kv_outer,
        kv_start=kv_start + low,
        origin=low,
        unseen=first_seen - low,
        keys=keys - low,
        cached=gl.maximum(cached - low, 0),
        fresh_shift=q_start - cached + low,
        first_row_start=reach.first_key(position, work.left) - low,
        first_row_end=last_key + 1 - low,
        shared_start=shared_start - low,
        shared_end=gl.minimum(shared_end, keys) - low,
        blocks=blocks,
        tile=list_tile,
        partial=partial,
        listed=listed,
        is_real=is_real,
    )
