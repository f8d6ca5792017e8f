"""flash-attn's KV cache: where a sequence lies in it, and where its new tokens go."""

import torch
from torch import Tensor

from .. import _attention
from .._attention.call import AttentionCall
from .._kv import pages
from .._runtime import checks as check
from . import _rotary


def check_block_table(block_table: Tensor, device: torch.device, batch: int) -> None:
    check.tensor("block_table", block_table, check.INDICES, device, (2,))
    check.shape("block_table", block_table, (batch, block_table.shape[1]), "a row for each sequence")


def call_on(
    q: Tensor, k_cache: Tensor, v_cache: Tensor, rows: Tensor | None, block_table: Tensor | None
) -> AttentionCall:
    """The call without its lengths. A row of the cache that `rows` chooses is a page as long as the capacity."""
    batch = check.tensor("q", q, check.FLOATS, dims=(4,)).shape[0]
    for name, cache in ("k_cache", k_cache), ("v_cache", v_cache):
        check.tensor(name, cache, check.STORED, dims=(4,))
        if cache.stride(3) != 1:
            raise ValueError(f"{name} must have a last stride of 1, got strides {cache.stride()}")
    if block_table is not None:
        if rows is not None:
            raise ValueError("cache_batch_idx must be None with a block_table, which already places each sequence")
        check_block_table(block_table, q.device, batch)
    elif rows is not None:
        block_table = check.vector("cache_batch_idx", rows, q.device, batch)[:, None]
    else:
        if k_cache.shape[0] != batch or v_cache.shape[0] != batch:
            k_cache = k_cache[:batch]
            v_cache = v_cache[:batch]
        return _attention.dense(q, k_cache, v_cache, names=("q", "k_cache", "v_cache", "out"))
    return _attention.paged(q, k_cache, v_cache, block_table, block_table.new_empty(batch))


def check_new_tokens(call: AttentionCall, k: Tensor | None, v: Tensor | None, k_cache: Tensor, v_cache: Tensor) -> int:
    """Returns how many each sequence gets."""
    if k is None and v is None:
        return 0
    q = call.queries.q
    added = check.tensor("k", k, (q.dtype,), dims=(4,)).shape[1]
    for name, new, cache in ("k", k, k_cache), ("v", v, v_cache):
        shape = (call.queries.batch, added, *cache.shape[2:])
        new = check.tensor(name, new, (q.dtype,), q.device)
        check.shape(name, new, shape, "q's batch, new tokens, the cache's heads, dim")
    return added


def old_ends(call: AttentionCall, cache_seqlens: int | Tensor | None, added: int) -> Tensor:
    """Where each sequence ends before the append."""
    if isinstance(cache_seqlens, Tensor):
        return check.vector("cache_seqlens", cache_seqlens, call.queries.q.device, call.queries.batch)
    if cache_seqlens is None and added:
        raise ValueError("cache_seqlens must say where to append k and v, got None")
    if cache_seqlens is None:
        cache_seqlens = call.kv.capacity
    end = check.integer("cache_seqlens", cache_seqlens, minimum=0, maximum=call.kv.capacity - added)
    return call.queries.q.new_full((call.queries.batch,), end, dtype=torch.int32)


def set_lengths(call: AttentionCall, ends: Tensor, added: int, cache_leftpad: Tensor | None) -> None:
    kv = call.kv
    kv.lengths = ends + added if added else ends
    if cache_leftpad is not None:
        kv.starts = check.vector("cache_leftpad", cache_leftpad, call.queries.q.device, call.queries.batch)
        kv.lengths = kv.lengths - kv.starts


def check_rotary(call: AttentionCall, cos: Tensor | None, sin: Tensor | None) -> tuple[Tensor, Tensor]:
    cos = check.tensor("rotary_cos", cos, check.FLOATS, call.queries.q.device, (2,))
    sin = check.tensor("rotary_sin", sin, check.FLOATS, call.queries.q.device)
    check.shape("rotary_sin", sin, cos.shape, "that of rotary_cos")
    rows = max(call.kv.capacity, 1)
    pairs = call.queries.q.shape[3] // 2
    if cos.shape[0] < rows or cos.shape[1] > pairs:
        raise ValueError(
            f"rotary_cos must have at least {rows} rows (the cache's capacity) and at most {pairs} columns "
            f"(half the head dim), got shape {list(cos.shape)}"
        )
    return cos, sin


def positions_from(starts: Tensor, count: int) -> Tensor:
    return starts[:, None] + torch.arange(count, device=starts.device)


def rotate(tensor: Tensor, tables: tuple[Tensor, Tensor], positions: Tensor, interleaved: bool) -> Tensor:
    cos, sin = tables
    positions = positions.clamp(0, cos.shape[0] - 1)
    return _rotary.rotate(tensor, cos[positions], sin[positions], interleaved)


def slots(call: AttentionCall, positions: Tensor) -> Tensor:
    """The cache slot of each `[B, n]` position: negative, and so skipped, where the sequence has no such position."""
    kv = call.kv
    if kv.capacity == 0:
        return torch.full_like(positions, -1)
    page_size = kv.k.shape[1]
    inside = positions.clamp(0, kv.capacity - 1)
    if kv.page_table is None:
        page = torch.arange(call.queries.batch, device=positions.device)[:, None]
        offset = inside
    else:
        page, offset = pages.look_up(kv.page_table, inside, page_size)
    return torch.where(inside == positions, page * page_size + offset, -1)
