"""Rotary embedding of queries and keys, with their norms before it and the cache write after it."""

import triton
import triton.language as tl

from ..._kv.kernels import fp8
from ..._runtime.kernels.specs import View
from . import chain
from .norm import inverse_rms, load_gain


@triton.jit
def _token_start(tensor: View, token: tl.tensor, length: tl.tensor) -> tl.tensor:
    """`token` counts through all sequences, which are `length` long."""
    return tensor.base + (token // length) * tensor.outer + (token % length) * tensor.token


@triton.jit
def _rotated(
    heads: tl.tensor,  # where each starts, as [heads, 1]
    is_head: tl.tensor,
    cos_row: tl.tensor,
    sin_row: tl.tensor,
    norm_weight: tl.tensor | None,
    eps: tl.tensor,
    ZERO_CENTERED: tl.constexpr,
    ROTATION: tl.constexpr,
) -> tl.tensor:
    """Each column is read a second time, as the partner of the other element of its pair."""
    HALF: tl.constexpr = ROTATION.rotary_dim // 2
    column = tl.arange(0, triton.next_power_of_2(ROTATION.dim))[None, :]
    turns = column < ROTATION.rotary_dim
    if ROTATION.interleaved:
        partner = column ^ 1
        pair = column // 2
        is_first = column % 2 == 0
    else:
        partner = (column + HALF) % ROTATION.rotary_dim
        pair = column % HALF
        is_first = column < HALF
    angle = pair if ROTATION.shared_angles else column

    own = tl.load(heads + column, is_head & (column < ROTATION.dim), 0.0).to(tl.float32)
    other = tl.load(heads + partner, is_head & turns, 0.0).to(tl.float32)
    cos = tl.load(cos_row + angle, turns, 1.0).to(tl.float32)
    sin = tl.load(sin_row + angle, turns, 0.0).to(tl.float32)
    if norm_weight is not None:
        own_gain = load_gain(norm_weight, column, column < ROTATION.dim, ZERO_CENTERED)
        other_gain = load_gain(norm_weight, partner, turns, ZERO_CENTERED)
        scale = inverse_rms(own * own, eps, ROTATION.dim)
        own *= scale * own_gain
        other *= scale * other_gain
    return own * cos + other * tl.where(is_first, -sin, sin)


@triton.jit
def _write(
    values: tl.tensor,
    cache: View,
    factor: tl.tensor,
    slot: tl.tensor,
    head: tl.tensor,
    is_written: tl.tensor,
    STEP: tl.constexpr,
    PAGE_SIZE: tl.constexpr,
    FORMAT: tl.constexpr,
) -> None:
    values = values.to(tl.float32)
    if factor != 1:
        values = tl.div_rn(values, tl.cast(factor, tl.float32))
    if FORMAT is not None:
        values = fp8.encode(values, FORMAT)
    token_start = cache.base + (slot // PAGE_SIZE) * cache.outer + (slot % PAGE_SIZE) * cache.token
    column = tl.arange(0, values.shape[1])[None, :]
    tl.store(token_start + head * cache.head + column * STEP, values, is_written)


@triton.jit(do_not_specialize=["length", "slot_count"], do_not_specialize_on_alignment=["slots"])
def rope(
    q: View,
    k: View,
    q_out: tl.tensor,
    k_out: tl.tensor,
    cos: View,
    sin: View,
    length: tl.tensor,
    q_norm_weight: tl.tensor | None,
    q_eps: tl.tensor,
    Q_ZERO_CENTERED: tl.constexpr,
    k_norm_weight: tl.tensor | None,
    k_eps: tl.tensor,
    K_ZERO_CENTERED: tl.constexpr,
    v: View | None,
    k_cache: View | None,
    v_cache: View | None,
    slots: tl.tensor | None,
    slot_count: tl.tensor,
    k_factor: tl.tensor,
    v_factor: tl.tensor,
    K_STEP: tl.constexpr,
    V_STEP: tl.constexpr,
    PAGE_SIZE: tl.constexpr,
    FORMAT: tl.constexpr,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    HEAD_BLOCK: tl.constexpr,
    ROTATION: tl.constexpr,
    DEPENDENT: tl.constexpr,
) -> None:
    """One program for each token and block of query heads or of KV heads. A `STEP` is a cache's last stride."""
    Q_BLOCKS: tl.constexpr = (HEADS + HEAD_BLOCK - 1) // HEAD_BLOCK
    BLOCKS: tl.constexpr = Q_BLOCKS + (KV_HEADS + HEAD_BLOCK - 1) // HEAD_BLOCK
    token = (tl.program_id(0) // BLOCKS).to(tl.int64)
    block = (tl.program_id(0) % BLOCKS).to(tl.int64)
    column = tl.arange(0, triton.next_power_of_2(ROTATION.dim))[None, :]
    is_column = column < ROTATION.dim
    cos_row = _token_start(cos, token, length)
    sin_row = _token_start(sin, token, length)
    chain.wait(DEPENDENT)

    if block < Q_BLOCKS:
        head = block * HEAD_BLOCK + tl.arange(0, HEAD_BLOCK)[:, None]
        starts = _token_start(q, token, length) + head * q.head
        queries = _rotated(starts, head < HEADS, cos_row, sin_row, q_norm_weight, q_eps, Q_ZERO_CENTERED, ROTATION)
        tl.store(q_out + (token * HEADS + head) * ROTATION.dim + column, queries, (head < HEADS) & is_column)
    else:
        head = (block - Q_BLOCKS) * HEAD_BLOCK + tl.arange(0, HEAD_BLOCK)[:, None]
        is_inside = (head < KV_HEADS) & is_column
        if v is not None:
            slot = tl.load(slots + token).to(tl.int64)
            values = tl.load(_token_start(v, token, length) + head * v.head + column, is_inside, 0.0)
        starts = _token_start(k, token, length) + head * k.head
        keys = _rotated(starts, head < KV_HEADS, cos_row, sin_row, k_norm_weight, k_eps, K_ZERO_CENTERED, ROTATION)
        keys = keys.to(k_out.dtype.element_ty)
        tl.store(k_out + (token * KV_HEADS + head) * ROTATION.dim + column, keys, is_inside)
        if v is not None:
            is_written = is_inside & (slot >= 0) & (slot < slot_count)
            _write(keys, k_cache, k_factor, slot, head, is_written, K_STEP, PAGE_SIZE, FORMAT)
            _write(values, v_cache, v_factor, slot, head, is_written, V_STEP, PAGE_SIZE, FORMAT)
