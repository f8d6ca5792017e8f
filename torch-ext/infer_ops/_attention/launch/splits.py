"""Decides how a tile's keys are split: alike for all sequences, or by a plan made on the device."""

from typing import NamedTuple

import torch
from torch import Tensor

from ..._runtime import driver
from ..._runtime.card import Card
from ..._runtime.sizes import ceil_div
from ..call import UNBOUNDED, Problem
from ..kernels.specs import PLAN_FIELDS, PLAN_SEQUENCES, Tiles
from ..merge import launch as merge
from . import tuning

MAX_UNPLANNED_KEYS = 1024  # in a split. Up to here, waiting for the longest costs about as much as planning
MAX_PLANNED_ROWS = 32  # sequences with more fill the card with their tiles
FULL_WAVES = 8  # with so many tiles for each place on the card, the last ones add little time
MAX_SEGMENT_SHARES = 768  # an idle split costs time too


class Splits(NamedTuple):
    slots: int
    per_slot: int
    plan: Tensor | None
    out: Tensor  # fp32 partial results
    lse: Tensor  # with segments, int64
    options: dict[str, bool]  # of the attention kernel's launch


def can_plan(problem: Problem) -> bool:
    p = problem
    has_lengths = any(x is not None for x in (p.cu_seqlens_k, p.kv_starts, p.kv_lens))
    return has_lengths and 1 < p.batch <= PLAN_SEQUENCES - 2 and not p.num_splits and p.carry is None


def prepare(problem: Problem, card: Card, tiles: Tiles, most_queries: int = UNBOUNDED, latent: bool = False) -> Splits:
    """With `most_queries`, which needs `can_plan`, longer sequences are left out.

    The `latent` kernel's tiles are tall even for one query, and it folds segments in the partial results.
    """
    p = problem
    (outer, tokens, heads, _), (_, _, kv_heads, v_dim) = p.q.shape, p.v.shape
    group, per_tile = heads // kv_heads, kv_heads * ceil_div(v_dim, tiles.v_block)
    busy = p.batch * ceil_div(ceil_div(outer * tokens * group, p.batch), tiles.rows)
    slots = busy if p.cu_seqlens_q is None else tokens * group // tiles.rows + p.batch + 2
    reach = min(p.left + p.right + tiles.rows, UNBOUNDED)
    keys = min(p.capacity if p.cu_seqlens_k is None else p.capacity // p.batch, reach)
    room = p.scratch_bytes // (4 * outer * tokens * heads * (v_dim + 2))
    is_needed, resident = most_queries < UNBOUNDED, tuning.resident_programs(card, tiles)
    own_slots = min(slots, p.batch * ceil_div(most_queries * group, tiles.rows))
    most_shares = p.scratch_bytes // (4 * kv_heads * tiles.rows * v_dim) - own_slots
    if p.batch_invariant:
        # A split is one segment, so there are as many as may have keys, unless the tiles alone fill the card.
        wanted = tuning.segments(keys) if busy * per_tile < FULL_WAVES * resident else 1
        shares = max(min(own_slots * wanted, most_shares, MAX_SEGMENT_SHARES), 1)
        count = p.num_splits or max(min(wanted, room), 1)
        is_uneven = wanted > 1 and (count < wanted or busy * wanted > MAX_SEGMENT_SHARES)
    else:
        shares = max(tuning.resident_programs(card, tiles, planned=True) // per_tile, 1)
        count = p.num_splits or tuning.key_splits(card, tiles, busy * per_tile, keys, room)
        is_uneven = keys > MAX_UNPLANNED_KEYS * count

    is_short = tiles.rows <= MAX_PLANNED_ROWS or ((latent or group >= tiles.rows) and busy < resident * FULL_WAVES)
    if is_needed or (is_uneven and is_short and shares <= most_shares and can_plan(p)):
        return _plan(p, card, (own_slots + shares, kv_heads, tiles.rows, v_dim), reach, most_queries, shares)
    has_partials = count > 1 or (latent and p.batch_invariant)
    return Splits(slots, count, None, *_partials(p, (outer * tokens * has_partials, heads, count, v_dim)), {})


def _partials(problem: Problem, shape: tuple[int, ...]) -> tuple[Tensor, Tensor]:
    level = torch.int64 if problem.batch_invariant else torch.float32
    return driver.scratch(problem.q, shape, torch.float32), driver.scratch(problem.q, shape[:3], level)


def _plan(problem: Problem, card: Card, shape: tuple[int, ...], reach: int, most_queries: int, shares: int) -> Splits:
    """`shape` is that of the partial results: `[slots, KV heads, rows of a tile, Dv]`."""
    from ..kernels.balance import make_plan

    p, (slots, kv_heads, rows, _), (_, tokens, heads, _) = problem, shape, problem.q.shape
    plan = driver.scratch(p.q, (slots, PLAN_FIELDS), torch.int32)
    least_keys = 1 if p.batch_invariant else tuning.MIN_SPLIT_KEYS
    driver.launch(
        make_plan, slots, p.q.device, plan, slots, p.batch, tokens, p.capacity,
        p.cu_seqlens_q, p.cu_seqlens_k, p.kv_starts, p.kv_lens, reach, most_queries, shares, least_keys,
        heads // kv_heads, rows, p.fresh_k is not None, p.batch_invariant,
        p.clear_padding and most_queries == UNBOUNDED, card.dependent_launch, num_warps=8,
    )  # fmt: skip
    return Splits(slots, 1, plan, *_partials(p, shape), {"launch_pdl": True} if card.dependent_launch else {})


def finish(problem: Problem, splits: Splits, dependent: bool) -> None:
    p = problem
    if splits.plan is not None:
        rows = min(splits.out.shape[2], p.q.shape[1] * p.q.shape[2] // p.k.shape[2])
        merge.merge_planned(p, splits.out, splits.lse, splits.plan, rows, dependent)
    elif splits.per_slot > 1:
        states = splits.out.permute(2, 0, 1, 3), splits.lse.permute(2, 0, 1)
        merge.merge_stack(p.out, p.lse, *states, False, None if p.clear_padding else p.cu_seqlens_q, dependent)
