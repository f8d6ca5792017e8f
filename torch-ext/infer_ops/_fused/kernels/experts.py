"""Routing, and the products of the chosen experts. A pair is one token with one of its experts.

With few tokens, each pair reads its expert's weights. With many, pairs are sorted by expert, and share them.
"""

import triton
import triton.language as tl

from . import activation, chain, dots


@triton.jit
def route(
    logits: tl.tensor,
    weights: tl.tensor,
    indices: tl.tensor,
    EXPERTS: tl.constexpr,
    K: tl.constexpr,
    RENORMALIZE: tl.constexpr,
    DEPENDENT: tl.constexpr,
) -> None:
    """One program for each token."""
    token = tl.program_id(0).to(tl.int64)
    expert = tl.arange(0, triton.next_power_of_2(EXPERTS))
    rank = tl.arange(0, triton.next_power_of_2(K))
    chain.wait(DEPENDENT)

    scores = tl.load(logits + token * EXPERTS + expert, expert < EXPERTS, float("-inf")).to(tl.float32)
    masses = tl.exp(scores - tl.max(scores))
    total = tl.sum(masses)
    # Masses are not negative, so their bits are in the same order. Even NaN then chooses a real expert.
    keys = tl.where(expert < EXPERTS, masses.to(tl.int32, bitcast=True) & 0x7FFFFFFF, -1)
    chosen = tl.zeros(rank.shape, tl.int32)
    chosen_keys = tl.zeros(rank.shape, tl.int32)
    for place in range(K):
        best_key = tl.max(keys)
        best = tl.min(tl.where(keys == best_key, expert, EXPERTS))
        chosen = tl.where(rank == place, best, chosen)
        chosen_keys = tl.where(rank == place, best_key, chosen_keys)
        keys = tl.where(expert == best, -1, keys)

    chosen_masses = chosen_keys.to(tl.float32, bitcast=True)
    if RENORMALIZE:
        total = tl.sum(chosen_masses)
    tl.store(weights + token * K + rank, chosen_masses / total, rank < K)
    tl.store(indices + token * K + rank, chosen, rank < K)


@triton.jit
def gate_pairs(
    x: tl.tensor,
    gate_up: tl.tensor,
    indices: tl.tensor,
    inner: tl.tensor,  # [pairs, INNER]
    norm_weight: tl.tensor | None,
    eps: tl.tensor,
    ZERO_CENTERED: tl.constexpr,
    EXPERTS: tl.constexpr,
    K: tl.constexpr,
    HIDDEN: tl.constexpr,
    INNER: tl.constexpr,
    ACTIVATION: tl.constexpr,
    TILES: tl.constexpr,
    DEPENDENT: tl.constexpr,
) -> None:
    """One program for each pair and block of outputs."""
    BLOCKS: tl.constexpr = (INNER + TILES.outputs - 1) // TILES.outputs
    pair = (tl.program_id(0) // BLOCKS).to(tl.int64)
    output = tl.program_id(0) % BLOCKS * TILES.outputs + tl.arange(0, TILES.outputs)
    chain.wait(DEPENDENT)

    expert = tl.load(indices + pair).to(tl.int64)
    if (expert >= 0) & (expert < EXPERTS):
        gate_weight = gate_up + expert * 2 * INNER * HIDDEN
        up_weight = gate_weight + INNER * HIDDEN
        row = x + pair // K * HIDDEN
        read = tl.minimum(output, INNER - 1)
        gate, up = dots.of_one_row(row, gate_weight, up_weight, read, norm_weight, eps, ZERO_CENTERED, HIDDEN, TILES)
        result = activation.apply(gate, ACTIVATION) * up
        tl.store(inner + pair * INNER + output[:, None], result, output[:, None] < INNER)


@triton.jit
def sum_pairs(
    inner: tl.tensor,
    down: tl.tensor,
    indices: tl.tensor,
    weights: tl.tensor,
    residual: tl.tensor | None,
    out: tl.tensor,
    EXPERTS: tl.constexpr,
    K: tl.constexpr,
    HIDDEN: tl.constexpr,
    INNER: tl.constexpr,
    TILES: tl.constexpr,
    DEPENDENT: tl.constexpr,
) -> None:
    """One program for each token and block of outputs. Its tiles are `[outputs, the token's experts, inputs]`."""
    BLOCKS: tl.constexpr = (HIDDEN + TILES.outputs - 1) // TILES.outputs
    RANKS: tl.constexpr = triton.next_power_of_2(K)
    BLOCK: tl.constexpr = TILES.inputs
    token = (tl.program_id(0) // BLOCKS).to(tl.int64)
    output = tl.program_id(0) % BLOCKS * TILES.outputs + tl.arange(0, TILES.outputs)
    rank = tl.arange(0, RANKS)[None, :, None]
    pair = token * K + rank
    chain.wait(DEPENDENT)

    expert = tl.load(indices + pair, rank < K, -1).to(tl.int64)
    is_chosen = (expert >= 0) & (expert < EXPERTS)
    shares = tl.load(weights + pair, is_chosen, 0.0).to(tl.float32)
    starts = down + (expert * HIDDEN + tl.minimum(output, HIDDEN - 1)[:, None, None]) * INNER
    total = tl.zeros([output.shape[0], RANKS, BLOCK], tl.float32)
    for first in tl.range(0, INNER, BLOCK, num_stages=1, loop_unroll_factor=TILES.stages):
        column = first + tl.arange(0, BLOCK)[None, None, :]
        is_inside = is_chosen & (column < INNER)
        block = tl.load(starts + column, is_inside, 0.0, eviction_policy="evict_first")
        values = tl.load(inner + pair * INNER + column, is_inside, 0.0)
        total += block.to(tl.float32) * values.to(tl.float32)

    result = tl.sum(tl.sum(total * shares, 2), 1)
    if residual is not None:
        result += tl.load(residual + token * HIDDEN + output, output < HIDDEN, 0.0).to(tl.float32)
    tl.store(out + token * HIDDEN + output, result, output < HIDDEN)


@triton.jit
def _find_tile(
    bounds: tl.tensor, tile: tl.tensor, EXPERTS: tl.constexpr, ROWS: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """The tile's expert, its first place among the sorted pairs, and where that expert's end. Spare tiles get 0."""
    expert = tl.arange(0, triton.next_power_of_2(EXPERTS))
    starts = tl.load(bounds + expert, expert < EXPERTS, 0)
    ends = tl.load(bounds + expert + 1, expert < EXPERTS, 0)
    tiles = (ends - starts + ROWS - 1) // ROWS
    own_tile = tile - (tl.cumsum(tiles, 0) - tiles)
    is_own = (own_tile >= 0) & (own_tile < tiles)
    first = tl.sum(tl.where(is_own, starts + own_tile * ROWS, 0))
    return tl.sum(tl.where(is_own, expert, 0)), first, tl.sum(tl.where(is_own, ends, 0))


@triton.jit
def project_groups(
    x: tl.tensor,
    weight: tl.tensor,  # [EXPERTS, OUTPUTS, INPUTS]; with an activation, OUTPUTS gates and then as many ups
    order: tl.tensor,  # the pairs, sorted by expert
    bounds: tl.tensor,  # where each expert's start in `order`
    shares: tl.tensor | None,  # multiply each pair's result
    out: tl.tensor,  # [pairs, OUTPUTS]
    PAIRS_PER_ROW: tl.constexpr,  # of x
    EXPERTS: tl.constexpr,
    INPUTS: tl.constexpr,
    OUTPUTS: tl.constexpr,
    ACTIVATION: tl.constexpr,
    TILES: tl.constexpr,
    UPCAST: tl.constexpr,
) -> None:
    """One program for each tile of an expert's pairs and block of outputs."""
    BLOCKS: tl.constexpr = (OUTPUTS + TILES.outputs - 1) // TILES.outputs
    expert, first, end = _find_tile(bounds, tl.program_id(0) // BLOCKS, EXPERTS, TILES.rows)
    if first >= end:
        return
    place = first + tl.arange(0, TILES.rows)
    is_pair = place < end
    pair = tl.load(order + place, is_pair, 0)
    rows = x + pair // PAIRS_PER_ROW * INPUTS
    output = tl.program_id(0) % BLOCKS * TILES.outputs + tl.arange(0, TILES.outputs)
    read = tl.minimum(output, OUTPUTS - 1)

    if ACTIVATION is None:
        own_weight = weight + expert.to(tl.int64) * OUTPUTS * INPUTS
        result, _ = dots.of_many_rows(rows, is_pair, own_weight, None, read, INPUTS, TILES, UPCAST)
    else:
        own_weight = weight + expert.to(tl.int64) * 2 * OUTPUTS * INPUTS
        up_weight = own_weight + OUTPUTS * INPUTS
        gate, up = dots.of_many_rows(rows, is_pair, own_weight, up_weight, read, INPUTS, TILES, UPCAST)
        result = activation.apply(gate, ACTIVATION) * up
    if shares is not None:
        result *= tl.load(shares + pair).to(tl.float32)[None, :]
    is_inside = is_pair[None, :] & (output < OUTPUTS)[:, None]
    tl.store(out + pair[None, :] * OUTPUTS + output[:, None], result, is_inside)
