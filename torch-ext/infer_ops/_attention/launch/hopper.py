"""Decides whether the Hopper kernel fits a call, and launches it."""

import functools
import warnings
from typing import Any

import torch
from torch import Tensor

from ..._kv import pages
from ..._runtime import driver
from ..._runtime.card import Card
from ..._runtime.driver import optional_view, stride, view
from ..._runtime.sizes import ceil_div
from ..call import AttentionCall
from ..kernels.specs import TMA_SPAN, HopperSpec
from . import arguments
from .tuning import HOPPER_DIMS, hopper_keys

MIN_QUERIES = 64
ROWS = 64  # of a consumer
SECTION_BYTES = 2**24  # keys and values that are in use at once: L2 holds them even if each of its halves has a copy
GATHER_REGISTERS = {64: 208, 128: 224, 192: 216, 256: 232}  # of a consumer, by head dim

_make_spec = functools.cache(HopperSpec)


def fits(call: AttentionCall, card: Card) -> bool:
    if card.arch != 90 or not _is_prefill(call, card):
        return False
    q = call.queries.q
    out = call.outputs.out
    return (
        is_16_bit(call)
        and (call.queries.dim, call.kv.v_dim) in HOPPER_DIMS
        and out.dtype in (q.dtype, torch.float32)
        and (call.kv.capacity > 0 or call.kv.fresh_k is not None)
        and call.scoring.scale > 1e-30
        and not (call.tuning.batch_invariant and _varies_by_row(call))
        and _suits_tma(q)
        and _suits_tma(out)
        and _can_read_keys(call)
        and is_available()
    )


def is_16_bit(call: AttentionCall) -> bool:
    return call.queries.q.dtype == call.kv.k.dtype != torch.float32


def can_gather(*tensors: Tensor | None) -> bool:
    """Triton copies 16 bytes at a time only where it knows the strides to be multiples of 16 elements."""
    for tensor in tensors:
        if tensor is not None:
            _, outer_step, token_step, head_step = view(tensor)
            if tensor.data_ptr() % 16 or outer_step % 16 or token_step % 16 or head_step % 16:
                return False
    return True


@functools.cache
def is_available() -> bool:
    try:
        from ..kernels.hopper import kernel  # noqa: F401
        from ..kernels.latent import kernel as latent  # noqa: F401
    except (ImportError, AttributeError) as error:
        warnings.warn(f"infer-ops uses its slower portable kernel in place of the Hopper one: {error}", stacklevel=2)
        return False
    return True


def attend(call: AttentionCall, card: Card, least_queries: int = 0) -> None:
    """Sequences with fewer than `least_queries` are left out. kernels/hopper/schedule.py defines lanes and sections."""
    from ..kernels.hopper.kernel import attend as kernel

    queries = call.queries
    kv = call.kv
    outputs = call.outputs
    spec = _choose_spec(call)
    outer, tokens, heads, _ = queries.q.shape

    tile_rows = ROWS * spec.consumers
    if queries.is_packed:
        slots = tokens // tile_rows + queries.batch + 2
    else:
        slots = ceil_div(tokens, tile_rows)
    lanes = outer * heads
    lane_keys = max(kv.capacity, 1)
    if kv.cu_seqlens is None:
        lane_keys *= queries.batch // outer
    kv_head_bytes = lane_keys * (spec.qk_dim + spec.v_dim) * kv.k.element_size()
    section_lanes = min(lanes, spec.group * max(1, SECTION_BYTES // kv_head_bytes))

    # The zigzag balances only lengths that the host knows. Ragged batches are left to the card's own scheduler.
    programs = lanes * slots
    is_ragged = queries.batch > 1 and (queries.is_packed or kv.is_ragged)
    if not is_ragged:
        programs = min(programs, card.cores)

    q, q_outer = _operand(queries.q, ROWS, spec.panel, uses_tma=True)
    k, k_outer = _operand(kv.k, spec.keys, spec.panel, uses_tma=not spec.gather)
    v, v_outer = _operand(kv.v, spec.keys, spec.v_dim, uses_tma=not spec.gather)
    out, out_outer = _operand(outputs.out, ROWS, spec.v_dim, uses_tma=spec.staged)

    scoring = call.scoring
    outer_scale = scoring.softcap or scoring.scale
    tanh_scale = scoring.scale
    if scoring.softcap and not spec.invariant:
        tanh_scale /= scoring.softcap

    driver.launch(
        kernel,
        programs,
        queries.q.device,
        q=q,
        k=k,
        v=v,
        out=out,
        q_outer=q_outer,
        k_outer=k_outer,
        v_outer=v_outer,
        out_outer=out_outer,
        fresh_k=optional_view(kv.fresh_k),
        fresh_v=optional_view(kv.fresh_v),
        lse=outputs.lse,
        carry=optional_view(outputs.carry),
        carry_lse=outputs.carry_lse,
        sinks=scoring.sinks,
        alibi_slopes=scoring.alibi_slopes,
        slopes_stride=stride(scoring.alibi_slopes, 0),
        key_ranges=call.visibility.key_ranges,
        scale=outer_scale,
        tanh_scale=tanh_scale,
        lanes=lanes,
        section_lanes=section_lanes,
        slots=slots,
        left=call.visibility.left,
        right=call.visibility.right,
        least_queries=least_queries,
        **arguments.lengths(call),
        **arguments.pages(call),
        SPEC=spec,
        num_warps=4,
        maxnreg=168 if spec.consumers == 2 else 128,
        enable_fp_fusion=not spec.invariant,
    )


def _varies_by_row(call: AttentionCall) -> bool:
    """Such options cost a consumer registers, and only the portable kernel has a batch-invariant form of them."""
    return call.visibility.key_ranges is not None or call.scoring.alibi_slopes is not None


def _is_prefill(call: AttentionCall, card: Card) -> bool:
    """Whether there are enough queries to fill this kernel's tall tiles, and the card."""
    queries = call.queries
    outer, tokens, heads, _ = queries.q.shape
    least = MIN_QUERIES * queries.batch
    if queries.is_packed:
        # It is worth it if it may be one long prompt among decodes, and is unlikely to be all verification.
        least = min(least, 512 + 16 * queries.batch)
    if outer * tokens < least:
        return False
    if call.tuning.num_splits:
        return call.tuning.num_splits == 1
    # A few tiles on many keys are better split up, which only the portable kernel does.
    keys = min(call.kv.capacity, call.visibility.left + call.visibility.right)
    tiles = outer * ceil_div(tokens, 128) * heads
    return keys <= 2048 or 2 * tiles >= card.cores


def _choose_spec(call: AttentionCall) -> HopperSpec:
    kv = call.kv
    qk_dim = call.queries.dim
    gather = _is_gathered(call)
    invariant = call.tuning.batch_invariant
    has_carry = call.outputs.carry is not None

    consumers = 2
    if qk_dim == 64 and not (gather or has_carry or invariant or _varies_by_row(call)):
        consumers = 3  # narrow heads wait on their exponentials, which a third warpgroup hides
    has_ranges = call.visibility.key_ranges is not None
    if not gather:
        registers = 232 if has_ranges else 240
    elif invariant:
        registers = 232
    else:
        registers = GATHER_REGISTERS[qk_dim]

    return _make_spec(
        heads=call.queries.heads,
        group=call.group,
        qk_dim=qk_dim,
        v_dim=kv.v_dim,
        panel=qk_dim & -qk_dim,  # the largest power of two that divides it
        keys=hopper_keys(kv.v_dim),
        stages=2,
        consumers=consumers,
        registers=registers,
        staged=call.outputs.out.dtype == call.queries.q.dtype and qk_dim <= 128,  # wider heads leave no room for it
        page_size=pages.page_size(kv.k, kv.page_table),
        gather=gather,
        fresh=kv.fresh_k is not None,
        window=call.visibility.has_window or has_ranges,
        ranges=has_ranges,
        softcap=call.scoring.softcap > 0,
        alibi=call.scoring.alibi_slopes is not None,
        carry=has_carry,
        invariant=invariant,
        clear_padding=call.outputs.clear_padding,
    )


def _is_gathered(call: AttentionCall) -> bool:
    """Whether keys are copied row by row. TMA needs each block of keys to lie within one page."""
    kv = call.kv
    if kv.page_table is None:
        return False
    if call.visibility.has_window or kv.fresh_k is not None or kv.cu_seqlens is not None or kv.starts is not None:
        return True  # blocks may then start anywhere in a page
    return kv.k.shape[1] % hopper_keys(kv.v_dim) != 0 or not (_suits_tma(kv.k) and _suits_tma(kv.v))


def _can_read_keys(call: AttentionCall) -> bool:
    kv = call.kv
    if _is_gathered(call):
        return can_gather(kv.k, kv.v, kv.fresh_k, kv.fresh_v) and 0 < kv.k.shape[0] < 2**31
    # Invariant blocks lie at fixed places, and TMA cannot clip one at both ends.
    is_narrow = call.tuning.batch_invariant and call.visibility.left < hopper_keys(kv.v_dim)
    return kv.fresh_k is None and not is_narrow and _suits_tma(kv.k) and _suits_tma(kv.v)


def _suits_tma(tensor: Tensor) -> bool:
    """TMA takes addresses and strides that are multiples of 16 bytes, no stride of 0, and 32-bit coordinates."""
    outer, tokens, heads, _ = tensor.shape
    _, outer_step, token_step, head_step = view(tensor)
    is_aligned = tensor.data_ptr() % 16 == 0 and token_step % 8 == 0 and head_step % 8 == 0
    is_expanded = (tokens > 1 and token_step == 0) or (heads > 1 and head_step == 0)
    if not is_aligned or is_expanded:
        return False
    token_step = token_step or 8
    return outer_step % token_step == 0 and (outer - 1) * (outer_step // token_step) + tokens < TMA_SPAN


def _operand(tensor: Tensor, rows: int, columns: int, uses_tma: bool) -> tuple[Any, int]:
    """The descriptor that kernels/hopper/transfers.py explains and the batch stride in tokens, or else a view and 0."""
    if not uses_tma:
        return view(tensor), 0
    _, _, heads, dim = tensor.shape
    _, outer_step, token_step, head_step = view(tensor)
    token_step = token_step or 8
    template = _descriptor_template(tensor.dtype, heads, dim, token_step, head_step or 8, rows, columns)
    # Gluon's checks of a new descriptor take a fifth of a call's host time. `_suits_tma` has checked the address.
    descriptor = object.__new__(type(template))
    vars(descriptor).update(vars(template), base=tensor)
    return descriptor, outer_step // token_step


@functools.lru_cache(maxsize=1024)
def _descriptor_template(
    dtype: torch.dtype, heads: int, dim: int, token_step: int, head_step: int, rows: int, columns: int
) -> Any:
    """A descriptor of no memory."""
    from ..kernels.hopper.versions import TensorDescriptor, gl

    rewind = 2**64 // TMA_SPAN // dtype.itemsize
    shape = [TMA_SPAN + 1, heads, TMA_SPAN, TMA_SPAN, dim]
    steps = [rewind - token_step, head_step, token_step, token_step, 1]
    block = [1, 1, 1, rows, columns]
    layout = gl.NVMMASharedLayout.get_default_for(block, gl.float16)
    return TensorDescriptor(torch.empty(0, dtype=dtype, device="cpu"), shape, steps, block, layout)
