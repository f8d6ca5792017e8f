"""Attention in plain PyTorch: an online softmax over blocks of keys, one sequence at a time."""

from collections.abc import Iterator

import torch
from torch import Tensor

from ..._kv import pages
from ..._kv.formats import int4
from ..._runtime.sizes import ceil_div
from ..call import KV, AttentionCall
from .logits import Rows
from .sequences import Sequence, sequences

KEY_BLOCK = 2048
INVARIANT_KEY_BLOCK = 512
MAX_QUERY_BLOCK = 256
LOGITS_PER_BLOCK = 2**21
FLOOR = -1e38  # a finite start for the running maximum: hidden keys then weigh exp(-inf), not exp(nan)


def attend(call: AttentionCall) -> None:
    with torch.autocast(call.queries.q.device.type, enabled=False):
        for sequence in sequences(call):
            for first, end in _query_blocks(call, sequence):
                _attend_rows(call, sequence, Rows(call, sequence, first, end))


def _query_blocks(call: AttentionCall, sequence: Sequence) -> Iterator[tuple[int, int]]:
    """Over a 4-bit cache, the queries of a block all lie in one page, and so read the same pages sealed."""
    step = _query_block(call, sequence)
    first = 0
    while first < sequence.queries:
        end = min(first + step, sequence.queries)
        if call.kv.sealed is not None:
            position = sequence.keys - sequence.queries + first
            end = min(end, first + int4.PAGE - position % int4.PAGE)
        yield first, end
        first = end


def _query_block(call: AttentionCall, sequence: Sequence) -> int:
    if call.tuning.batch_invariant:
        return 1  # the same operations then run, whatever the call
    logits_per_query = call.queries.heads * max(min(sequence.keys, KEY_BLOCK), 1)
    return max(min(LOGITS_PER_BLOCK // logits_per_query, MAX_QUERY_BLOCK), 1)


def _attend_rows(call: AttentionCall, sequence: Sequence, rows: Rows) -> None:
    kv = call.kv
    heads = call.queries.heads
    is_invariant = call.tuning.batch_invariant
    q = call.queries.q[rows.place].float().transpose(0, 1).reshape(kv.heads, -1, call.queries.dim)
    k_scale = _scale(kv.k_factor, kv.k_scale, heads)
    v_scale = _scale(kv.v_factor, kv.v_scale, heads)

    peak = q.new_full((heads, rows.count, 1), FLOOR)
    total = torch.zeros_like(peak)
    acc = q.new_zeros(heads, rows.count, kv.v_dim)
    for low, high, is_cached in _key_blocks(call, sequence, rows):
        if not is_cached:
            k, v = _read_fresh(kv, sequence, low, high)
        elif kv.sealed is None:
            k, v = _read_cached(kv, sequence, low, high)
        else:
            open_at = sequence.cached if call.visibility.right > 0 else min(int(rows.position[0]), sequence.cached)
            k, v = _read_int4(kv, sequence, low, high, open_at)
        if is_invariant:
            q = q.clone(memory_format=torch.contiguous_format)
            k = _pad_to_block(k, 0, 0.0)

        logits = (q @ k.permute(1, 2, 0)).view(heads, rows.count, -1)[..., : high - low].contiguous()
        logits *= call.scoring.scale * k_scale if is_cached else call.scoring.scale
        logits, seen = rows.finish(logits, low, high, is_cached)
        if seen is not None:
            v = torch.where(seen[..., None], v, 0.0)  # a hidden slot may hold NaN
        if is_invariant:
            logits = _pad_to_block(logits, 2, -torch.inf)
            v = _pad_to_block(v, 0, 0.0)

        new_peak = torch.maximum(peak, logits.amax(-1, keepdim=True))
        weights = logits.sub_(new_peak).exp_()
        decay = (peak - new_peak).exp()
        update = (weights.view(kv.heads, -1, len(v)) @ v.transpose(0, 1)).view_as(acc)
        if is_cached:
            update = update * v_scale
        acc = acc * decay + update
        total = total * decay + weights.sum(-1, keepdim=True)
        peak = new_peak

    for lse, result in _other_results(call, sequence, rows):
        new_peak = torch.maximum(peak, lse)
        decay = (peak - new_peak).exp()
        weight = (lse - new_peak).exp()
        acc = acc * decay + torch.where(weight == 0, 0.0, result * weight)
        total = total * decay + weight
        peak = new_peak

    call.outputs.out[rows.place] = (acc / total.clamp_min(1)).transpose(0, 1)
    if call.outputs.lse is not None:
        call.outputs.lse[rows.place] = (peak + total.log())[..., 0].T


def _pad_to_block(tensor: Tensor, dim: int, fill: float) -> Tensor:
    """A new tensor with a whole block of keys: how sums round depends on their length, strides and alignment."""
    whole = tensor.new_full((*tensor.shape[:dim], INVARIANT_KEY_BLOCK, *tensor.shape[dim + 1 :]), fill)
    whole.narrow(dim, 0, tensor.shape[dim]).copy_(tensor)
    return whole


def _other_results(call: AttentionCall, sequence: Sequence, rows: Rows) -> Iterator[tuple[Tensor, Tensor | float]]:
    """The LSE and the output of each finished result that joins the softmax."""
    outputs = call.outputs
    if call.scoring.sinks is not None and sequence.id is not None:
        yield call.scoring.sinks.float()[:, None, None], 0.0
    if outputs.carry is not None and outputs.carry_lse is not None:
        yield outputs.carry_lse[rows.place].T[..., None], outputs.carry[rows.place].transpose(0, 1)


def _key_blocks(call: AttentionCall, sequence: Sequence, rows: Rows) -> Iterator[tuple[int, int, bool]]:
    """The first key and the end of each block that the rows see, and whether it is cached."""
    size = INVARIANT_KEY_BLOCK if call.tuning.batch_invariant else KEY_BLOCK
    runs = []
    if not call.visibility.skip_cached:
        runs.append((0, sequence.cached, True))
    if not call.visibility.skip_fresh:
        runs.append((sequence.cached, sequence.keys, False))
    for start, end, is_cached in runs:
        end = min(end, rows.high)
        for low in range(max(start, rows.low), end, size):
            yield low, min(low + size, end), is_cached


def _read_cached(kv: KV, sequence: Sequence, low: int, high: int) -> tuple[Tensor, Tensor]:
    assert sequence.id is not None
    low += sequence.kv_start
    high += sequence.kv_start
    if kv.page_table is None:
        page = sequence.id % kv.k.shape[0]
        return kv.k[page, low:high].float(), kv.v[page, low:high].float()
    tokens = torch.arange(low, high, device=kv.k.device)
    places = pages.locate(kv.k, kv.page_table[sequence.id % len(kv.page_table)], tokens)
    return pages.read(kv.k, places), pages.read(kv.v, places)


def _read_int4(kv: KV, sequence: Sequence, low: int, high: int, open_at: int) -> tuple[Tensor, Tensor]:
    """The pages before that of the token `open_at` are read sealed."""
    assert kv.sealed is not None and kv.page_table is not None and kv.open_table is not None
    assert sequence.id is not None
    open_from = min(max(open_at // int4.PAGE * int4.PAGE, low), high)
    numbers = kv.page_table[sequence.id, low // int4.PAGE : ceil_div(open_from, int4.PAGE)].long()
    in_pool = (numbers >= 0) & (numbers < len(kv.sealed))
    sealed = kv.sealed.new_zeros(len(numbers), *kv.sealed.shape[1:])
    sealed[in_pool] = kv.sealed[numbers[in_pool]]
    sealed_k, sealed_v = int4.decode(sealed, kv.k.shape[3], kv.v_dim)
    own = slice(low % int4.PAGE, low % int4.PAGE + open_from - low)

    ring = kv.open_table[sequence.id]
    tokens = torch.arange(open_from, high, device=kv.k.device)
    places = pages.locate(kv.k, ring, tokens % (len(ring) * int4.PAGE))
    k = torch.cat([sealed_k.flatten(0, 1)[own], pages.read(kv.k, places)])
    v = torch.cat([sealed_v.flatten(0, 1)[own], pages.read(kv.v, places)])
    return k, v


def _read_fresh(kv: KV, sequence: Sequence, low: int, high: int) -> tuple[Tensor, Tensor]:
    assert kv.fresh_k is not None and kv.fresh_v is not None
    shift = sequence.q_start - sequence.cached
    place = sequence.q_batch, slice(low + shift, high + shift)
    return kv.fresh_k[place].float(), kv.fresh_v[place].float()


def _scale(factor: float, scales: Tensor | None, heads: int) -> float | Tensor:
    if scales is None:
        return factor
    return factor * scales.float().repeat_interleave(heads // len(scales))[:, None, None]
