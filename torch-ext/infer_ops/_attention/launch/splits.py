"""Decides how a tile's keys are split: alike for all sequences, or by a plan made on the device.

A slot is a place in the grid that a tile may take. A plan cuts all of a batch's keys into about equal shares, and gives
each split a slot of its own.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..._runtime import driver
from ..._runtime.card import Card
from ..._runtime.sizes import ceil_div
from ..call import UNBOUNDED, AttentionCall
from ..kernels.specs import PLAN_FIELDS, PLAN_SEQUENCES, Tiles
from ..merge import launch as merge
from . import arguments, tuning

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

    def arguments(self, card: Card, always_waits: bool = False) -> dict[str, Any]:
        """Of the attention kernel's launch. It starts early if it waits for the last kernel, as all do for a plan."""
        found = {"split_out": self.out, "split_lse": self.lse, "splits": self.per_slot, "plan": self.plan}
        if card.dependent_launch and (always_waits or self.plan is not None):
            found["launch_pdl"] = True
        return found


def can_plan(call: AttentionCall) -> bool:
    return (
        call.kv.is_ragged
        and 1 < call.queries.batch <= PLAN_SEQUENCES - 2
        and not call.tuning.num_splits
        and call.outputs.carry is None
    )


def prepare(
    call: AttentionCall, card: Card, tiles: Tiles, most_queries: int = UNBOUNDED, latent: bool = False
) -> Splits:
    """With `most_queries`, which needs `can_plan`, longer sequences are left out.

    The `latent` kernel's tiles are tall even for one query, and it folds segments in the partial results.
    """
    batch = call.queries.batch
    outer, tokens, heads, _ = call.queries.q.shape
    _, _, kv_heads, v_dim = call.kv.v.shape
    group = heads // kv_heads
    scratch_bytes = call.tuning.scratch_bytes

    # The host does not know a packed batch's lengths, so it takes them to be equal.
    busy_tiles = batch * ceil_div(ceil_div(outer * tokens * group, batch), tiles.rows)
    slots = busy_tiles
    if call.queries.is_packed:
        slots = tokens * group // tiles.rows + batch
        if call.outputs.clear_padding or (tiles.interior and not latent):
            slots += 2  # for the tokens around the sequences. `find_few_queries` has them last, so they can be left out
    programs_per_tile = kv_heads * ceil_div(v_dim, tiles.v_block)
    programs = busy_tiles * programs_per_tile
    full_card = FULL_WAVES * tuning.resident_programs(card, tiles)

    tile_reach = min(call.visibility.left + call.visibility.right + tiles.rows, UNBOUNDED)
    keys = call.kv.capacity
    if call.kv.cu_seqlens is not None:
        keys //= batch
    keys = min(keys, tile_reach)

    most_splits = scratch_bytes // (4 * outer * tokens * heads * (v_dim + 2))
    own_slots = min(slots, batch * ceil_div(most_queries * group, tiles.rows))
    most_shares = scratch_bytes // (4 * kv_heads * tiles.rows * v_dim) - own_slots
    if call.tuning.batch_invariant:
        # A split is one segment, so there are as many as may have keys, unless the tiles alone fill the card.
        wanted = tuning.segments(keys) if programs < full_card else 1
        shares = max(min(own_slots * wanted, most_shares, MAX_SEGMENT_SHARES), 1)
        count = call.tuning.num_splits or max(min(wanted, most_splits), 1)
        is_uneven = wanted > 1 and (count < wanted or busy_tiles * wanted > MAX_SEGMENT_SHARES)
    else:
        shares = max(tuning.resident_programs(card, tiles, planned=True) // programs_per_tile, 1)
        count = call.tuning.num_splits or tuning.key_splits(card, tiles, programs, keys, most_splits)
        is_uneven = keys > MAX_UNPLANNED_KEYS * count and not call.tuning.even_lengths

    is_tall_for_one_query = latent or group >= tiles.rows
    is_short = tiles.rows <= MAX_PLANNED_ROWS or (is_tall_for_one_query and busy_tiles < full_card)
    needs_plan = most_queries < UNBOUNDED
    if needs_plan or (is_uneven and is_short and shares <= most_shares and can_plan(call)):
        slots = own_slots + shares
        plan = _make_plan(call, card, slots, tiles.rows, tile_reach, most_queries, shares)
        return Splits(slots, 1, plan, *_partial_results(call, (slots, kv_heads, tiles.rows, v_dim)))

    has_partials = count > 1 or (latent and call.tuning.batch_invariant)
    partial_tokens = outer * tokens if has_partials else 0
    return Splits(slots, count, None, *_partial_results(call, (partial_tokens, heads, count, v_dim)))


def finish(call: AttentionCall, splits: Splits, dependent: bool) -> None:
    """Merges the partial results, if there are any."""
    outputs = call.outputs
    if splits.plan is not None:
        mean_tokens = ceil_div(call.queries.total_tokens, call.queries.batch)
        used_rows = min(splits.out.shape[2], mean_tokens * call.group)
        merge.merge_planned(call, splits.out, splits.lse, splits.plan, used_rows, dependent)
    elif splits.per_slot > 1:
        merge.merge_states(
            outputs.out,
            outputs.lse,
            splits.out.permute(2, 0, 1, 3),
            splits.lse.permute(2, 0, 1),
            cu_seqlens=None if outputs.clear_padding else call.queries.cu_seqlens,
            dependent=dependent,
        )


def _partial_results(call: AttentionCall, shape: tuple[int, ...]) -> tuple[Tensor, Tensor]:
    lse_dtype = torch.int64 if call.tuning.batch_invariant else torch.float32
    out = driver.scratch(call.queries.q, shape, torch.float32)
    lse = driver.scratch(call.queries.q, shape[:3], lse_dtype)
    return out, lse


def _make_plan(
    call: AttentionCall, card: Card, slots: int, rows: int, tile_reach: int, most_queries: int, shares: int
) -> Tensor:
    from ..kernels.balance import make_plan

    q = call.queries.q
    plan = driver.scratch(q, (slots, PLAN_FIELDS), torch.int32)
    driver.launch(
        make_plan,
        slots,
        q.device,
        plan=plan,
        slots=slots,
        **arguments.lengths(call),
        reach=tile_reach,
        most_queries=most_queries,
        shares=shares,
        least_keys=1 if call.tuning.batch_invariant else tuning.MIN_SPLIT_KEYS,
        GROUP=call.group,
        ROWS=rows,
        HAS_FRESH=call.kv.fresh_k is not None,
        SEGMENTS=call.tuning.batch_invariant,
        PADDING=call.outputs.clear_padding and most_queries == UNBOUNDED,
        **driver.chained(card),
        num_warps=8,
    )
    return plan
