"""Declares the merge ops, and brings checked states of any shape into the form that they take."""

import math

import torch
from torch import Tensor

from ..._runtime import checks as check
from ..._runtime import replay
from ..._runtime.gradients import refuse_gradients
from ..._runtime.op import Op
from . import eager, launch
from .call import PairMerge, StackMerge

MERGE_PAIR = Op(
    "merge_pair", PairMerge, writes=("out", "lse"), launch=launch.merge_pair, eager=eager.merge_pair, replay=True
)
MERGE_STACK = Op(
    "merge_stack", StackMerge, writes=("out", "lse"), launch=launch.merge_stack, eager=eager.merge_stack, replay=True
)


@replay.entry
def merge_pair(
    a: Tensor, a_lse: Tensor, b: Tensor, b_lse: Tensor, dtype: torch.dtype, base2: bool = False
) -> tuple[Tensor, Tensor]:
    out = a.new_empty(a.shape, dtype=dtype)
    lse = a.new_empty(a.shape[:-1], dtype=torch.float32)
    with torch.no_grad():
        MERGE_PAIR(PairMerge(*_by_token(out, lse), *_by_token(a, a_lse), *_by_token(b, b_lse), None, base2))
    refuse_gradients((out, lse), (a, a_lse, b, b_lse))
    return out, lse


def merge_into(out: Tensor, lse: Tensor, b: Tensor, b_lse: Tensor, keep: Tensor | None, base2: bool = False) -> None:
    """Merges `[T, H, Dv]` states in place, in the tokens for which `keep` is True."""
    with torch.no_grad():
        dense_out, dense_lse = _by_token(out, lse)
        MERGE_PAIR(PairMerge(dense_out, dense_lse, None, None, *_by_token(b, b_lse), keep, base2))
        if out.stride(-1) != 1:
            out.copy_(dense_out)
        if not lse.is_contiguous():
            lse.copy_(dense_lse)
    refuse_gradients((out, lse), (out, lse, b, b_lse))


def merge_stack(outs: Tensor, lses: Tensor, dtype: torch.dtype, base2: bool = False) -> tuple[Tensor, Tensor]:
    """Merges along the first dimension, which may have any stride."""
    out = outs.new_empty(outs.shape[1:], dtype=dtype)
    lse = outs.new_empty(lses.shape[1:], dtype=torch.float32)
    shape = (outs.shape[0], math.prod(outs.shape[1:-2]), *outs.shape[-2:])
    with torch.no_grad():
        stacked = check.unit_stride(outs.reshape(shape))
        MERGE_STACK(StackMerge(*_by_token(out, lse), stacked, lses.reshape(shape[:-1]), base2))
    refuse_gradients((out, lse), (outs, lses))
    return out, lse


def _by_token(out: Tensor, lse: Tensor) -> tuple[Tensor, Tensor]:
    if out.dim() != 3:
        shape = (math.prod(out.shape[:-2]), *out.shape[-2:])
        out = out.reshape(shape)
        lse = lse.reshape(shape[:-1])
    return check.unit_stride(out), lse.contiguous()
