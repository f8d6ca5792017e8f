"""Decides how the portable kernel's keys are split: alike for all sequences, or by a plan made on the device."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from .. import _tuning
from .._device.specs import PLAN_FIELDS, PLAN_SEQUENCES, Tiles
from .._problem import UNBOUNDED, Problem
from .._tuning import Card, ceil_div
from . import merge, runtime

MAX_UNPLANNED_KEYS = 1024  # in a split. Up to here, waiting for the longest costs about as much as planning
MAX_PLANNED_ROWS = 32  # sequences with more fill the card with their tiles


class Splits(NamedTuple):
    slots: int
    per_slot: int
    plan: Tensor | None
    out: Tensor  # fp32 partial results
    lse: Tensor


def can_plan(problem: Problem) -> bool:
    p = problem
    has_lengths = any(x is not None for x in (p.cu_seqlens_k, p.kv_starts, p.kv_lens))
    return has_lengths and 1 < p.batch <= PLAN_SEQUENCES - 2 and not p.num_splits and p.carry is None


def prepare(problem: Problem, card: Card, tiles: Tiles, most_queries: int = UNBOUNDED) -> Splits:
    """With `most_queries`, which needs `can_plan`, longer sequences are left out."""
    p = problem
    (outer, tokens, heads, _), (_, _, kv_heads, v_dim) = p.q.shape, p.v.shape
    group, per_tile = heads // kv_heads, kv_heads * ceil_div(v_dim, tiles.v_block)
    busy = p.batch * ceil_div(ceil_div(outer * tokens * group, p.batch), tiles.rows)
    slots = busy if p.cu_seqlens_q is None else tokens * group // tiles.rows + p.batch + 2
    reach = min(p.left + p.right + tiles.rows, UNBOUNDED)
    keys = min(p.capacity if p.cu_seqlens_k is None else p.capacity // p.batch, reach)
    room = p.scratch_bytes // (4 * outer * tokens * heads * (v_dim + 1))
    count = p.num_splits or _tuning.key_splits(card, tiles, busy * per_tile, keys, room)

    is_needed = most_queries < UNBOUNDED
    if is_needed or (keys > MAX_UNPLANNED_KEYS * count and tiles.rows <= MAX_PLANNED_ROWS and can_plan(p)):
        shares = max(_tuning.resident_programs(card, tiles) // per_tile, 1)
        shape = min(slots, p.batch * ceil_div(most_queries * group, tiles.rows)) + shares, kv_heads, tiles.rows, v_dim
        if is_needed or 4 * math.prod(shape) <= p.scratch_bytes:
            return _plan(p, shape, reach, most_queries, shares)
    out = p.q.new_empty((outer * tokens, heads, count, v_dim) if count > 1 else 0, dtype=torch.float32)
    return Splits(slots, count, None, out, out.new_empty(out.shape[:3]) if count > 1 else out)


def _plan(problem: Problem, shape: tuple[int, ...], reach: int, most_queries: int, shares: int) -> Splits:
    """`shape` is that of the partial results: `[slots, KV heads, rows of a tile, Dv]`."""
    from .._device.attention.balance import make_plan

    p, (slots, kv_heads, rows, _), (_, tokens, heads, _) = problem, shape, problem.q.shape
    plan, out = p.q.new_empty(slots, PLAN_FIELDS, dtype=torch.int32), p.q.new_empty(shape, dtype=torch.float32)
    runtime.launch(
        make_plan, slots, p.q.device, plan, slots, p.batch, tokens, p.capacity,
        p.cu_seqlens_q, p.cu_seqlens_k, p.kv_starts, p.kv_lens, reach, most_queries, shares, _tuning.MIN_SPLIT_KEYS,
        heads // kv_heads, rows, p.fresh_k is not None, p.clear_padding and most_queries == UNBOUNDED, num_warps=8,
    )  # fmt: skip
    return Splits(slots, 1, plan, out, out.new_empty(shape[:3]))


def finish(problem: Problem, splits: Splits, dependent: bool) -> None:
    p = problem
    if splits.plan is not None:
        rows = min(splits.out.shape[2], p.q.shape[1] * p.q.shape[2] // p.k.shape[2])
        merge.merge_planned(p, splits.out, splits.lse, splits.plan, rows, dependent)
    elif splits.per_slot > 1:
        states = splits.out.permute(2, 0, 1, 3), splits.lse.permute(2, 0, 1)
        merge.merge_stack(p.out, p.lse, *states, False, None if p.clear_padding else p.cu_seqlens_q, dependent)
