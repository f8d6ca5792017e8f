"""Runs a `Problem`: as a `torch.library` op when traced, on the back end that its device calls for."""

import dataclasses

import torch
from torch import Tensor

from .. import _debug, _dispatch
from .._eager import attention as eager
from .._launch import attention as kernels
from .._ops import add_op_namespace_prefix
from .._problem import Problem

_FIELDS = tuple(field.name for field in dataclasses.fields(Problem))


def attend(problem: Problem, return_lse: bool = False) -> None:
    """Fills `problem.out`, and `problem.lse` if it is set or asked for."""
    if return_lse and problem.lse is None:
        problem.lse = problem.q.new_empty(problem.q.shape[:3], dtype=torch.float32)
    if _dispatch.is_traced(problem.q):
        with torch.no_grad():
            _attend(*[getattr(problem, name) for name in _FIELDS])
    else:
        _run(problem)
    inputs = problem.q, problem.k, problem.v, problem.fresh_k, problem.fresh_v, problem.k_scale, problem.v_scale
    _dispatch.refuse_gradients((problem.out, problem.lse), (*inputs, problem.mask, problem.sinks, problem.alibi_slopes))


def _run(problem: Problem) -> None:
    if _dispatch.is_debugging(problem.q):
        _debug.check_attention(problem)
    if problem.out.numel() == 0:
        return
    if _dispatch.uses_triton(problem.q):
        kernels.attend(problem)
    else:
        eager.attend(problem)


def _schema() -> str:
    types: dict[object, str] = {Tensor: "Tensor", Tensor | None: "Tensor?", int: "SymInt", float: "float", bool: "bool"}
    written = {"out": "Tensor(a!)", "lse": "Tensor(b!)?"}
    fields = dataclasses.fields(Problem)
    return f"({', '.join(f'{written.get(field.name) or types[field.type]} {field.name}' for field in fields)}) -> ()"


_attend = torch.library.custom_op(
    add_op_namespace_prefix("attend"),
    lambda *fields: _run(Problem(*fields)),
    mutates_args=("out", "lse"),
    schema=_schema(),
)
_attend.register_fake(lambda *fields: None)
