"""Cuts a forward pass at the points where a row's compressed cache fills up.

Those depend only on how many real tokens the row has had, so neither its batch nor the sizes of the calls matter.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from .visibility import Visibility


class Round(NamedTuple):
    counts: list[int]  # the real tokens that each row takes
    full: list[int]  # the rows that must then evict
    tokens: slice | Tensor  # where those tokens are; as [B, width], they are aligned right, after entries of -1


def real_tokens(seen: Visibility, tokens: int, keys: int) -> Tensor | None:
    """`[B, tokens]`, False for padding among the last `tokens` of `keys`."""
    if seen.key_ranges is not None and seen.mask is None:
        return seen.key_ranges[..., 0] < seen.key_ranges[..., 1]
    if not seen.causal or (seen.window is not None and seen.window < keys):
        raise NotImplementedError("CompressedCache serves causal attention, with padding as its only mask")
    if seen.mask is not None:
        return seen.mask[:, 0, 0, keys - tokens :]
    if seen.kv_starts is None or seen.kv_ends is None:
        return None
    position = torch.arange(keys - tokens, keys, device=seen.kv_starts.device)
    return (position >= seen.kv_starts[:, None]) & (position < seen.kv_ends[:, None])


def plan(real: Tensor | None, tokens: int, before: list[int], budget: int, chunk: int) -> list[Round]:
    """`before` counts each row's real tokens so far. A row is full at `budget` plus any number of chunks."""
    totals = [tokens] * len(before)
    order = None
    if real is not None:
        totals = real.sum(1).tolist()
        order = real.to(torch.int8).argsort(dim=1, descending=True, stable=True)
    is_unpadded = all(total == tokens for total in totals)

    rounds = []
    done = [0] * len(before)
    while done != totals:
        rooms = [room(earlier + taken, budget, chunk) for earlier, taken in zip(before, done, strict=True)]
        counts = [min(left, total - taken) for left, total, taken in zip(rooms, totals, done, strict=True)]
        full = [row for row, left in enumerate(rooms) if counts[row] == left]
        if is_unpadded and len(set(counts)) == len(set(done)) == 1:
            rounds.append(Round(counts, full, slice(done[0], done[0] + counts[0])))
        else:
            rounds.append(Round(counts, full, _aligned_right(order, done, counts)))
        done = [taken + count for taken, count in zip(done, counts, strict=True)]
    return rounds


def select(each: Round, rows: int, device: torch.device) -> tuple[Any, Tensor | None]:
    """The index of a round's tokens in a `[B, tokens, ...]` tensor, and which of them are real, unless all are."""
    if isinstance(each.tokens, slice):
        return (slice(None), each.tokens), None
    tokens = each.tokens.to(device)
    return (torch.arange(rows, device=device)[:, None], tokens), tokens >= 0


def room(seen: int, budget: int, chunk: int) -> int:
    """The tokens that a row takes before its next eviction."""
    if seen < budget:
        return budget + chunk - seen
    return chunk - (seen - budget) % chunk


def _aligned_right(order: Tensor | None, done: list[int], counts: list[int]) -> Tensor:
    """`order` lists each row's real tokens first."""
    device = "cpu" if order is None else order.device
    rank = torch.arange(-max(counts), 0, device=device) + torch.tensor(counts, device=device)[:, None]
    place = torch.tensor(done, device=device)[:, None] + rank
    if order is not None:
        place = order.gather(1, place.clamp_min(0))
    return place.masked_fill(rank < 0, -1)
