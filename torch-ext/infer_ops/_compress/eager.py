"""Scoring, selection and compaction of keys in plain PyTorch."""

import math

import torch
from torch import Tensor
from torch.nn.functional import normalize

from .._attention.eager.logits import soft_cap
from .._kv import pages
from .._runtime import checks as check
from .call import MASS, NORM, Compaction, KeyScoring, Selection

WEIGHTS_PER_BLOCK = 2**22
QUERIES_PER_BLOCK = 128


def score(call: KeyScoring) -> None:
    keys = call.keys
    call.out.fill_(0 if call.kind == MASS else -math.inf)
    for sequence, (start, end) in enumerate(_spans(call.out, keys.kv_starts, keys.kv_lens)):
        tokens = torch.arange(start, end, device=keys.k.device)
        k = pages.read(keys.k, _locate(keys.k, keys.page_table, sequence, tokens)).transpose(0, 1)
        out = call.out[sequence, :, start:end]
        with torch.autocast(k.device.type, enabled=False):
            if call.kind == MASS:
                _add_mass(call, sequence, k, out)
            elif call.kind == NORM:
                out.copy_(-k.norm(dim=2))
            else:
                unit = normalize(k, dim=2)
                anchor = normalize(unit.sum(1, keepdim=True), dim=2)
                out.copy_(-(unit * anchor).sum(2))


def _add_mass(call: KeyScoring, sequence: int, k: Tensor, out: Tensor) -> None:
    assert call.q is not None and call.lse is not None
    kv_heads, keys, _ = k.shape
    _, tokens, heads, _ = call.q.shape
    low, high = call.reach.key_range(0, QUERIES_PER_BLOCK - 1)
    weights_per_query = heads * max(min(keys, high - low), 1)
    step = min(max(WEIGHTS_PER_BLOCK // weights_per_query, 1), QUERIES_PER_BLOCK)

    for first in range(0, tokens, step):
        q = call.q[sequence, first : first + step].unflatten(1, (kv_heads, -1))
        lse = call.lse[sequence, first : first + step, :, None].unflatten(1, (kv_heads, -1))
        first_position = keys - tokens + first
        low, high = call.reach.key_range(first_position, first_position + len(q) - 1)
        low = min(max(low, 0), keys)
        high = min(max(high, 0), keys)

        logits = torch.einsum("thgd,hsd->thgs", q.float(), k[:, low:high]) * call.scale
        if call.softcap:
            logits = soft_cap(logits, call.softcap)
        position = torch.arange(first_position, first_position + len(q), device=k.device)[:, None, None, None]
        first_key, end_key = call.reach.key_range(position, position)
        key = torch.arange(low, high, device=k.device)
        visible = (key >= first_key) & (key < end_key) & (lse != -math.inf)
        out[:, low:high] += torch.where(visible, (logits - lse).exp(), 0).sum((0, 2))


def select(call: Selection) -> None:
    call.positions.fill_(-1)
    for sequence, (start, end) in enumerate(_spans(call.scores, call.kv_starts, call.kv_lens)):
        scores = call.scores[sequence, :, start:end].float()
        key = torch.arange(end - start, device=scores.device)
        protected = (key < call.protect_first) | (end - start - key <= call.protect_last)
        if call.protected is not None:
            protected = protected | call.protected[sequence, :, start:end]

        # One integer for each key, ordered by protection, then by score with NaN last, then by position.
        magnitude = scores.abs().view(torch.int32).long()
        merit = torch.where(scores < 0, -magnitude, magnitude)
        merit = merit.masked_fill(scores.isnan(), 1 - 2**31).masked_fill(protected, 2**31)
        keep = min(call.positions.shape[2], end - start)
        best = (merit * 2**30 - key).topk(keep).indices

        lengths = call.lengths[sequence].fill_(keep)
        if call.counts is not None:
            lengths.copy_(call.counts[sequence].clamp(0, keep))
        unused = key[:keep] >= lengths[:, None]
        ordered = best.masked_fill(unused, end).sort().values + start
        call.positions[sequence, :, :keep] = ordered.masked_fill(unused, -1)


def compact(call: Compaction) -> None:
    for sequence, positions in enumerate(call.positions):
        head, slot = (positions >= 0).nonzero(as_tuple=True)
        tokens = slot if call.back else positions[head, slot].long()
        page, offset, in_pool = _locate(call.k, call.page_table, sequence, tokens)
        in_cache = (page[in_pool], offset[in_pool], head[in_pool])
        in_kept = (slot[in_pool], head[in_pool])
        for cache, kept in (call.k, call.kept_k), (call.v, call.kept_v):
            cache = check.as_words(cache)
            kept = check.as_words(kept)[sequence]
            if call.back:
                cache[in_cache] = kept[in_kept]
            else:
                kept.zero_()
                kept[in_kept] = cache[in_cache]


def _spans(scores: Tensor, starts: Tensor | None, lengths: Tensor | None) -> list[tuple[int, int]]:
    """Each sequence's first key and end."""
    batch, _, width = scores.shape
    firsts = [0] * batch if starts is None else starts.clamp(0, width).tolist()
    counts = [width] * batch if lengths is None else lengths.clamp(0, width).tolist()
    return [(first, min(first + count, width)) for first, count in zip(firsts, counts, strict=True)]


def _locate(k: Tensor, page_table: Tensor | None, sequence: int, tokens: Tensor) -> pages.Places:
    if page_table is None:
        return pages.Places(torch.full_like(tokens, sequence), tokens, torch.ones_like(tokens, dtype=torch.bool))
    return pages.locate(k, page_table[sequence], tokens)
