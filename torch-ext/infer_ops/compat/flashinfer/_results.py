"""Lets a kernel write straight into the caller's tensor where it can."""

import torch
from torch import Tensor

from ..._attention import shares_memory
from ..._runtime import checks as check
from ..._runtime import driver


def checked(name: str, out: Tensor | None, like: Tensor) -> Tensor:
    """`out`, which must be like `like`, or else a new tensor."""
    if out is None:
        return like.new_empty(like.shape)
    check.tensor(name, out, (like.dtype,), like.device)
    check.shape(name, out, like.shape, "that of the result")
    check.writable(name, out)
    return out


def rows_for(out: Tensor, *inputs: Tensor) -> Tensor:
    """Contiguous `[rows, width]` for a kernel that works row by row: a view of `out` if that is safe, or new."""
    shape = (out.shape[:-1].numel(), out.shape[-1])
    if torch.compiler.is_compiling() or not out.is_contiguous() or out.requires_grad:
        return out.new_empty(shape)
    for rows in inputs:
        is_the_same = rows.data_ptr() == out.data_ptr() and rows.is_contiguous() and rows.shape == shape
        if rows.requires_grad or (shares_memory(out, rows) and not is_the_same):
            return out.new_empty(shape)
    driver.mark_written(out)
    return out.view(shape)


def store(out: Tensor, rows: Tensor) -> Tensor:
    """Finishes what `rows_for` began."""
    if torch.compiler.is_compiling() or rows.data_ptr() != out.data_ptr():
        out.copy_(rows.view(out.shape))
    return out
