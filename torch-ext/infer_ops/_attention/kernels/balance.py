"""Shares a ragged batch out on the device: each sequence gets splits in proportion to its keys.

The plan has one entry for each slot. A tile's splits take neighbouring slots, and the first slots are idle: kernels
start from the last, and an idle program would hold up a busy one.
"""

import triton
import triton.language as tl

from ..._kv.kernels.sequences import find_few_queries, find_keys, find_queries, own_tokens
from .common import segments
from .specs import PLAN_FIELDS, PLAN_SEQUENCES

FIELDS = tl.constexpr(PLAN_FIELDS)
SEQUENCES = tl.constexpr(PLAN_SEQUENCES)


@triton.jit
def _pick(values: tl.tensor, chosen: tl.tensor) -> tl.tensor:
    return tl.sum(tl.where(chosen, values, 0))


@triton.jit(
    do_not_specialize=["slots", "batch", "tokens", "capacity", "reach", "most_queries", "shares", "least_keys"],
    do_not_specialize_on_alignment=["cu_seqlens_q", "cu_seqlens_k", "kv_starts", "kv_lens"],
)
def make_plan(
    plan: tl.tensor,
    slots: tl.tensor,
    batch: tl.tensor,
    tokens: tl.tensor,
    capacity: tl.tensor,
    cu_seqlens_q: tl.tensor | None,
    cu_seqlens_k: tl.tensor | None,
    kv_starts: tl.tensor | None,
    kv_lens: tl.tensor | None,
    reach: tl.tensor,  # the most keys that a tile sees
    most_queries: tl.tensor,  # longer sequences get no slot
    shares: tl.tensor,  # into how many to cut all the keys
    least_keys: tl.tensor,
    GROUP: tl.constexpr,
    ROWS: tl.constexpr,
    HAS_FRESH: tl.constexpr,
    SEGMENTS: tl.constexpr,  # whether keys are counted in segments
    PADDING: tl.constexpr,  # whether the tokens around the sequences get tiles, as the sequences -1 and `batch`
    DEPENDENT: tl.constexpr,  # it starts before the last kernel ends, and the attention kernel before it does
) -> None:
    """Each program works the whole batch out, and writes its own slot."""
    if DEPENDENT:
        tl.extra.cuda.gdc_launch_dependents()
        tl.extra.cuda.gdc_wait()
    slot = tl.program_id(0)
    sequence = tl.arange(0, SEQUENCES) - 1
    is_real = (sequence >= 0) & (sequence < batch)
    nearest_real = tl.minimum(tl.maximum(sequence, 0), batch - 1)
    q_start = sequence * 0
    q_count = tl.where(is_real, tokens, 0)
    if cu_seqlens_q is not None:
        q_start, q_count = own_tokens(tl.minimum(sequence, batch), cu_seqlens_q, batch, tokens)
        q_count = tl.where(is_real | ((sequence <= batch) & PADDING), tl.maximum(q_count, 0), 0)
    _, keys = find_keys(nearest_real, cu_seqlens_k, kv_starts, kv_lens, capacity)
    if HAS_FRESH:
        keys += q_count
    keys = tl.where(is_real, tl.minimum(keys, reach), 0)
    if SEGMENTS:
        keys = segments.count(keys)
    keys = keys.to(tl.float32)
    tiles = tl.where(q_count <= most_queries, tl.cdiv(q_count * GROUP, ROWS), 0)
    share = tl.maximum(tl.sum(keys * tiles) / shares, least_keys)
    nearest = tl.maximum((keys / share + 0.5).to(tl.int32), 1)
    fewer = tl.maximum((keys / share).to(tl.int32), 1)
    splits = nearest
    if tl.sum(tiles * nearest) > shares:
        # The programs that do not fit the card would run alone at the end. Fewer are better, unless some get too long.
        longest = tl.max(tl.where(tiles > 0, keys / fewer, 0.0))
        if (tl.sum(tiles * fewer) <= shares) & (longest <= 1.5 * share):
            splits = fewer
    splits = tl.where(tiles > 0, splits, 1)

    ends = tl.cumsum(tiles * splits, 0)
    starts = ends - tiles * splits
    index = slot - tl.maximum(slots - tl.sum(tiles * splits), 0)
    chosen = (starts <= index) & (index < ends) & (ends <= slots)
    entry = plan + slot * FIELDS
    # At most one sequence is chosen, and it writes the entry. The queries' count tells of an idle slot.
    tl.store(entry, _pick(q_count, chosen))
    entries = entry + sequence * 0
    tl.store(entries + 1, sequence, chosen)
    tl.store(entries + 2, q_start, chosen)
    tl.store(entries + 3, index - starts, chosen)
    tl.store(entries + 4, splits, chosen)


@triton.jit
def read_plan(plan: tl.tensor, slot: tl.tensor) -> tuple[tl.tensor, ...]:
    """The slot's sequence, that sequence's first token and token count, the tile, the split, and how many there are."""
    entry = plan + slot * FIELDS
    q_count = tl.load(entry)
    sequence = tl.load(entry + 1)
    q_start = tl.load(entry + 2)
    index = tl.where(q_count > 0, tl.load(entry + 3), 0)
    splits = tl.where(q_count > 0, tl.load(entry + 4), 1)
    return sequence, q_start, q_count, index // splits, index % splits, splits


@triton.jit
def find_tile(
    slot: tl.tensor,
    slots: tl.tensor,
    split: tl.tensor,
    splits: tl.tensor,
    plan: tl.tensor | None,
    cu_seqlens: tl.tensor | None,
    batch: tl.tensor,
    tokens: tl.tensor,
    GROUP: tl.constexpr,
    ROWS: tl.constexpr,
    FEW_QUERIES: tl.constexpr,
) -> tuple[tl.tensor, ...]:
    """What `read_plan` gives, with or without a plan. Kernels start from the last of the `slots`."""
    if plan is not None:
        sequence, q_start, q_count, tile, split, splits = read_plan(plan, slot)
    elif FEW_QUERIES and cu_seqlens is not None:
        sequence, q_start, q_count, tile = find_few_queries(slots - 1 - slot, cu_seqlens, batch, tokens, GROUP, ROWS)
    else:
        sequence, q_start, q_count, tile = find_queries(slot, cu_seqlens, batch, tokens, GROUP, ROWS)
    return sequence, q_start, q_count, tile, split, splits
