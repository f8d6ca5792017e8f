"""Shares the work out. An item is one head's tile of queries; the producer and the consumers each work out the same.

A lane is one head of one batch entry. Lanes are taken in sections whose keys fit in L2, and a section's items are
ordered by length. Programs take items in a zigzag, so a long item in one round meets a short one in the next.
Sections alternate in direction, which keeps neighbouring items alike and ends on the shortest.
"""

from typing import Any, NamedTuple

from ..attention.sequences import find_keys, find_queries
from .versions import gl, jit


class Work(NamedTuple):
    lanes: Any
    section_lanes: Any
    slots: Any  # tiles in a lane, idle ones included
    batch: Any
    tokens: Any
    capacity: Any
    right: Any
    cu_seqlens_q: Any
    cu_seqlens_k: Any
    kv_starts: Any
    kv_lens: Any


class Item(NamedTuple):
    head: Any
    q_outer: Any
    q_first: Any  # the tile's first token; it is idle if this reaches q_end
    q_end: Any
    kv_outer: Any
    kv_start: Any
    keys: Any  # how many its last row sees
    first_row_keys: Any  # how many its first row sees; may be negative or above `keys`
    blocks: Any  # at least 1, so that rows without keys are written like any others


@jit
def rounds(work: Work) -> gl.tensor:
    items, programs = work.lanes * work.slots, gl.num_programs(0)
    whole = items // programs
    return whole + (_index(whole) < items).to(gl.int32)


@jit
def _index(turn: gl.tensor) -> gl.tensor:
    program, programs = gl.program_id(0), gl.num_programs(0)
    return turn * programs + gl.where(turn % 2 == 0, program, programs - 1 - program)


@jit
def item(work: Work, turn: gl.tensor, SPEC: gl.constexpr) -> Item:
    index = _index(turn)
    section, rest = index // (work.section_lanes * work.slots), index % (work.section_lanes * work.slots)
    first_lane = section * work.section_lanes
    width = gl.minimum(work.section_lanes, work.lanes - first_lane)
    lane, slot = first_lane + rest % width, rest // width
    sections_left = (work.lanes - 1 - first_lane) // work.section_lanes
    slot = gl.where(sections_left % 2 == 0, work.slots - 1 - slot, slot)

    q_outer = lane // SPEC.heads
    sequence, q_start, q_count, tile = find_queries(
        q_outer * work.slots + slot, work.cu_seqlens_q, work.batch, work.tokens, 1, SPEC.rows
    )
    is_real = (sequence >= 0) & (sequence < work.batch)
    sequence = gl.where(is_real, sequence, 0)
    kv_start, keys = find_keys(sequence, work.cu_seqlens_k, work.kv_starts, work.kv_lens, work.capacity)
    first_row_keys = keys - q_count + tile * SPEC.rows + work.right + 1
    keys = gl.where(is_real, gl.maximum(gl.minimum(keys, first_row_keys + SPEC.rows - 1), 0), 0)
    blocks = gl.maximum((keys + SPEC.keys - 1) // SPEC.keys, 1)
    kv_outer = sequence if work.cu_seqlens_k is None else sequence * 0
    q_first, q_end = q_start + tile * SPEC.rows, q_start + q_count
    return Item(lane % SPEC.heads, q_outer, q_first, q_end, kv_outer, kv_start, keys, first_row_keys, blocks)
