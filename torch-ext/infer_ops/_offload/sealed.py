"""Lets attention read 4-bit pages that are kept as `[1, pages, B, Hkv * words]`, a page of all rows at a time."""

import torch
from torch import Tensor

from .._attention import AttentionCall
from .._attention.call import KV
from .._kv.formats.int4 import PAGE
from .._kv.seal import SEAL, SealCall


def seal(k: Tensor, v: Tensor, pool: Tensor) -> Tensor:
    """Fills a pool `[pages * B, Hkv, words]` from whole pages `[B, tokens, Hkv, D]`, and returns it as kept."""
    rows, tokens = k.shape[:2]
    table = page_table(rows, tokens // PAGE, k.device)
    lengths = table.new_full((rows,), tokens)
    SEAL(SealCall(k, v, pool, no_open_pages(k), no_open_pages(v), table, table[:, :1], lengths, keeps_open=False))
    return pool.view(1, tokens // PAGE, rows, -1)


def as_pool(kept: Tensor, kv_heads: int) -> Tensor:
    return kept.flatten(0, 2).unflatten(1, (kv_heads, -1))


def page_table(rows: int, pages: int, device: torch.device) -> Tensor:
    return torch.arange(pages * rows, dtype=torch.int32, device=device).view(pages, rows).T.contiguous()


def no_open_pages(like: Tensor) -> Tensor:
    return like.new_empty(0, PAGE, *like.shape[2:])


def read_from(part: AttentionCall, kept: Tensor) -> None:
    """Makes the pages the keys of a part, whose own keys and values give only their shapes."""
    kv = part.kv
    q = part.queries.q
    rows, tokens = q.shape[:2]
    table = page_table(rows, kept.shape[1], q.device)
    lengths = table.new_full((rows,), kept.shape[1] * PAGE)
    if kv.starts is not None:
        ranges = torch.stack([kv.starts.int(), lengths], 1)
        part.visibility.key_ranges = ranges[:, None].expand(rows, tokens, 2).contiguous()
    part.kv = KV(no_open_pages(kv.k), no_open_pages(kv.v), lengths=lengths, page_table=table)
    part.kv.sealed = as_pool(kept.to(q.device), kv.heads)
    part.kv.open_table = table[:, :1]
