"""Decides whether the Hopper kernel fits a call, and launches it."""

import dataclasses
import functools
import warnings
from typing import Any

import torch
from torch import Tensor

from ..._kv import pages
from ..._runtime import driver
from ..._runtime.card import Card
from ..._runtime.driver import optional_view, stride, view
from ..._runtime.sizes import ceil_div, power_of_two
from ..call import AttentionCall, Visibility
from ..kernels.specs import TMA_SPAN, HopperSpec
from . import arguments, survey
from .tuning import HOPPER_DIMS, INVARIANT_HOPPER_DIMS, hopper_keys

MIN_QUERIES = 64
ROWS = 64  # of a consumer
SECTION_BYTES = 2**24  # keys and values that are in use at once: L2 holds them even if each of its halves has a copy
GATHER_REGISTERS = {64: 208, 128: 224, 192: 216, 256: 232, 512: 232}  # of a consumer, by head dim
MOST_V_COLUMNS = 256  # whose sums fit in registers. Wider values take several launches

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
        and (not call.tuning.batch_invariant or _has_invariant_form(call))
        and (not _needs_lists(call) or _can_list(call))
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
    spec = _choose_spec(call)
    listed = survey.run(call, card, _grid(call), least_queries) if spec.list_lanes else None
    if call.kv.v_dim <= MOST_V_COLUMNS:
        _launch(call, card, spec, listed, least_queries)
        return
    for first in range(0, call.kv.v_dim, MOST_V_COLUMNS):
        _launch(_with_values(call, slice(first, first + MOST_V_COLUMNS)), card, spec, listed, least_queries)


def _launch(
    call: AttentionCall, card: Card, spec: HopperSpec, listed: survey.Survey | None, least_queries: int
) -> None:
    from ..kernels.hopper.kernel import attend as kernel

    queries = call.queries
    kv = call.kv
    outputs = call.outputs
    outer, _, heads, _ = queries.q.shape
    slots, sequence_slots = _share_slots(call, spec)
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

    visibility = call.visibility if listed is None else Visibility()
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
        key_ranges=visibility.key_ranges,
        lists=None if listed is None else listed.lists,
        list_bits=None if listed is None else listed.bits,
        list_width=0 if listed is None else listed.width,
        scale=outer_scale,
        tanh_scale=tanh_scale,
        lanes=lanes,
        section_lanes=section_lanes,
        slots=slots,
        sequence_slots=sequence_slots,
        left=visibility.left,
        right=visibility.right,
        least_queries=least_queries,
        **arguments.lengths(call),
        **arguments.pages(call),
        SPEC=spec,
        num_warps=4,
        maxnreg=168 if spec.consumers == 2 else 128,
        enable_fp_fusion=not spec.invariant,
    )


def _slots(call: AttentionCall, tile_rows: int) -> int:
    """In a lane."""
    queries = call.queries
    if queries.is_packed:
        return queries.tokens // tile_rows + queries.batch + 2
    return ceil_div(queries.tokens, tile_rows)


def _share_slots(call: AttentionCall, spec: HopperSpec) -> tuple[int, int]:
    """The slots in a lane, and those of each sequence or 0.

    If packed sequences are about equally long, each gets as many slots as the longest, and few are idle.
    """
    slots = _slots(call, ROWS * spec.consumers)
    sequences = call.queries.batch
    if spec.clear_padding:
        sequences += 2  # the tokens before and after them
    each = ceil_div(call.tuning.longest_queries, ROWS * spec.consumers)
    if spec.may_be_even and call.queries.batch > 1 and 0 < sequences * each < slots:
        return sequences * each, each
    return slots, 0


def _with_values(call: AttentionCall, columns: slice) -> AttentionCall:
    def cut(tensor: Tensor | None) -> Any:
        return None if tensor is None else tensor[..., columns]

    kv = dataclasses.replace(call.kv, v=cut(call.kv.v), fresh_v=cut(call.kv.fresh_v))
    outputs = dataclasses.replace(call.outputs, out=cut(call.outputs.out), carry=cut(call.outputs.carry))
    return dataclasses.replace(call, kv=kv, outputs=outputs)


def _varies_by_row(call: AttentionCall) -> bool:
    """Such options cost a consumer registers."""
    return call.visibility.key_ranges is not None or call.scoring.alibi_slopes is not None or _needs_lists(call)


def _has_invariant_form(call: AttentionCall) -> bool:
    return not _varies_by_row(call) and (call.queries.dim, call.kv.v_dim) in INVARIANT_HOPPER_DIMS


def _needs_lists(call: AttentionCall) -> bool:
    return call.visibility.mask is not None or call.visibility.tree_mask is not None


def _can_list(call: AttentionCall) -> bool:
    """A bit cannot hold a bias."""
    mask = call.visibility.mask
    has_biases = call.scoring.alibi_slopes is not None or (mask is not None and mask.is_floating_point())
    return not has_biases and survey.fits(call, _grid(call))


def _grid(call: AttentionCall) -> survey.Grid:
    slots = len(call.queries.q) * _slots(call, 2 * ROWS)
    return survey.Grid(slots, 1, 2 * ROWS, hopper_keys(call.kv.v_dim), has_bits=True)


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
    gather = _is_gathered(call)
    panel_unit = 64 if gather else 32
    qk_dim = ceil_div(call.queries.dim, panel_unit) * panel_unit
    v_columns = min(kv.v_dim, MOST_V_COLUMNS)
    is_listed = _needs_lists(call)
    invariant = call.tuning.batch_invariant
    has_carry = call.outputs.carry is not None
    may_know_longest = call.tuning.longest_queries > 0 or kv.fresh_k is not None  # extend has one variant either way

    consumers = 2
    if qk_dim == 64 and not (gather or has_carry or invariant or _varies_by_row(call)):
        consumers = 3  # narrow heads wait on their exponentials, which a third warpgroup hides
    has_ranges = call.visibility.key_ranges is not None and not is_listed
    if not gather:
        registers = 232 if has_ranges else 240
    elif invariant:
        registers = 232
    elif kv.fresh_k is not None and qk_dim == 128:
        registers = 216  # the producer needs more, for its second source of keys
    else:
        registers = GATHER_REGISTERS[qk_dim]

    return _make_spec(
        heads=call.queries.heads,
        group=call.group,
        qk_dim=qk_dim,
        v_dim=power_of_two(v_columns),
        qk_columns=call.queries.dim,
        v_columns=v_columns,
        panel=min(qk_dim & -qk_dim, 256),  # the largest power of two that divides it, and that TMA takes
        keys=hopper_keys(kv.v_dim),
        stages=2,
        consumers=consumers,
        registers=registers,
        staged=call.outputs.out.dtype == call.queries.q.dtype and qk_dim <= 128,  # wider heads leave no room for it
        page_size=pages.page_size(kv.k, kv.page_table),
        gather=gather,
        fresh=kv.fresh_k is not None,
        window=(call.visibility.has_window and not is_listed) or has_ranges,
        ranges=has_ranges,
        list_lanes=survey.lanes(call, 1) if is_listed else 0,
        softcap=call.scoring.softcap > 0,
        alibi=call.scoring.alibi_slopes is not None,
        carry=has_carry,
        invariant=invariant,
        clear_padding=call.outputs.clear_padding,
        may_be_even=call.queries.is_packed and may_know_longest and not is_listed,
    )


def _is_gathered(call: AttentionCall) -> bool:
    """Whether keys are copied row by row. TMA needs each block of keys to lie within one page."""
    kv = call.kv
    if _needs_lists(call):
        return True  # a key that the mask hides may hold NaN, and must not be copied
    if kv.page_table is None:
        return False
    if call.visibility.has_window or kv.fresh_k is not None or kv.cu_seqlens is not None or kv.starts is not None:
        return True  # blocks may then start anywhere in a page
    return kv.k.shape[1] % hopper_keys(kv.v_dim) != 0 or not (_suits_tma(kv.k) and _suits_tma(kv.v))


def _can_read_keys(call: AttentionCall) -> bool:
    kv = call.kv
    if _is_gathered(call):
        has_one_fresh_run = kv.fresh_k is None or len(kv.fresh_k) == 1
        return can_gather(kv.k, kv.v, kv.fresh_k, kv.fresh_v) and 0 < kv.k.shape[0] < 2**31 and has_one_fresh_run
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
    return driver.rebased(template, tensor), outer_step // token_step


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
