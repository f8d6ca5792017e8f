"""flash-attn's KV cache: where a sequence lies in it, and where its new tokens go."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from ... import _attention
from ..._attention import AttentionCall
from ..._runtime import checks as check
from ..._runtime import replay
from ..._runtime.gradients import refuse_gradients
from ...kv_cache import write_kv
from .. import _places, _rotary
from . import calls
from .options import Options


class NewTokens(NamedTuple):
    k: Tensor
    v: Tensor
    places: _places.Places
    counts: Tensor | int  # of each sequence
    is_used: Tensor | None  # packed rows outside every sequence are not


@replay.entry
def attend(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    k: Tensor | None,
    v: Tensor | None,
    rotary_cos: Tensor | None,
    rotary_sin: Tensor | None,
    rotary_interleaved: bool,
    rotary_seqlens: Tensor | None,
    cache_seqlens: int | Tensor | None,
    cache_batch_idx: Tensor | None,
    cache_leftpad: Tensor | None,
    block_table: Tensor | None,
    page_table: Tensor | None,
    cu_seqlens_q: Tensor | None,
    cu_seqlens_k_new: Tensor | None,
    *fields: Any,
) -> calls.Result:
    """`flash_attn_with_kvcache`, replayed as `calls` explains."""
    options = Options(*fields)
    interleaved = check.flag("rotary_interleaved", rotary_interleaved)
    call = _call_on(q, k_cache, v_cache, cache_batch_idx, block_table, page_table, cu_seqlens_q, options.out)
    descales = calls.set_options(call, q, options)
    new = _new_tokens(call, q, k, v, k_cache, v_cache, cu_seqlens_k_new)
    if new is not None and new.k.dtype != k_cache.dtype and any(each is not None for each in descales):
        raise TypeError(f"with descales, k and v must already have the cache's dtype, {k_cache.dtype}")
    ends = _old_ends(call, cache_seqlens, new)
    _set_lengths(call, ends, new, cache_leftpad)

    has_rotary = rotary_cos is not None or rotary_sin is not None
    if new is None:
        if has_rotary:
            raise ValueError("rotary_cos and rotary_sin apply only together with new tokens, but k is None")
        return calls.finish(call, q, options, descales)

    keys = calls.widened(new.k)
    if has_rotary:
        cos, sin = _check_rotary(call, rotary_cos, rotary_sin)
        starts = ends
        if rotary_seqlens is not None:
            starts = check.vector("rotary_seqlens", rotary_seqlens, q.device, call.queries.batch)
        if call.queries.batch > 0:
            call.queries.q = _rotate_queries(call, cos, sin, starts, options, interleaved)
            keys = _rotary.rotate_by_table(keys, cos, sin, starts[new.places.sequence] + new.places.offset, interleaved)
    if call.queries.batch > 0:
        write_kv(keys, calls.widened(new.v), k_cache, v_cache, _slots(call, ends, new))
    result = calls.finish(call, q, options, descales)
    refuse_gradients([result] if isinstance(result, Tensor) else result, (k, v))
    return result


def _call_on(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    rows: Tensor | None,
    block_table: Tensor | None,
    page_table: Tensor | None,
    cu_seqlens_q: Tensor | None,
    out: Tensor | None,
) -> AttentionCall:
    """The call without its lengths. A row of the cache that `rows` chooses is a page as long as the capacity."""
    if cu_seqlens_q is None:
        batch = check.tensor("q", q, check.STORED, dims=(4,)).shape[0]
    else:
        check.tensor("q", q, check.STORED, dims=(3,))
        batch = check.running_sum("cu_seqlens_q", cu_seqlens_q, q.device).shape[0] - 1
    for name, cache in ("k_cache", k_cache), ("v_cache", v_cache):
        check.tensor(name, cache, check.STORED, dims=(4,))
        if cache.stride(3) != 1:
            raise ValueError(f"{name} must have a last stride of 1, got strides {cache.stride()}")
    if block_table is not None and rows is not None:
        raise ValueError("cache_batch_idx must be None with a block_table, which already places each sequence")
    table = calls.check_table(block_table, page_table, q.device, batch if rows is None else None)
    if rows is not None:
        rows = check.vector("cache_batch_idx", rows, q.device, batch)
        table = rows[:, None] if table is None else table[rows.clamp(0, table.shape[0] - 1)]

    q = calls.widened(q)
    if table is not None:
        return _attention.paged(q, k_cache, v_cache, table, table.new_empty(batch), cu_seqlens_q=cu_seqlens_q, out=out)
    if k_cache.shape[0] != batch or v_cache.shape[0] != batch:
        k_cache = k_cache[:batch]
        v_cache = v_cache[:batch]
    names = ("q", "k_cache", "v_cache", "out")
    return _attention.dense(q, k_cache, v_cache, cu_seqlens_q=cu_seqlens_q, out=out, names=names)


def _new_tokens(
    call: AttentionCall,
    q: Tensor,
    k: Tensor | None,
    v: Tensor | None,
    k_cache: Tensor,
    v_cache: Tensor,
    bounds: Tensor | None,
) -> NewTokens | None:
    """Without `k`, its `bounds` are not read: engines pass them all the same."""
    if k is None and v is None:
        return None
    batch = call.queries.batch
    k = check.tensor("k", k, (q.dtype,), q.device, (4 if bounds is None else 3,))
    v = check.tensor("v", v, (q.dtype,), q.device)
    tokens = (batch, k.shape[1]) if bounds is None else k.shape[:1]
    for name, new, cache in ("k", k, k_cache), ("v", v, v_cache):
        check.shape(name, new, (*tokens, *cache.shape[2:]), "q's batch, new tokens, the cache's heads, dim")
    if bounds is None:
        return NewTokens(k, v, _places.batched(batch, k.shape[1], q.device), k.shape[1], None)
    bounds = check.running_sum("cu_seqlens_k_new", bounds, q.device, batch)
    is_used = _places.is_inside(bounds, k.shape[0])
    return NewTokens(k, v, _places.packed(bounds, k.shape[0]), bounds.diff(), is_used)


def _old_ends(call: AttentionCall, cache_seqlens: int | Tensor | None, new: NewTokens | None) -> Tensor:
    """Where each sequence ends before the append."""
    if isinstance(cache_seqlens, Tensor):
        return check.vector("cache_seqlens", cache_seqlens, call.queries.q.device, call.queries.batch)
    if cache_seqlens is None and new is not None and new.k.shape[-3] > 0:
        raise ValueError("cache_seqlens must say where to append k and v, got None")
    room = call.kv.capacity
    if new is not None and isinstance(new.counts, int):
        room -= new.counts
    end = room if cache_seqlens is None else check.integer("cache_seqlens", cache_seqlens, minimum=0, maximum=room)
    return call.queries.q.new_full((call.queries.batch,), end, dtype=torch.int32)


def _set_lengths(call: AttentionCall, ends: Tensor, new: NewTokens | None, cache_leftpad: Tensor | None) -> None:
    kv = call.kv
    kv.lengths = ends if new is None else ends + new.counts
    if cache_leftpad is not None:
        kv.starts = check.vector("cache_leftpad", cache_leftpad, call.queries.q.device, call.queries.batch)
        kv.lengths = kv.lengths - kv.starts


def _check_rotary(call: AttentionCall, cos: Tensor | None, sin: Tensor | None) -> tuple[Tensor, Tensor]:
    cos = check.tensor("rotary_cos", cos, check.STORED, call.queries.q.device, (2,))
    sin = check.tensor("rotary_sin", sin, check.STORED, call.queries.q.device)
    check.shape("rotary_sin", sin, cos.shape, "that of rotary_cos")
    rows = max(call.kv.capacity, 1)
    pairs = call.queries.q.shape[3] // 2
    if cos.shape[0] < rows or cos.shape[1] > pairs:
        raise ValueError(
            f"rotary_cos must have at least {rows} rows (the cache's capacity) and at most {pairs} columns "
            f"(half the head dim), got shape {list(cos.shape)}"
        )
    return calls.widened(cos), calls.widened(sin)


def _rotate_queries(
    call: AttentionCall, cos: Tensor, sin: Tensor, starts: Tensor, options: Options, interleaved: bool
) -> Tensor:
    """Where no mask depends on positions, all of a sequence's queries take the first."""
    sequence, offset = _places.of_queries(call)
    positions = starts[sequence]
    if options.left >= 0 or options.right >= 0 or options.chunk:
        positions = positions + offset
    return _rotary.rotate_by_table(call.queries.q, cos, sin, positions, interleaved)


def _slots(call: AttentionCall, ends: Tensor, new: NewTokens) -> Tensor:
    """The cache slot of each new token: negative, and so skipped, where its sequence has no such position."""
    kv = call.kv
    sequence, offset = new.places
    positions = ends[sequence] + offset
    if kv.capacity == 0:
        return torch.full_like(positions, -1)
    page_size = kv.k.shape[1]
    inside = positions.clamp(0, kv.capacity - 1)
    page = sequence
    if kv.page_table is not None:
        page = kv.page_table[sequence, inside // page_size].long()
    is_written = inside == positions
    if new.is_used is not None:
        is_written = is_written & new.is_used
    return torch.where(is_written, page * page_size + inside % page_size, -1)
