"""Gated DeltaNet, a token at a time.

`advance` cuts each head's state into blocks of value columns, which do not depend on each other. `finish` does what
needs all of them to have ended: the norm of a whole head, and overwriting the convolution's state, which they all read.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from . import activation, chain
from .norm import inverse_rms
from .specs import L2_EPS, Heads, Pool

_L2_EPS = tl.constexpr(L2_EPS)


class Channels(NamedTuple):
    """Some channels of the convolution. Each field has an entry for each."""

    inputs: tl.tensor  # the addresses for token 0
    index: tl.tensor  # among all channels
    exists: tl.tensor


@triton.jit
def _span(
    cu_seqlens: tl.tensor | None, row: tl.tensor, length: tl.tensor, tokens: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    """The row's first token, and how many it has."""
    if cu_seqlens is None:
        start = row.to(tl.int64) * length
        count = length
    else:
        start = tl.minimum(tl.maximum(tl.load(cu_seqlens + row).to(tl.int64), 0), tokens)
        end = tl.minimum(tl.maximum(tl.load(cu_seqlens + row + 1).to(tl.int64), start), tokens)
        count = (end - start).to(tl.int32)
    return start, count


@triton.jit
def _head_start(x: Heads, head: tl.tensor, GROUP: tl.constexpr) -> tl.tensor:
    return x.base + head // GROUP * x.group + head % GROUP * x.member


@triton.jit
def _channels(start: tl.tensor, first_channel: tl.tensor, column: tl.tensor, DIM: tl.constexpr) -> Channels:
    return Channels(start + column, first_channel + column, column < DIM)


@triton.jit
def _convolved(
    channels: Channels,
    token_stride: tl.tensor,
    start: tl.tensor,
    step: tl.tensor,  # the token's place in its row
    history: tl.tensor,  # the row's slot of the convolution's state
    pool: Pool,
    weight: tl.tensor,
    bias: tl.tensor | None,
    SHAPE: tl.constexpr,
) -> tl.tensor:
    """Tap by tap. From a tile of all taps, the compiler would take a layout for the state that is far slower."""
    TAPS: tl.constexpr = SHAPE.taps
    ACTIVATION: tl.constexpr = SHAPE.activation
    total = tl.zeros(channels.index.shape, tl.float32)
    if bias is not None:
        total += tl.load(bias + channels.index, channels.exists, 0.0).to(tl.float32)
    for tap in tl.static_range(TAPS):
        place = step + tap - (TAPS - 1)
        value = tl.load(channels.inputs + (start + place) * token_stride, channels.exists & (place >= 0), 0.0)
        value = value.to(tl.float32)
        if tap < TAPS - 1:
            entries = history + channels.index * pool.row + (SHAPE.history + place) * pool.column
            value += tl.load(entries, channels.exists & (place < 0), 0.0).to(tl.float32)
        total += value * tl.load(weight + channels.index * TAPS + tap, channels.exists, 0.0).to(tl.float32)
    return tl.where(channels.exists, activation.apply(total, ACTIVATION), 0.0)


@triton.jit
def _softplus(x: tl.tensor) -> tl.tensor:
    return tl.maximum(x, 0.0) + tl.log(1.0 + tl.exp(-tl.abs(x)))


@triton.jit(
    do_not_specialize=["length", "tokens", "slot_count", "prefetching_programs"],
    do_not_specialize_on_alignment=["state_slots", "next_slots", "cu_seqlens"],
)
def advance(
    q: Heads,
    k: Heads,
    v: Heads,
    a: Heads,
    b: Heads,
    conv_weight: tl.tensor,
    conv_bias: tl.tensor | None,
    a_log: tl.tensor,
    dt_bias: tl.tensor,
    conv_cache: Pool,
    state_cache: Pool,
    state_slots: tl.tensor,
    next_slots: tl.tensor | None,
    cu_seqlens: tl.tensor | None,
    mixed: tl.tensor,  # [tokens, heads, value dim]: what the queries read from the state
    length: tl.tensor,
    tokens: tl.tensor,
    slot_count: tl.tensor,
    prefetching_programs: tl.tensor,
    SHAPE: tl.constexpr,
    ONE_TOKEN: tl.constexpr,  # in every row. Without a loop, far fewer registers hold addresses
    BLOCK: tl.constexpr,
    DEPENDENT: tl.constexpr,
) -> None:
    """One program for each row, head and block of value columns. Its part of the state stays in registers."""
    K_DIM: tl.constexpr = SHAPE.k_dim
    V_DIM: tl.constexpr = SHAPE.v_dim
    GROUP: tl.constexpr = SHAPE.group
    HEADS: tl.constexpr = SHAPE.k_heads * GROUP
    KEY_CHANNELS: tl.constexpr = SHAPE.k_heads * K_DIM
    BLOCKS: tl.constexpr = (V_DIM + BLOCK - 1) // BLOCK
    block = tl.program_id(0) % BLOCKS
    head = (tl.program_id(0) // BLOCKS % HEADS).to(tl.int64)
    row = tl.program_id(0) // (BLOCKS * HEADS)
    head_state = state_cache.base + head * state_cache.head

    if DEPENDENT:
        if tl.program_id(0) < prefetching_programs:
            # The kernel before may yet change the slot. That only wastes the prefetch.
            likely_slot = tl.load(state_slots + row, volatile=True).to(tl.int64)
            if (likely_slot >= 0) & (likely_slot < slot_count):
                chain.prefetch(head_state + likely_slot * state_cache.slot + block * K_DIM * BLOCK, K_DIM * BLOCK)
    chain.wait(DEPENDENT)

    slot = tl.load(state_slots + row).to(tl.int64)
    start, count = _span(cu_seqlens, row, length, tokens)
    key = tl.arange(0, triton.next_power_of_2(K_DIM))
    column = block * BLOCK + tl.arange(0, BLOCK)
    out = mixed + (start * HEADS + head) * V_DIM + column
    if (slot < 0) | (slot >= slot_count):
        for _ in range(count):
            tl.store(out, 0.0, column < V_DIM)
            out += HEADS * V_DIM
        return

    cells = head_state + key[:, None] * state_cache.row + column[None, :] * state_cache.column
    is_cell = (key < K_DIM)[:, None] & (column < V_DIM)[None, :]
    state = tl.load(cells + slot * state_cache.slot, is_cell, 0.0).to(tl.float32)
    history = conv_cache.base + slot * conv_cache.slot
    k_head = head // GROUP
    q_channels = _channels(q.base + k_head * q.group, k_head * K_DIM, key, K_DIM)
    k_channels = _channels(k.base + k_head * k.group, KEY_CHANNELS + k_head * K_DIM, key, K_DIM)
    v_channels = _channels(_head_start(v, head, GROUP), 2 * KEY_CHANNELS + head * V_DIM, column, V_DIM)
    rate = tl.exp(tl.load(a_log + head).to(tl.float32))
    step_bias = tl.load(dt_bias + head).to(tl.float32)

    for step in range(1 if ONE_TOKEN else count):
        token = start + step
        forgetting = tl.load(_head_start(a, head, GROUP) + token * a.token).to(tl.float32)
        writing = tl.load(_head_start(b, head, GROUP) + token * b.token).to(tl.float32)
        queries = _convolved(q_channels, q.token, start, step, history, conv_cache, conv_weight, conv_bias, SHAPE)
        keys = _convolved(k_channels, k.token, start, step, history, conv_cache, conv_weight, conv_bias, SHAPE)
        values = _convolved(v_channels, v.token, start, step, history, conv_cache, conv_weight, conv_bias, SHAPE)
        queries *= tl.rsqrt((tl.sum(queries * queries) + _L2_EPS) * K_DIM)
        keys *= tl.rsqrt(tl.sum(keys * keys) + _L2_EPS)

        state *= tl.exp(-rate * _softplus(forgetting + step_bias))
        change = (values - tl.sum(state * keys[:, None], 0)) * tl.sigmoid(writing)
        state += keys[:, None] * change[None, :]
        if next_slots is not None:
            next_slot = tl.load(next_slots + token).to(tl.int64)
            if (next_slot >= 0) & (next_slot < slot_count):
                tl.store(cells + next_slot * state_cache.slot, state, is_cell)
        tl.store(out, tl.sum(state * queries[:, None], 0), column < V_DIM)
        out += HEADS * V_DIM
    if next_slots is None:
        tl.store(cells + slot * state_cache.slot, state, is_cell)


@triton.jit
def _store_history(
    target: tl.tensor,
    old: tl.tensor,
    inputs: tl.tensor,
    token_stride: tl.tensor,
    done: tl.tensor,
    is_cell: tl.tensor,
    HISTORY: tl.constexpr,
) -> None:
    """The last entries of `old` and of the `done` tokens after it."""
    place = done + tl.arange(0, old.shape[1])[None, :]
    kept = tl.gather(old, tl.broadcast_to(tl.minimum(place, HISTORY - 1), old.shape), 1)
    new = tl.load(inputs + (place - HISTORY).to(tl.int64) * token_stride, is_cell & (place >= HISTORY), 0.0)
    tl.store(target, tl.where(place < HISTORY, kept, new.to(tl.float32)), is_cell)


@triton.jit
def _shift(
    channels: Channels,
    token_stride: tl.tensor,
    start: tl.tensor,
    count: tl.tensor,
    pool: Pool,
    slot: tl.tensor,
    next_slots: tl.tensor | None,
    slot_count: tl.tensor,
    HISTORY: tl.constexpr,
) -> None:
    """Appends a row's tokens to the convolution's state."""
    entry = tl.arange(0, triton.next_power_of_2(HISTORY))[None, :]
    cells = pool.base + channels.index[:, None] * pool.row + entry * pool.column
    is_cell = channels.exists[:, None] & (entry < HISTORY)
    inputs = channels.inputs[:, None] + start * token_stride
    old = tl.load(cells + slot * pool.slot, is_cell, 0.0).to(tl.float32)
    tl.debug_barrier()  # an entry may be read by one thread and overwritten by another
    if next_slots is None:
        _store_history(cells + slot * pool.slot, old, inputs, token_stride, count, is_cell, HISTORY)
    else:
        for step in range(count):
            next_slot = tl.load(next_slots + start + step).to(tl.int64)
            if (next_slot >= 0) & (next_slot < slot_count):
                _store_history(cells + next_slot * pool.slot, old, inputs, token_stride, step + 1, is_cell, HISTORY)


@triton.jit(
    do_not_specialize=["rows", "length", "tokens", "slot_count"],
    do_not_specialize_on_alignment=["state_slots", "next_slots", "cu_seqlens"],
)
def finish(
    q: Heads,
    k: Heads,
    v: Heads,
    z: Heads,
    conv_cache: Pool,
    state_slots: tl.tensor,
    next_slots: tl.tensor | None,
    cu_seqlens: tl.tensor | None,
    mixed: tl.tensor,
    out: tl.tensor,
    norm_weight: tl.tensor,
    eps: tl.tensor,
    rows: tl.tensor,
    length: tl.tensor,
    tokens: tl.tensor,
    slot_count: tl.tensor,
    SHAPE: tl.constexpr,
    HEAD_BLOCK: tl.constexpr,
    DEPENDENT: tl.constexpr,
) -> None:
    """One program for each token and block of heads, for the norm. Then one for each row and head of q, k and v."""
    K_DIM: tl.constexpr = SHAPE.k_dim
    V_DIM: tl.constexpr = SHAPE.v_dim
    K_HEADS: tl.constexpr = SHAPE.k_heads
    GROUP: tl.constexpr = SHAPE.group
    HISTORY: tl.constexpr = SHAPE.history
    GATE_ACTIVATION: tl.constexpr = SHAPE.gate_activation
    HEADS: tl.constexpr = K_HEADS * GROUP
    BLOCKS: tl.constexpr = (HEADS + HEAD_BLOCK - 1) // HEAD_BLOCK
    program = tl.program_id(0).to(tl.int64)
    key = tl.arange(0, triton.next_power_of_2(K_DIM))
    column = tl.arange(0, triton.next_power_of_2(V_DIM))
    chain.wait(DEPENDENT)

    if program < tokens * BLOCKS:
        token = program // BLOCKS
        heads = program % BLOCKS * HEAD_BLOCK + tl.arange(0, HEAD_BLOCK)[:, None]
        place = (token * HEADS + heads) * V_DIM + column[None, :]
        is_inside = (heads < HEADS) & (column < V_DIM)[None, :]
        is_read = is_inside
        if cu_seqlens is not None:
            is_read &= (token >= tl.load(cu_seqlens)) & (token < tl.load(cu_seqlens + rows))
        values = tl.load(mixed + place, is_read, 0.0)
        gates = tl.load(_head_start(z, heads, GROUP) + token * z.token + column[None, :], is_read, 0.0).to(tl.float32)
        gain = tl.load(norm_weight + column, column < V_DIM, 0.0).to(tl.float32)[None, :]
        result = values * inverse_rms(values * values, eps, V_DIM) * gain * activation.apply(gates, GATE_ACTIVATION)
        tl.store(out + place, tl.where(values == 0, 0.0, result), is_inside)  # whatever the gates of padding are
        return

    row = (program - tokens * BLOCKS) // (2 * K_HEADS + HEADS)
    head = (program - tokens * BLOCKS) % (2 * K_HEADS + HEADS)
    slot = tl.load(state_slots + row).to(tl.int64)
    start, count = _span(cu_seqlens, row, length, tokens)
    if (slot < 0) | (slot >= slot_count):
        return
    if head < K_HEADS:
        q_channels = _channels(q.base + head * q.group, head * K_DIM, key, K_DIM)
        _shift(q_channels, q.token, start, count, conv_cache, slot, next_slots, slot_count, HISTORY)
    elif head < 2 * K_HEADS:
        k_channels = _channels(k.base + (head - K_HEADS) * k.group, head * K_DIM, key, K_DIM)
        _shift(k_channels, k.token, start, count, conv_cache, slot, next_slots, slot_count, HISTORY)
    else:
        v_head = head - 2 * K_HEADS
        v_channels = _channels(_head_start(v, v_head, GROUP), 2 * K_HEADS * K_DIM + v_head * V_DIM, column, V_DIM)
        _shift(v_channels, v.token, start, count, conv_cache, slot, next_slots, slot_count, HISTORY)
