"""Scoring, selection and compaction of keys in plain PyTorch."""

import math

import torch
from torch import Tensor

from .._runtime import checks as check
from .call import MASS, NORM, Compaction, Scoring, Selection

WEIGHTS_PER_BLOCK = 2**22
QUERIES_PER_BLOCK = 128


def score(call: Scoring) -> None:
    call.out.fill_(0 if call.kind == MASS else -math.inf)
    for sequence, (start, end) in enumerate(_spans(call.out, call.kv_starts, call.kv_lens)):
        page, place, readable = _locate(
            call.k, call.page_table, sequence, torch.arange(start, end, device=call.k.device)
        )
        k = call.out.new_zeros(end - start, *call.k.shape[2:])
        k[readable] = check.as_words(call.k)[page[readable], place[readable]].view(call.k.dtype).float()
        k, out = k.transpose(0, 1), call.out[sequence, :, start:end]
        with torch.autocast(k.device.type, enabled=False):
            if call.kind == MASS:
                _add_mass(call, sequence, k, out)
            elif call.kind == NORM:
                out.copy_(-k.norm(dim=2))
            else:
                unit = torch.nn.functional.normalize(k, dim=2)
                out.copy_(-(unit * torch.nn.functional.normalize(unit.sum(1, keepdim=True), dim=2)).sum(2))


def _add_mass(call: Scoring, sequence: int, k: Tensor, out: Tensor) -> None:
    assert call.q is not None and call.lse is not None
    (kv_heads, keys, _), (tokens, heads) = k.shape, call.q.shape[1:3]
    step = max(1, WEIGHTS_PER_BLOCK // (heads * max(min(keys, call.left + call.right + QUERIES_PER_BLOCK), 1)))
    step = min(step, QUERIES_PER_BLOCK)
    for first in range(0, tokens, step):
        q, level = (
            x[sequence, first : first + step].unflatten(1, (kv_heads, -1)) for x in (call.q, call.lse[..., None])
        )
        start = keys - tokens + first  # the position of the block's first query
        low, high = (min(max(key, 0), keys) for key in (start - call.left, start + len(q) + call.right))
        logits = torch.einsum("thgd,hsd->thgs", q.float(), k[:, low:high]) * call.scale
        if call.softcap:
            logits = call.softcap * torch.tanh(logits / call.softcap)
        position = torch.arange(start, start + len(q), device=k.device)
        distance = torch.arange(low, high, device=k.device) - position[:, None, None, None]
        visible = (distance <= call.right) & (distance >= -call.left) & (level != -math.inf)
        out[:, low:high] += torch.where(visible, (logits - level).exp(), 0).sum((0, 2))


def select(call: Selection) -> None:
    keep = call.positions.shape[2]
    call.positions.fill_(-1)
    for sequence, (start, end) in enumerate(_spans(call.scores, call.kv_starts, call.kv_lens)):
        scores, key = call.scores[sequence, :, start:end].float(), torch.arange(end - start, device=call.scores.device)
        protected = (key < call.protect_first) | (end - start - key <= call.protect_last)
        if call.protected is not None:
            protected = protected | call.protected[sequence, :, start:end]
        # One integer for each key, ordered by protection, then by score with NaN last, then by position.
        bits = scores.abs().view(torch.int32).long()
        merit = (
            torch.where(scores < 0, -bits, bits).masked_fill(scores.isnan(), 1 - 2**31).masked_fill(protected, 2**31)
        )
        best = (merit * 2**30 - key).topk(min(keep, end - start)).indices
        lengths = call.lengths[sequence].fill_(best.shape[1])
        if call.counts is not None:
            lengths.copy_(call.counts[sequence].clamp(0, best.shape[1]))
        unused = key[: best.shape[1]] >= lengths[:, None]
        ordered = best.masked_fill(unused, end).sort().values + start
        call.positions[sequence, :, : best.shape[1]] = ordered.masked_fill(unused, -1)


def compact(call: Compaction) -> None:
    pairs = [(check.as_words(x), check.as_words(kept)) for x, kept in ((call.k, call.kept_k), (call.v, call.kept_v))]
    for sequence, positions in enumerate(call.positions):
        head, slot = (positions >= 0).nonzero(as_tuple=True)
        where = _locate(call.k, call.page_table, sequence, slot if call.back else positions[head, slot].long())
        page, place, head, slot = (x[where[2]] for x in (*where[:2], head, slot))
        for cache, kept in pairs:
            if call.back:
                cache[page, place, head] = kept[sequence, slot, head]
            else:
                kept[sequence].zero_()[slot, head] = cache[page, place, head]


def _spans(scores: Tensor, starts: Tensor | None, lengths: Tensor | None) -> list[tuple[int, int]]:
    batch, _, width = scores.shape
    firsts = [0] * batch if starts is None else starts.clamp(0, width).tolist()
    counts = [width] * batch if lengths is None else lengths.clamp(0, width).tolist()
    return [(first, min(first + count, width)) for first, count in zip(firsts, counts, strict=True)]


def _locate(k: Tensor, page_table: Tensor | None, sequence: int, keys: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Each key's page and place, and whether that page is in the pool."""
    if page_table is None:
        return torch.full_like(keys, sequence), keys, keys >= 0
    page = page_table[sequence, keys // k.shape[1]].long()
    return page, keys % k.shape[1], (page >= 0) & (page < len(k))
