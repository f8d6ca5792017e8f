"""Attention in plain PyTorch: an online softmax over blocks of keys, one sequence at a time."""

from collections.abc import Iterator

import torch
from torch import Tensor

from ..call import Problem
from .logits import Rows
from .sequences import Sequence, sequences

KEY_BLOCK, INVARIANT_BLOCK = 2048, 512
LOGITS_PER_BLOCK = 2**21
FLOOR = -1e38  # a finite start for the running maximum: hidden keys then weigh exp(-inf), not exp(nan)


@torch.no_grad()
def attend(problem: Problem) -> None:
    heads = problem.q.shape[2]
    with torch.autocast(problem.q.device.type, enabled=False):
        for sequence in sequences(problem):
            step = max(1, min(256, LOGITS_PER_BLOCK // (heads * max(1, min(sequence.keys, KEY_BLOCK)))))
            step = 1 if problem.batch_invariant else step  # the same operations then run, whatever the call
            for first in range(0, sequence.queries, step):
                _attend_rows(problem, sequence, Rows(problem, sequence, first, min(first + step, sequence.queries)))


def _attend_rows(problem: Problem, sequence: Sequence, rows: Rows) -> None:
    heads, (kv_heads, v_dim) = problem.q.shape[2], problem.v.shape[2:]
    q = problem.q[rows.place].float().transpose(0, 1).reshape(kv_heads, -1, problem.q.shape[3])
    peak = q.new_full((heads, rows.count, 1), FLOOR)
    total, acc = torch.zeros_like(peak), q.new_zeros(heads, rows.count, v_dim)

    for low, high, cached in _blocks(problem, sequence, rows):
        k, v = _cached(problem, sequence, low, high) if cached else _fresh(problem, sequence, low, high)
        if problem.batch_invariant:
            q, k = q.clone(memory_format=torch.contiguous_format), _whole_block(k, 0, 0.0)
        logits = (q @ k.permute(1, 2, 0)).view(heads, rows.count, -1)[..., : high - low].contiguous()
        logits *= problem.scale * (_scale(problem.k_factor, problem.k_scale, heads) if cached else 1.0)
        logits, seen = rows.finish(logits, low, high, cached)
        if seen is not None:
            v = torch.where(seen[..., None], v, 0.0)
        if problem.batch_invariant:
            logits, v = _whole_block(logits, 2, -torch.inf), _whole_block(v, 0, 0.0)
        new_peak = torch.maximum(peak, logits.amax(-1, keepdim=True))
        weights, decay = logits.sub_(new_peak).exp_(), (peak - new_peak).exp()
        update = (weights.view(kv_heads, -1, len(v)) @ v.transpose(0, 1)).view_as(acc)
        acc = acc * decay + (update * _scale(problem.v_factor, problem.v_scale, heads) if cached else update)
        peak, total = new_peak, total * decay + weights.sum(-1, keepdim=True)

    for level, result in _other_results(problem, sequence, rows):
        new_peak = torch.maximum(peak, level)
        decay, weight = (peak - new_peak).exp(), (level - new_peak).exp()
        peak, total, acc = (
            new_peak,
            total * decay + weight,
            acc * decay + torch.where(weight == 0, 0.0, result * weight),
        )
    problem.out[rows.place] = (acc / total.clamp_min(1)).transpose(0, 1)
    if problem.lse is not None:
        problem.lse[rows.place] = (peak + total.log())[..., 0].T


def _whole_block(tensor: Tensor, dim: int, fill: float) -> Tensor:
    """A new tensor with a whole block of keys: how sums round depends on their length, strides and alignment."""
    whole = tensor.new_full((*tensor.shape[:dim], INVARIANT_BLOCK, *tensor.shape[dim + 1 :]), fill)
    whole.narrow(dim, 0, tensor.shape[dim]).copy_(tensor)
    return whole


def _other_results(problem: Problem, sequence: Sequence, rows: Rows) -> Iterator[tuple[Tensor, Tensor | float]]:
    """The LSE and the output of each finished result that joins the softmax."""
    if problem.sinks is not None and sequence.id is not None:
        yield problem.sinks.float()[:, None, None], 0.0
    if problem.carry is not None and problem.carry_lse is not None:
        yield problem.carry_lse[rows.place].T[..., None], problem.carry[rows.place].transpose(0, 1)


def _blocks(problem: Problem, sequence: Sequence, rows: Rows) -> Iterator[tuple[int, int, bool]]:
    parts = (0, sequence.cached, True, problem.skip_cached), (sequence.cached, sequence.keys, False, problem.skip_fresh)
    size = INVARIANT_BLOCK if problem.batch_invariant else KEY_BLOCK
    for start, end, cached, skipped in parts:
        end = 0 if skipped else min(end, rows.high)
        for low in range(max(start, rows.low), end, size):
            yield low, min(low + size, end), cached


def _cached(problem: Problem, sequence: Sequence, low: int, high: int) -> tuple[Tensor, Tensor]:
    assert sequence.id is not None
    low, high = sequence.kv_start + low, sequence.kv_start + high
    if problem.page_table is None:
        page = sequence.id % problem.k.shape[0]
        return problem.k[page, low:high].float(), problem.v[page, low:high].float()
    pages, page_size = problem.k.shape[:2]
    positions = torch.arange(low, high, device=problem.k.device)
    ids = problem.page_table[sequence.id % len(problem.page_table), positions // page_size].long()
    valid = (ids >= 0) & (ids < pages)  # a page outside the pool reads as zeros
    ids, offsets = ids[valid], positions[valid] % page_size

    def gather(cache: Tensor) -> Tensor:
        rows = cache.new_zeros((high - low, *cache.shape[2:]), dtype=torch.float32)
        rows[valid] = cache[ids, offsets].float()
        return rows

    return gather(problem.k), gather(problem.v)


def _fresh(problem: Problem, sequence: Sequence, low: int, high: int) -> tuple[Tensor, Tensor]:
    assert problem.fresh_k is not None and problem.fresh_v is not None
    shift = sequence.q_start - sequence.cached
    place = sequence.q_batch, slice(low + shift, high + shift)
    return problem.fresh_k[place].float(), problem.fresh_v[place].float()


def _scale(factor: float, scales: Tensor | None, heads: int) -> float | Tensor:
    if scales is None:
        return factor
    return factor * scales.float().repeat_interleave(heads // len(scales))[:, None, None]
