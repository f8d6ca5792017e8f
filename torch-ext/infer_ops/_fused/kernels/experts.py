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
    scale: tl.tensor,
    expert_scales: tl.tensor | None,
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
    masses = tl.exp((scores - tl.max(scores)) * tl.cast(scale, tl.float32))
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
    shares = chosen_masses / total
    if expert_scales is not None:
        shares *= tl.load(expert_scales + chosen).to(tl.float32)
    tl.store(weights + token * K + rank, shares, rank < K)
    tl.store(indices + token * K + rank, chosen, rank < K)


@triton.jit
def _gate_rows(output: tl.tensor, INNER: tl.constexpr, GATING: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """The rows of an expert's `gate_up` that give these gates, and how far below them the ups' are."""
    if GATING.interleaved:
        row = 2 * output
        distance = 1
    else:
        row = output
        distance = INNER
    return row, distance


@triton.jit
def _gated(
    gate: tl.tensor,  # [outputs, pairs], like `up`
    up: tl.tensor,
    bias: tl.tensor | None,
    expert: tl.tensor,
    output: tl.tensor,
    INNER: tl.constexpr,
    GATING: tl.constexpr,
) -> tl.tensor:
    ACTIVATION: tl.constexpr = GATING.activation
    if bias is not None:
        row, distance = _gate_rows(tl.minimum(output, INNER - 1)[:, None], INNER, GATING)
        gate += tl.load(bias + expert * 2 * INNER + row).to(tl.float32)
        up += tl.load(bias + expert * 2 * INNER + row + distance).to(tl.float32)
    if GATING.limit != 0:
        gate = tl.where(gate > GATING.limit, GATING.limit, gate)
        up = tl.where(up > GATING.limit, GATING.limit, tl.where(up < -GATING.limit, -GATING.limit, up))
    if GATING.up_offset != 0:
        up += GATING.up_offset
    return activation.apply(gate, ACTIVATION) * up


@triton.jit
def _unzipped(both: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """The even rows, and the odd ones."""
    return tl.split(tl.permute(tl.reshape(both, [both.shape[0] // 2, 2, both.shape[1]]), [0, 2, 1]))


@triton.jit
def gate_pairs(
    x: tl.tensor,
    gate_up: tl.tensor,
    bias: tl.tensor | None,
    indices: tl.tensor,
    inner: tl.tensor,  # [pairs, INNER]
    norm_weight: tl.tensor | None,  # not with a transposed weight
    eps: tl.tensor,
    ZERO_CENTERED: tl.constexpr,
    EXPERTS: tl.constexpr,
    K: tl.constexpr,
    HIDDEN: tl.constexpr,
    INNER: tl.constexpr,
    GATING: tl.constexpr,
    TRANSPOSED: tl.constexpr,
    TILES: tl.constexpr,
    DEPENDENT: tl.constexpr,
) -> None:
    """One program for each pair and block of outputs."""
    BLOCKS: tl.constexpr = (INNER + TILES.outputs - 1) // TILES.outputs
    pair = (tl.program_id(0) // BLOCKS).to(tl.int64)
    first_output = tl.program_id(0) % BLOCKS * TILES.outputs
    output = first_output + tl.arange(0, TILES.outputs)
    chain.wait(DEPENDENT)

    expert = tl.load(indices + pair).to(tl.int64)
    if (expert >= 0) & (expert < EXPERTS):
        weight = gate_up + expert * 2 * INNER * HIDDEN
        row = x + pair // K * HIDDEN
        if not TRANSPOSED:
            read, distance = _gate_rows(tl.minimum(output, INNER - 1), INNER, GATING)
            up_weight = weight + distance * HIDDEN
            gate, up = dots.of_one_row(row, weight, up_weight, read, norm_weight, eps, ZERO_CENTERED, HIDDEN, TILES)
        elif GATING.interleaved:
            both = 2 * first_output + tl.arange(0, 2 * TILES.outputs)
            gate, up = _unzipped(
                dots.of_one_row_transposed(row, weight, both, both < 2 * INNER, 0, HIDDEN, 2 * INNER, TILES)
            )
        else:
            gate = dots.of_one_row_transposed(row, weight, output, output < INNER, 0, HIDDEN, 2 * INNER, TILES)
            up = dots.of_one_row_transposed(row, weight + INNER, output, output < INNER, 0, HIDDEN, 2 * INNER, TILES)
        result = _gated(gate, up, bias, expert, output, INNER, GATING)
        tl.store(inner + pair * INNER + output[:, None], result, output[:, None] < INNER)


@triton.jit
def sum_pairs(
    inner: tl.tensor,
    down: tl.tensor,
    bias: tl.tensor | None,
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
    if bias is not None:
        biases = tl.load(bias + expert * HIDDEN + tl.minimum(output, HIDDEN - 1)[:, None, None], is_chosen, 0.0)
        result += tl.sum(tl.sum(biases.to(tl.float32) * shares, 2), 1)
    if residual is not None:
        result += tl.load(residual + token * HIDDEN + output, output < HIDDEN, 0.0).to(tl.float32)
    tl.store(out + token * HIDDEN + output, result, output < HIDDEN)


@triton.jit
def project_parts(
    inner: tl.tensor,
    down: tl.tensor,  # transposed
    bias: tl.tensor | None,
    indices: tl.tensor,
    weights: tl.tensor,
    parts: tl.tensor,  # [pairs, SPLITS, HIDDEN]
    EXPERTS: tl.constexpr,
    HIDDEN: tl.constexpr,
    INNER: tl.constexpr,
    SPLITS: tl.constexpr,
    TILES: tl.constexpr,
    DEPENDENT: tl.constexpr,
) -> None:
    """One program for each pair, part of the inputs and block of outputs. Whole strips would leave cores idle."""
    BLOCKS: tl.constexpr = (HIDDEN + TILES.outputs - 1) // TILES.outputs
    PART: tl.constexpr = (INNER + SPLITS * TILES.inputs - 1) // (SPLITS * TILES.inputs) * TILES.inputs
    pair = (tl.program_id(0) // (BLOCKS * SPLITS)).to(tl.int64)
    split = tl.program_id(0) // BLOCKS % SPLITS
    output = tl.program_id(0) % BLOCKS * TILES.outputs + tl.arange(0, TILES.outputs)
    chain.wait(DEPENDENT)

    expert = tl.load(indices + pair).to(tl.int64)
    result = tl.zeros([output.shape[0], 1], tl.float32)
    if (expert >= 0) & (expert < EXPERTS):
        row = inner + pair * INNER
        weight = down + expert * INNER * HIDDEN
        end = tl.minimum((split + 1) * PART, INNER)
        result = dots.of_one_row_transposed(row, weight, output, output < HIDDEN, split * PART, end, HIDDEN, TILES)
        if bias is not None:
            result += tl.load(bias + expert * HIDDEN + output, (output < HIDDEN) & (split == 0), 0.0)[:, None]
        result *= tl.load(weights + pair).to(tl.float32)
    tl.store(parts + (pair * SPLITS + split) * HIDDEN + output[:, None], result, output[:, None] < HIDDEN)


@triton.jit
def sum_parts(
    parts: tl.tensor,  # [tokens, PARTS, HIDDEN]
    residual: tl.tensor | None,
    out: tl.tensor,
    PARTS: tl.constexpr,
    HIDDEN: tl.constexpr,
    BLOCK: tl.constexpr,
    DEPENDENT: tl.constexpr,
) -> None:
    """One program for each token and block of outputs."""
    BLOCKS: tl.constexpr = (HIDDEN + BLOCK - 1) // BLOCK
    token = (tl.program_id(0) // BLOCKS).to(tl.int64)
    output = tl.program_id(0) % BLOCKS * BLOCK + tl.arange(0, BLOCK)
    part = tl.arange(0, triton.next_power_of_2(PARTS))[:, None]
    chain.wait(DEPENDENT)

    is_inside = (part < PARTS) & (output < HIDDEN)[None, :]
    result = tl.sum(tl.load(parts + (token * PARTS + part) * HIDDEN + output[None, :], is_inside, 0.0), 0)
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
def _gates_and_ups(
    rows: tl.tensor,
    is_row: tl.tensor,
    weight: tl.tensor,
    first_output: tl.tensor,
    HIDDEN: tl.constexpr,
    INNER: tl.constexpr,
    GATING: tl.constexpr,
    TRANSPOSED: tl.constexpr,
    TILES: tl.constexpr,
    UPCAST: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """Each as `[outputs, rows]`."""
    output = first_output + tl.arange(0, TILES.outputs)
    if not TRANSPOSED:
        read, distance = _gate_rows(tl.minimum(output, INNER - 1), INNER, GATING)
        gate, up = dots.of_many_rows(rows, is_row, weight, weight + distance * HIDDEN, read, HIDDEN, TILES, UPCAST)
    elif GATING.interleaved:
        both = 2 * first_output + tl.arange(0, 2 * TILES.outputs)
        gate, up = _unzipped(
            dots.of_many_rows_transposed(rows, is_row, weight, both, both < 2 * INNER, HIDDEN, 2 * INNER, TILES, UPCAST)
        )
    else:
        exists = output < INNER
        gate = dots.of_many_rows_transposed(rows, is_row, weight, output, exists, HIDDEN, 2 * INNER, TILES, UPCAST)
        ups = weight + INNER
        up = dots.of_many_rows_transposed(rows, is_row, ups, output, exists, HIDDEN, 2 * INNER, TILES, UPCAST)
    return gate, up


@triton.jit
def project_groups(
    x: tl.tensor,
    weight: tl.tensor,  # [EXPERTS, OUTPUTS, INPUTS], or twice the outputs with GATING
    bias: tl.tensor | None,
    order: tl.tensor,  # the pairs, sorted by expert
    bounds: tl.tensor,  # where each expert's start in `order`
    shares: tl.tensor | None,  # multiply each pair's result
    out: tl.tensor,  # [pairs, OUTPUTS]
    PAIRS_PER_ROW: tl.constexpr,  # of x
    EXPERTS: tl.constexpr,
    INPUTS: tl.constexpr,
    OUTPUTS: tl.constexpr,
    GATING: tl.constexpr,
    TRANSPOSED: tl.constexpr,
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
    first_output = tl.program_id(0) % BLOCKS * TILES.outputs
    output = first_output + tl.arange(0, TILES.outputs)
    read = tl.minimum(output, OUTPUTS - 1)
    expert = expert.to(tl.int64)

    if GATING is None:
        own = weight + expert * OUTPUTS * INPUTS
        if TRANSPOSED:
            result = dots.of_many_rows_transposed(
                rows, is_pair, own, output, output < OUTPUTS, INPUTS, OUTPUTS, TILES, UPCAST
            )
        else:
            result, _ = dots.of_many_rows(rows, is_pair, own, None, read, INPUTS, TILES, UPCAST)
        if bias is not None:
            result += tl.load(bias + expert * OUTPUTS + read).to(tl.float32)[:, None]
    else:
        own = weight + expert * 2 * OUTPUTS * INPUTS
        gate, up = _gates_and_ups(rows, is_pair, own, first_output, INPUTS, OUTPUTS, GATING, TRANSPOSED, TILES, UPCAST)
        result = _gated(gate, up, bias, expert, output, OUTPUTS, GATING)
    if shares is not None:
        result *= tl.load(shares + pair).to(tl.float32)[None, :]
    is_inside = is_pair[None, :] & (output < OUTPUTS)[:, None]
    tl.store(out + pair[None, :] * OUTPUTS + output[:, None], result, is_inside)
