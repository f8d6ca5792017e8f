"""Checks and merges `(out, lse)` states. `base2` says that the LSEs, given and returned, are binary logarithms."""

import math
from typing import Any

import torch
from torch import Tensor

from ..._ops import add_op_namespace_prefix
from ..._runtime import checks as check
from ..._runtime import dispatch
from ..._runtime.gradients import refuse_gradients
from . import eager
from . import launch as kernels

MAX_DIM = 8192
MAX_ROWS = 2**30


def check_state(out_name: str, out: Any, lse_name: str, lse: Any, like: Tensor | None = None) -> None:
    check.tensor(out_name, out, check.FLOATS, None if like is None else like.device)
    if out.dim() < 2 or not 1 <= out.shape[-1] <= MAX_DIM:
        raise ValueError(f"{out_name} must be [..., heads, dim] with a dim of 1 to {MAX_DIM}, got {list(out.shape)}")
    if out.numel() >= MAX_ROWS * out.shape[-1]:
        raise ValueError(f"{out_name} must have fewer than {MAX_ROWS} rows, got shape {list(out.shape)}")
    if like is not None:
        check.shape(out_name, out, like.shape, "that of the first state")
    check.tensor(lse_name, lse, check.FLOATS, out.device)
    check.shape(lse_name, lse, out.shape[:-1], f"that of {out_name} without the last dimension")


def merge_pair(
    a: Tensor, a_lse: Tensor, b: Tensor, b_lse: Tensor, dtype: torch.dtype, base2: bool = False
) -> tuple[Tensor, Tensor]:
    out, lse = a.new_empty(a.shape, dtype=dtype), a.new_empty(a.shape[:-1], dtype=torch.float32)
    run = _pair_op if dispatch.is_traced(a) else _pair
    with torch.no_grad():
        run(*_by_token(out, lse), *_by_token(a, a_lse), *_by_token(b, b_lse), None, base2)
    refuse_gradients((out, lse), (a, a_lse, b, b_lse))
    return out, lse


def merge_into(out: Tensor, lse: Tensor, b: Tensor, b_lse: Tensor, keep: Tensor | None, base2: bool = False) -> None:
    """Merges `[T, H, Dv]` states in place, in the tokens for which `keep` is True."""
    run = _pair_op if dispatch.is_traced(out) else _pair
    with torch.no_grad():
        dense, dense_lse = _by_token(out, lse)
        run(dense, dense_lse, None, None, *_by_token(b, b_lse), keep, base2)
        if out.stride(-1) != 1:
            out.copy_(dense)
        if not lse.is_contiguous():
            lse.copy_(dense_lse)
    refuse_gradients((out, lse), (out, lse, b, b_lse))


def merge_stack(outs: Tensor, lses: Tensor, dtype: torch.dtype, base2: bool = False) -> tuple[Tensor, Tensor]:
    """Merges along the first dimension, which may have any stride."""
    out, lse = outs.new_empty(outs.shape[1:], dtype=dtype), outs.new_empty(lses.shape[1:], dtype=torch.float32)
    shape = (outs.shape[0], math.prod(outs.shape[1:-2]), *outs.shape[-2:])
    run = _stack_op if dispatch.is_traced(outs) else _stack
    with torch.no_grad():
        run(*_by_token(out, lse), check.unit_stride(outs.reshape(shape)), lses.reshape(shape[:-1]), base2)
    refuse_gradients((out, lse), (outs, lses))
    return out, lse


def _by_token(out: Tensor, lse: Tensor) -> tuple[Tensor, Tensor]:
    if out.dim() != 3:
        shape = (math.prod(out.shape[:-2]), *out.shape[-2:])
        out, lse = out.reshape(shape), lse.reshape(shape[:-1])
    return check.unit_stride(out), lse.contiguous()


def _pair(
    out: Tensor,
    lse: Tensor,
    a: Tensor | None,
    a_lse: Tensor | None,
    b: Tensor,
    b_lse: Tensor,
    keep: Tensor | None,
    base2: bool,
) -> None:
    back_end = kernels if dispatch.uses_triton(out) else eager
    back_end.merge_pair(out, lse, out if a is None else a, lse if a_lse is None else a_lse, b, b_lse, keep, base2)


def _stack(out: Tensor, lse: Tensor, outs: Tensor, lses: Tensor, base2: bool) -> None:
    back_end = kernels if dispatch.uses_triton(out) else eager
    back_end.merge_stack(out, lse, outs, lses, base2)


_pair_op = torch.library.custom_op(add_op_namespace_prefix("merge_pair"), _pair, mutates_args=("out", "lse"))
_stack_op = torch.library.custom_op(add_op_namespace_prefix("merge_stack"), _stack, mutates_args=("out", "lse"))
_pair_op.register_fake(lambda *arguments: None)
_stack_op.register_fake(lambda *arguments: None)
