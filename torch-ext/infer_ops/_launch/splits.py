"""Decides how the portable kernel's keys are split: alike for all sequences, or by a plan made on the device."""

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

    shares = max(_tuning.resident_programs(card, tiles) // per_tile, 1)
    shape = min(slots, p.batch * ceil_div(most_queries * group, tiles.rows)) + shares, kv_heads, tiles.rows, v_dim
    is_worth_it = keys > MAX_UNPLANNED_KEYS * count and 4 * torch.Size(shape).numel() <= p.scratch_bytes
    if most_queries == UNBOUNDED and not (is_worth_it and tiles.rows <= MAX_PLANNED_ROWS and can_plan(p)):
        out = p.q.new_empty((outer * tokens, heads, count, v_dim) if count > 1 else 0, dtype=torch.float32)
        return Splits(slots, count, None, out, out.new_empty(out.shape[:3]) if count > 1 else out)

    from .._device.attention.balance import make_plan

    plan, out = p.q.new_empty(shape[0], PLAN_FIELDS, dtype=torch.int32), p.q.new_empty(shape, dtype=torch.float32)
    runtime.launch(
        make_plan, len(plan), p.q.device, plan, len(plan), p.batch, tokens, p.capacity,
        p.cu_seqlens_q, p.cu_seqlens_k, p.kv_starts, p.kv_lens, reach, most_queries, shares, _tuning.MIN_SPLIT_KEYS,
        group, tiles.rows, p.fresh_k is not None, p.clear_padding and most_queries == UNBOUNDED, num_warps=8,
    )  # fmt: skip
    return Splits(len(plan), 1, plan, out, out.new_empty(shape[:3]))


def finish(problem: Problem, splits: Splits, dependent: bool) -> None:
    p = problem
    if splits.plan is not None:
        rows = min(splits.out.shape[2], p.q.shape[1] * p.q.shape[2] // p.k.shape[2])
        merge.merge_planned(p, splits.out, splits.lse, splits.plan, rows, dependent)
    elif splits.per_slot > 1:
        states = splits.out.permute(2, 0, 1, 3), splits.lse.permute(2, 0, 1)
        merge.merge_stack(p.out, p.lse, *states, False, None if p.clear_padding else p.cu_seqlens_q, dependent)
