"""Scatters new keys and values into the slots of a paged cache."""

import triton
import triton.language as tl

from ..._runtime.kernels.specs import View
from . import fp8


@triton.jit
def _copy(
    new: View,
    cache: View,
    factor: tl.tensor,
    scale: tl.tensor | None,
    scale_stride: tl.tensor,
    token: tl.tensor,
    page: tl.tensor,
    offset: tl.tensor,
    head: tl.tensor,
    valid: tl.tensor,
    DIM: tl.constexpr,
    STEP: tl.constexpr,
    FORMAT: tl.constexpr,
) -> None:
    column = tl.arange(0, triton.next_power_of_2(DIM))[None, :]
    mask = valid[:, None] & (column < DIM)
    rows = tl.load(new.base + token * new.token + head[:, None] * new.head + column, mask).to(tl.float32)
    if scale is not None:
        rows = tl.div_rn(rows, tl.load(scale + head * scale_stride, valid, 1).to(tl.float32)[:, None])
    elif factor != 1:
        rows = tl.div_rn(rows, tl.cast(factor, tl.float32))
    if FORMAT is not None:
        rows = fp8.encode(rows, FORMAT)
    target = cache.base + page * cache.outer + offset * cache.token + head[:, None] * cache.head
    tl.store(target + column * STEP, rows, mask)


@triton.jit(do_not_specialize=["slot_count"], do_not_specialize_on_alignment=["slots", "k_scale", "v_scale"])
def write_kv(
    slots: tl.tensor,
    slot_count: tl.tensor,
    k: View,
    k_cache: View,
    k_factor: tl.tensor,
    k_scale: tl.tensor | None,
    k_scale_stride: tl.tensor,
    K_DIM: tl.constexpr,
    K_STEP: tl.constexpr,
    v: View | None,
    v_cache: View | None,
    v_factor: tl.tensor,
    v_scale: tl.tensor | None,
    v_scale_stride: tl.tensor,
    V_DIM: tl.constexpr,
    V_STEP: tl.constexpr,
    HEADS: tl.constexpr,
    HEAD_BLOCK: tl.constexpr,
    PAGE_SIZE: tl.constexpr,
    FORMAT: tl.constexpr,
) -> None:
    """One program for each token and block of heads. A `STEP` is a cache's last stride."""
    BLOCKS: tl.constexpr = (HEADS + HEAD_BLOCK - 1) // HEAD_BLOCK
    token = (tl.program_id(0) // BLOCKS).to(tl.int64)
    head = ((tl.program_id(0) % BLOCKS) * HEAD_BLOCK + tl.arange(0, HEAD_BLOCK)).to(tl.int64)
    slot = tl.load(slots + token).to(tl.int64)
    valid = (head < HEADS) & (slot >= 0) & (slot < slot_count)
    page = slot // PAGE_SIZE
    offset = slot % PAGE_SIZE
    _copy(k, k_cache, k_factor, k_scale, k_scale_stride, token, page, offset, head, valid, K_DIM, K_STEP, FORMAT)
    if V_DIM > 0:
        _copy(v, v_cache, v_factor, v_scale, v_scale_stride, token, page, offset, head, valid, V_DIM, V_STEP, FORMAT)
