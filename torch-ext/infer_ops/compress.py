"""Keeps each head's best keys and values, in position order."""

import dataclasses
from typing import NamedTuple

import torch
from torch import Tensor

from ._compress.call import MAX_KEYS, Compaction, Keys, check_cache, check_keys, selection
from ._compress.op import GATHER, SCATTER, SELECT
from ._runtime import checks as check
from ._runtime.gradients import refuse_gradients


class Compressed(NamedTuple):
    k: Tensor  # [B, keep, Hkv, D], zero past a head's length; or the paged cache itself
    v: Tensor
    positions: Tensor  # int32 [B, Hkv, keep]: where the kept keys were, ascending, then -1
    lengths: Tensor  # int32 [B, Hkv]
    freed_pages: Tensor | None  # the page table's entries that are no longer needed, and -1 in place of the others


def compress_kv(
    k: Tensor,
    v: Tensor,
    scores: Tensor,
    keep: int,
    *,
    counts: Tensor | None = None,
    kv_starts: Tensor | None = None,
    kv_lens: Tensor | None = None,
    page_table: Tensor | None = None,
    protect_first: int = 0,
    protect_last: int = 0,
    protected: Tensor | None = None,
) -> Compressed:
    """Keeps the `keep` keys with the highest scores in each head. The lowest position wins a tie, and NaN ranks last.

    Args:
        k: `[B, S, Hkv, D]`, which is left as it is. With `page_table`, a cache `[pages, page size, Hkv, D]` or
            `[slots, Hkv, D]`: the kept keys move to the front of each sequence's own pages, which no other may share.
        v: like `k`, with a head dim and a dtype of its own.
        scores: `[B, Hkv, S]`, or `[B, 1, S]` for all heads alike. With `page_table`, S must reach the longest length.
        keep: the most to keep. Protected keys count towards it.
        counts: `[B]` or `[B, Hkv]`, how many to keep in each row or head, up to `keep`.
        kv_starts: `[B]` keys to leave out at the start of each sequence. Not with `page_table`.
        kv_lens: `[B]` keys to choose among from there on. Needed with `page_table`.
        page_table: `[B, pages a sequence]`. It is not changed.
        protect_first: this many of a sequence's first keys outrank every score.
        protect_last: the same for its last keys.
        protected: bool, broadcastable to `[B, Hkv, S]`: further such keys.
    """
    keys = check_keys(k, page_table, kv_starts, kv_lens)
    check.tensor("v", v, check.STORED, k.device)
    values = check_cache("v", v, paged=page_table is not None)
    check.shape("v", v, (*k.shape[:-1], v.shape[-1]), "that of k, with a head dim of its own")
    keep = check.integer("keep", keep, 0, MAX_KEYS)
    batch = keys.batch
    heads = k.shape[-2]

    call = selection(_check_scores(scores, keys), keep, kv_starts=keys.kv_starts, kv_lens=keys.kv_lens)
    positions = call.positions
    lengths = call.lengths
    call.protect_first = check.integer("protect_first", protect_first, minimum=0)
    call.protect_last = check.integer("protect_last", protect_last, minimum=0)
    if call.protect_first + call.protect_last > keep:
        raise ValueError(f"keep must cover the {protect_first} + {protect_last} protected keys, got {keep}")
    if protected is not None:
        check.tensor("protected", protected, (torch.bool,), k.device)
        call.protected = check.unit_stride(_broadcast("protected", protected, call.scores.shape, "[B, Hkv, S]"))
    if counts is not None:
        check.tensor("counts", counts, check.INDICES, k.device, (1, 2))
        if counts.dim() == 1:
            counts = counts[:, None]
        call.counts = _broadcast("counts", counts, (batch, heads), "[B, Hkv]")
    if page_table is not None:
        check.writable("k", k)
        check.writable("v", v)

    SELECT(call)
    kept_k = _allocate(keys.k, batch, keep)
    kept_v = _allocate(values, batch, keep)
    move = Compaction(kept_k, kept_v, keys.k, values, keys.page_table, positions)
    GATHER(move)
    if page_table is None:
        refuse_gradients((kept_k, kept_v), (k, v))
        return Compressed(kept_k, kept_v, positions, lengths, None)

    # Through a copy, since one program's target is another's source.
    SCATTER(dataclasses.replace(move, back=True))
    assert keys.kv_lens is not None
    first_key = torch.arange(page_table.shape[1], device=k.device) * keys.k.shape[1]
    is_freed = (first_key >= lengths.amax(1, keepdim=True)) & (first_key < keys.kv_lens[:, None])
    return Compressed(k, v, positions, lengths, torch.where(is_freed, page_table, -1))


def _check_scores(scores: Tensor, keys: Keys) -> Tensor:
    check.tensor("scores", scores, check.FLOATS, keys.k.device, (3,))
    width = keys.capacity
    if keys.page_table is not None:
        width = min(scores.shape[2], width)
    shape = (keys.batch, keys.k.shape[2], width)
    if scores.shape != (keys.batch, 1, width):
        check.shape("scores", scores, shape, "[B, Hkv, S], for k as [B, S, Hkv, D]")
    return check.unit_stride(scores.detach()).expand(shape)


def _broadcast(name: str, value: Tensor, shape: tuple[int, ...], meaning: str) -> Tensor:
    sizes_from_last = zip(reversed(value.shape), reversed(shape), strict=False)
    if value.dim() > len(shape) or any(size not in (1, needed) for size, needed in sizes_from_last):
        raise ValueError(f"{name} must broadcast to {list(shape)} ({meaning}), got {list(value.shape)}")
    return value.expand(shape)


def _allocate(like: Tensor, batch: int, keep: int) -> Tensor:
    """Heads come first in memory if they do in `like`, as in transformers' caches."""
    _, _, heads, dim = like.shape
    if like.stride(2) > like.stride(1):
        return like.new_empty(batch, heads, keep, dim).transpose(1, 2)
    return like.new_empty(batch, keep, heads, dim)
