"""Decides whether the Hopper kernel serves a `Problem`, and launches it."""

import functools
import math
import warnings
from typing import Any

import torch
from torch import Tensor

from .._device.specs import TMA_SPAN, HopperSpec
from .._problem import Problem
from .._tuning import Card, ceil_div
from . import runtime

HEAD_DIM = 128
MIN_QUERIES = 64
SECTION_BYTES = 2**24  # keys and values that are in use at once: L2 holds them even if each of its halves has a copy


def serves(problem: Problem, card: Card) -> bool:
    p = problem
    outer, tokens, heads, dim = p.q.shape
    if card.arch != 90 or outer * tokens < MIN_QUERIES * p.batch or p.num_splits > 1:
        return False
    options = p.page_table, p.fresh_k, p.k_scale, p.v_scale, p.boundaries, p.tree_mask, p.mask, p.alibi_slopes
    plain = all(option is None for option in options) and not p.softcap and not p.xai_length
    # A few tiles on many keys are better split up, which only the portable kernel does.
    fills_card = p.num_splits == 1 or p.capacity <= 2048 or 2 * outer * ceil_div(tokens, 128) * heads >= card.cores
    return (
        plain
        and fills_card
        and dim == p.v.shape[3] == HEAD_DIM
        and p.q.dtype == p.k.dtype != torch.float32
        and p.out.dtype in (p.q.dtype, torch.float32)
        and p.left >= p.capacity > 0
        and p.scale > 1e-30
        and p.k_factor == p.v_factor == 1
        and all(_suits_tma(tensor) for tensor in (p.q, p.k, p.v, p.out))
        and _is_available()
    )


def attend(problem: Problem, card: Card) -> None:
    from .._device.hopper.kernel import attend as kernel

    p = problem
    outer, tokens, heads, _ = p.q.shape
    spec = HopperSpec(heads, heads // p.k.shape[2], HEAD_DIM, p.carry is not None, p.out.dtype == torch.float32)
    slots = ceil_div(tokens, spec.rows) if p.cu_seqlens_q is None else tokens // spec.rows + p.batch + 2
    lanes = outer * heads
    head_bytes = 2 * p.capacity * HEAD_DIM * p.k.element_size() * (p.batch if p.k.shape[0] > outer else 1)
    section_lanes = min(lanes, spec.group * max(1, SECTION_BYTES // head_bytes))
    # The zigzag balances only lengths that the host knows. Ragged batches are left to the card's own scheduler.
    ragged = p.batch > 1 and any(x is not None for x in (p.cu_seqlens_q, p.cu_seqlens_k, p.kv_starts, p.kv_lens))
    programs = lanes * slots if ragged else min(lanes * slots, card.cores)
    blocks = (p.q, spec.rows // 2), (p.k, spec.keys), (p.v, spec.keys), (p.q if spec.wide else p.out, spec.rows // 2)
    descriptors, outer_tokens = zip(*(_describe(*block) for block in blocks), strict=True)
    runtime.launch(
        kernel, programs, p.q.device, *descriptors, *outer_tokens,
        runtime.view(p.out) if spec.wide else None, p.lse, p.carry if p.carry is None else runtime.view(p.carry),
        p.carry_lse, p.sinks, p.scale * math.log2(math.e), lanes, section_lanes, slots, p.batch, tokens, p.capacity,
        p.right, p.cu_seqlens_q, p.cu_seqlens_k, p.kv_starts, p.kv_lens, spec, num_warps=4, maxnreg=168,
    )  # fmt: skip


@functools.cache
def _is_available() -> bool:
    try:
        from .._device.hopper import kernel  # noqa: F401
    except (ImportError, AttributeError) as error:
        warnings.warn(f"infer-ops uses its slower portable kernel in place of the Hopper one: {error}", stacklevel=2)
        return False
    return True


def _suits_tma(tensor: Tensor) -> bool:
    """TMA takes addresses and strides that are multiples of 16 bytes, no stride of 0, and 32-bit coordinates."""
    outer, tokens, heads, _ = tensor.shape
    _, outer_step, token_step, head_step = runtime.view(tensor)
    aligned = tensor.data_ptr() % 16 == 0 and token_step % 8 == 0 and head_step % 8 == 0
    if not aligned or (tokens > 1 and token_step == 0) or (heads > 1 and head_step == 0):
        return False
    token_step = token_step or 8
    return outer_step % token_step == 0 and (outer - 1) * (outer_step // token_step) + tokens < TMA_SPAN


def _describe(tensor: Tensor, rows: int) -> tuple[Any, int]:
    """The five-dimensional form that `_device/hopper/transfers.py` explains, and the batch stride in tokens."""
    from .._device.hopper.versions import TensorDescriptor

    _, _, heads, dim = tensor.shape
    _, outer_step, token_step, head_step = runtime.view(tensor)
    token_step, rewind = token_step or 8, 2**64 // TMA_SPAN // tensor.element_size()
    shape = [TMA_SPAN + 1, heads, TMA_SPAN, TMA_SPAN, dim]
    steps = [rewind - token_step, head_step or 8, token_step, token_step, 1]
    return TensorDescriptor(tensor, shape, steps, [1, 1, 1, rows, dim], _layout(rows, dim)), outer_step // token_step


@functools.cache
def _layout(rows: int, dim: int) -> Any:
    from .._device.hopper.versions import gl

    return gl.NVMMASharedLayout.get_default_for([1, 1, 1, rows, dim], gl.float16)
