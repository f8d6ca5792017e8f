"""flash-attn's KV cache: where a sequence lies in it, and where its new tokens go."""

import torch
from torch import Tensor

from .. import _attention
from .._attention.call import Problem
from .._runtime import checks as check
from . import _rotary


def check_block_table(block_table: Tensor, device: torch.device, batch: int) -> None:
    check.tensor("block_table", block_table, check.INDICES, device, (2,))
    check.shape("block_table", block_table, (batch, block_table.shape[1]), "a row for each sequence")


def problem_on(q: Tensor, k_cache: Tensor, v_cache: Tensor, rows: Tensor | None, block_table: Tensor | None) -> Problem:
    """The problem without its lengths. A row of the cache that `rows` chooses is a page as long as the capacity."""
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
        return _attention.dense(q, k_cache[:batch], v_cache[:batch], names=("q", "k_cache", "v_cache", "out"))
    return _attention.paged(q, k_cache, v_cache, block_table, block_table.new_empty(batch))


def check_new_tokens(problem: Problem, k: Tensor | None, v: Tensor | None, k_cache: Tensor, v_cache: Tensor) -> int:
    """Returns how many each sequence gets."""
    if k is None and v is None:
        return 0
    added = check.tensor("k", k, (problem.q.dtype,), dims=(4,)).shape[1]
    for name, new, cache in ("k", k, k_cache), ("v", v, v_cache):
        new = check.tensor(name, new, (problem.q.dtype,), problem.q.device)
        check.shape(
            name, new, (problem.batch, added, *cache.shape[2:]), "q's batch, new tokens, the cache's heads, dim"
        )
    return added


def old_ends(problem: Problem, cache_seqlens: int | Tensor | None, added: int) -> Tensor:
    if isinstance(cache_seqlens, Tensor):
        return check.vector("cache_seqlens", cache_seqlens, problem.q.device, problem.batch)
    if cache_seqlens is None and added:
        raise ValueError("cache_seqlens must say where to append k and v, got None")
    end = problem.capacity if cache_seqlens is None else cache_seqlens
    end = check.integer("cache_seqlens", end, minimum=0, maximum=problem.capacity - added)
    return problem.q.new_full((problem.batch,), end, dtype=torch.int32)


def check_rotary(problem: Problem, cos: Tensor | None, sin: Tensor | None) -> tuple[Tensor, Tensor]:
    cos = check.tensor("rotary_cos", cos, check.FLOATS, problem.q.device, (2,))
    sin = check.tensor("rotary_sin", sin, check.FLOATS, problem.q.device)
    check.shape("rotary_sin", sin, cos.shape, "that of rotary_cos")
    rows, pairs = max(problem.capacity, 1), problem.q.shape[3] // 2
    if cos.shape[0] < rows or cos.shape[1] > pairs:
        raise ValueError(
            f"rotary_cos must have at least {rows} rows (the cache's capacity) and at most {pairs} columns "
            f"(half the head dim), got shape {list(cos.shape)}"
        )
    return cos, sin


def positions_from(starts: Tensor, count: int) -> Tensor:
    return starts[:, None] + torch.arange(count, device=starts.device)


def rotate(x: Tensor, tables: tuple[Tensor, Tensor], positions: Tensor, interleaved: bool) -> Tensor:
    cos, sin = tables
    positions = positions.clamp(0, cos.shape[0] - 1)
    return _rotary.rotate(x, cos[positions], sin[positions], interleaved)


def slots(problem: Problem, positions: Tensor) -> Tensor:
    """The cache slot of each `[B, n]` position: negative, and so skipped, where the sequence has no such position."""
    if problem.capacity == 0:
        return torch.full_like(positions, -1)
    page_size, inside = problem.k.shape[1], positions.clamp(0, problem.capacity - 1)
    if problem.page_table is None:
        pages = torch.arange(problem.batch, device=positions.device)[:, None]
    else:
        pages = problem.page_table.gather(1, inside // page_size).long()
    return torch.where(inside == positions, pages * page_size + inside % page_size, -1)
