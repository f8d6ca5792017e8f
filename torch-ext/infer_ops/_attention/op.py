"""Runs a `Problem`: as a `torch.library` op when traced, on the back end that its device calls for."""

import dataclasses

import torch
from torch import Tensor

from .._runtime import dispatch
from . import debug
from .call import Problem
from .eager import attention as eager
from .launch import portable as kernels


def attend(problem: Problem, return_lse: bool = False) -> None:
    """Fills `problem.out`, and `problem.lse` if it is set or asked for."""
    if return_lse and problem.lse is None:
        problem.lse = problem.q.new_empty(problem.q.shape[:3], dtype=torch.float32)
    _run(problem)
    inputs = problem.q, problem.k, problem.v, problem.fresh_k, problem.fresh_v, problem.k_scale, problem.v_scale
    dispatch.refuse_gradients((problem.out, problem.lse), (*inputs, problem.mask, problem.sinks, problem.alibi_slopes))


@dispatch.operator("attend", Problem, ("out", "lse"))
def _run(problem: Problem) -> None:
    if dispatch.is_debugging(problem.q):
        debug.check_attention(problem)
    if problem.out.numel() == 0:
        return
    back_end = kernels if dispatch.uses_triton(problem.q) else eager
    if problem.own_out or not _needs_a_copy(problem):
        back_end.attend(problem)
    else:
        out = problem.out.detach().clone(memory_format=torch.contiguous_format)
        back_end.attend(dataclasses.replace(problem, out=out))
        problem.out.detach().copy_(out)


def _needs_a_copy(problem: Problem) -> bool:
    """Kernels write dense rows, and no result may replace an input that is still to be read."""
    inputs = problem.q, problem.k, problem.v, problem.fresh_k, problem.fresh_v
    return problem.out.stride(3) != 1 or any(shares_memory(problem.out, x) for x in inputs)


def shares_memory(a: Tensor, b: Tensor | None) -> bool:
    return b is not None and a.untyped_storage().data_ptr() == b.untyped_storage().data_ptr()
