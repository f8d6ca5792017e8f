"""Merging of attention states in plain PyTorch."""

import math

import torch
from torch import Tensor


def merge_pair(
    out: Tensor, lse: Tensor, a: Tensor, a_lse: Tensor, b: Tensor, b_lse: Tensor, keep: Tensor | None, base2: bool
) -> None:
    merged, merged_lse = _merge([a, b], torch.stack([a_lse.float(), b_lse.float()]), out, base2)
    tokens = slice(None) if keep is None else keep
    out[tokens], lse[tokens] = merged[tokens].to(out.dtype), merged_lse[tokens]


def merge_stack(out: Tensor, lse: Tensor, outs: Tensor, lses: Tensor, base2: bool) -> None:
    out[:], lse[:] = _merge(list(outs), lses.float(), out, base2)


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
