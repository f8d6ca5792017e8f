"""Merging of attention states in plain PyTorch."""

import math

import torch
from torch import Tensor

from .call import PairMerge, StackMerge


def merge_pair(call: PairMerge) -> None:
    a, a_lse = call.first_state
    lses = torch.stack([a_lse.float(), call.b_lse.float()])
    out, lse = _merge([a, call.b], lses, call.out, call.base2)
    tokens = slice(None) if call.keep is None else call.keep
    call.out[tokens] = out[tokens].to(call.out.dtype)
    call.lse[tokens] = lse[tokens]


def merge_stack(call: StackMerge) -> None:
    out, lse = _merge(list(call.outs), call.lses.float(), call.out, call.base2)
    call.out.copy_(out)
    call.lse.copy_(lse)


def _merge(outs: list[Tensor], lses: Tensor, like: Tensor, base2: bool) -> tuple[Tensor, Tensor]:
    unit = math.log(2) if base2 else 1.0
    merged = torch.zeros_like(like, dtype=torch.float32)
    if not outs:
        return merged, lses.new_full(lses.shape[1:], -math.inf)
    peak = lses.amax(0).clamp_min(torch.finfo(torch.float32).min)
    weights = ((lses - peak) * unit).exp()
    total = weights.sum(0)
    for out, weight in zip(outs, weights[..., None], strict=True):
        merged += torch.where(weight == 0, 0.0, out.float() * weight)
    return merged / total.clamp_min(1)[..., None], peak + total.log() / unit
