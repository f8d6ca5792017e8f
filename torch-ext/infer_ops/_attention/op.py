"""Declares the attention op."""

import dataclasses
from collections.abc import Callable

import torch
from torch import Tensor

from .._runtime.op import Op
from . import debug
from .call import Problem
from .eager import attention as eager
from .launch import portable


def attend(problem: Problem, return_lse: bool = False) -> None:
    """Fills `problem.out`, and `problem.lse` if it is set or asked for."""
    if return_lse and problem.lse is None:
        problem.lse = problem.q.new_empty(problem.q.shape[:3], dtype=torch.float32)
    ATTEND(problem)


def _into_safe_output(problem: Problem, back_end: Callable[[Problem], None]) -> None:
    if problem.out.numel() == 0:
        return
    if problem.own_out or not _needs_a_copy(problem):
        back_end(problem)
    else:
        out = problem.out.detach().clone(memory_format=torch.contiguous_format)
        back_end(dataclasses.replace(problem, out=out))
        problem.out.detach().copy_(out)


def _needs_a_copy(problem: Problem) -> bool:
    """Kernels write dense rows, and no result may replace an input that is still to be read."""
    inputs = problem.q, problem.k, problem.v, problem.fresh_k, problem.fresh_v
    return problem.out.stride(3) != 1 or any(shares_memory(problem.out, x) for x in inputs)


def shares_memory(a: Tensor, b: Tensor | None) -> bool:
    return b is not None and a.untyped_storage().data_ptr() == b.untyped_storage().data_ptr()


ATTEND = Op(
    "attend",
    Problem,
    writes=("out", "lse"),
    launch=portable.attend,
    eager=eager.attend,
    replay=True,
    gradient_sources=("q", "k", "v", "fresh_k", "fresh_v", "k_scale", "v_scale", "mask", "sinks", "alibi_slopes"),
    check_values=debug.check_attention,
    around=_into_safe_output,
)
