"""Decides whether the Hopper kernel serves a `Problem`, and launches it."""

import functools
import warnings
from typing import Any

import torch
from torch import Tensor

from ..._runtime import driver
from ..._runtime.card import Card
from ..._runtime.driver import stride, view
from ..._runtime.sizes import ceil_div
from ..call import UNBOUNDED, Problem
from ..kernels.specs import TMA_SPAN, HopperSpec
from .tuning import HOPPER_DIMS, hopper_keys

MIN_QUERIES = 64
ROWS = 64  # of a consumer
SECTION_BYTES = 2**24  # keys and values that are in use at once: L2 holds them even if each of its halves has a copy
GATHER_REGISTERS = {64: 208, 128: 224, 192: 216, 256: 232}  # of a consumer, by head dim


def serves(problem: Problem, card: Card) -> bool:
    p = problem
    outer, tokens, heads, dim = p.q.shape
    # A packed batch is worth it if it may be one long prompt among decodes, and is unlikely to be all verification.
    least = MIN_QUERIES * p.batch if p.cu_seqlens_q is None else min(MIN_QUERIES * p.batch, 512 + 16 * p.batch)
    if card.arch != 90 or outer * tokens < least or p.num_splits > 1:
        return False
    # A few tiles on many keys are better split up, which only the portable kernel does.
    keys = min(p.capacity, p.left + p.right)
    fills_card = p.num_splits == 1 or keys <= 2048 or 2 * outer * ceil_div(tokens, 128) * heads >= card.cores
    return (
        is_plain(p)
        and fills_card
        and (dim, p.v.shape[3]) in HOPPER_DIMS
        and p.out.dtype in (p.q.dtype, torch.float32)
        and (p.capacity > 0 or p.fresh_k is not None)
        and p.scale > 1e-30
        and all(_suits_tma(tensor) for tensor in (p.q, p.out))
        and _can_read_keys(p)
        and is_available()
    )


def is_plain(problem: Problem) -> bool:
    """Whether the call is in 16 bits, and has none of the options that only the portable kernel takes."""
    p = problem
    options = p.k_scale, p.v_scale, p.boundaries, p.tree_mask, p.mask, p.alibi_slopes
    is_unscaled = p.q.dtype == p.k.dtype != torch.float32 and p.k_factor == p.v_factor == 1
    return is_unscaled and all(x is None for x in options) and not (p.xai_length or p.skip_cached or p.skip_fresh)


def can_gather(*tensors: Tensor | None) -> bool:
    """Triton copies 16 bytes at a time only where it knows the strides to be multiples of 16 elements."""
    views = [view(x) for x in tensors if x is not None]
    return all((x.base.data_ptr() | x.outer | x.token | x.head) % 16 == 0 for x in views)


def attend(problem: Problem, card: Card, least_queries: int = 0) -> None:
    """Sequences with fewer queries than the least are left out."""
    from ..kernels.hopper.kernel import attend as kernel

    p, spec = problem, _choose(problem)
    (outer, tokens, heads, _), rows = p.q.shape, ROWS * spec.consumers
    slots = ceil_div(tokens, rows) if p.cu_seqlens_q is None else tokens // rows + p.batch + 2
    lanes = outer * heads
    lane_keys = max(p.capacity, 1) * (p.batch // outer if p.cu_seqlens_k is None else 1)
    head_bytes = lane_keys * (spec.qk_dim + spec.v_dim) * p.k.element_size()
    section_lanes = min(lanes, spec.group * max(1, SECTION_BYTES // head_bytes))
    # The zigzag balances only lengths that the host knows. Ragged batches are left to the card's own scheduler.
    ragged = p.batch > 1 and any(x is not None for x in (p.cu_seqlens_q, p.cu_seqlens_k, p.kv_starts, p.kv_lens))
    programs = lanes * slots if ragged else min(lanes * slots, card.cores)
    k, v = (
        (view(x), 0) if spec.gather else _describe(x, spec.keys, columns)
        for x, columns in ((p.k, spec.panel), (p.v, spec.v_dim))
    )
    out = _describe(p.out, ROWS, spec.v_dim) if spec.staged else (view(p.out), 0)
    tensors, outer_tokens = zip(_describe(p.q, ROWS, spec.panel), k, v, out, strict=True)
    fresh_k, fresh_v, carry = (x if x is None else view(x) for x in (p.fresh_k, p.fresh_v, p.carry))
    scales = p.softcap or p.scale, p.scale / (1 if p.batch_invariant else p.softcap or 1)
    driver.launch(
        kernel, programs, p.q.device, *tensors, *outer_tokens, fresh_k, fresh_v,
        p.page_table, stride(p.page_table, 0), len(p.k), p.lse, carry, p.carry_lse, p.sinks, *scales,
        lanes, section_lanes, slots, p.batch, tokens, p.capacity, p.left, p.right, least_queries,
        p.cu_seqlens_q, p.cu_seqlens_k, p.kv_starts, p.kv_lens, spec,
        num_warps=4, maxnreg=168 if spec.consumers == 2 else 128, enable_fp_fusion=not p.batch_invariant,
    )  # fmt: skip


def _choose(problem: Problem) -> HopperSpec:
    p = problem
    heads, qk_dim, v_dim, gather = p.q.shape[2], p.q.shape[3], p.v.shape[3], _is_gathered(p)
    return HopperSpec(
        heads=heads,
        group=heads // p.k.shape[2],
        qk_dim=qk_dim,
        v_dim=v_dim,
        panel=qk_dim & -qk_dim,
        keys=hopper_keys(v_dim),
        stages=2,
        # Narrow heads wait on their exponentials, which a third warpgroup hides.
        consumers=3 if qk_dim == 64 and not gather and p.carry is None and not p.batch_invariant else 2,
        registers=240 if not gather else 232 if p.batch_invariant else GATHER_REGISTERS[qk_dim],
        staged=p.out.dtype == p.q.dtype and qk_dim <= 128,  # wider heads leave no shared memory for it
        page_size=0 if p.page_table is None else max(p.k.shape[1], 1),
        gather=gather,
        fresh=p.fresh_k is not None,
        window=_has_window(p),
        softcap=p.softcap > 0,
        carry=p.carry is not None,
        invariant=p.batch_invariant,
        clear_padding=p.clear_padding,
    )


def _has_window(problem: Problem) -> bool:
    return problem.left < UNBOUNDED


def _is_gathered(problem: Problem) -> bool:
    """TMA needs each block of keys to lie within one page."""
    p = problem
    if p.page_table is None:
        return False
    is_shifted = _has_window(p) or any(x is not None for x in (p.fresh_k, p.cu_seqlens_k, p.kv_starts))
    return is_shifted or p.k.shape[1] % hopper_keys(p.v.shape[3]) != 0 or not (_suits_tma(p.k) and _suits_tma(p.v))


def _can_read_keys(problem: Problem) -> bool:
    p = problem
    if not _is_gathered(p):
        # Invariant blocks lie at fixed places, and TMA cannot clip one at both ends.
        is_narrow = p.batch_invariant and p.left < hopper_keys(p.v.shape[3])
        return p.fresh_k is None and not is_narrow and _suits_tma(p.k) and _suits_tma(p.v)
    return can_gather(p.k, p.v, p.fresh_k, p.fresh_v) and 0 < len(p.k) < 2**31


@functools.cache
def is_available() -> bool:
    try:
        from ..kernels.hopper import kernel  # noqa: F401
        from ..kernels.latent import kernel as latent  # noqa: F401
    except (ImportError, AttributeError) as error:
        warnings.warn(f"infer-ops uses its slower portable kernel in place of the Hopper one: {error}", stacklevel=2)
        return False
    return True


def _suits_tma(tensor: Tensor) -> bool:
    """TMA takes addresses and strides that are multiples of 16 bytes, no stride of 0, and 32-bit coordinates."""
    outer, tokens, heads, _ = tensor.shape
    _, outer_step, token_step, head_step = view(tensor)
    aligned = tensor.data_ptr() % 16 == 0 and token_step % 8 == 0 and head_step % 8 == 0
    if not aligned or (tokens > 1 and token_step == 0) or (heads > 1 and head_step == 0):
        return False
    token_step = token_step or 8
    return outer_step % token_step == 0 and (outer - 1) * (outer_step // token_step) + tokens < TMA_SPAN


def _describe(tensor: Tensor, rows: int, columns: int) -> tuple[Any, int]:
    """The five-dimensional form that `_device/hopper/transfers.py` explains, and the batch stride in tokens."""
    from ..kernels.hopper.versions import TensorDescriptor

    _, _, heads, dim = tensor.shape
    _, outer_step, token_step, head_step = view(tensor)
    token_step, rewind = token_step or 8, 2**64 // TMA_SPAN // tensor.element_size()
    shape = [TMA_SPAN + 1, heads, TMA_SPAN, TMA_SPAN, dim]
    steps = [rewind - token_step, head_step or 8, token_step, token_step, 1]
    descriptor = TensorDescriptor(tensor, shape, steps, [1, 1, 1, rows, columns], _layout(rows, columns))
    return descriptor, outer_step // token_step


@functools.cache
def _layout(rows: int, dim: int) -> Any:
    from ..kernels.hopper.versions import gl

    return gl.NVMMASharedLayout.get_default_for([1, 1, 1, rows, dim], gl.float16)
