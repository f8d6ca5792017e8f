"""Decides how a call runs: on which back end, and whether through torch's dispatcher."""

import dataclasses
import os
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor

from .._ops import add_op_namespace_prefix

Run = Callable[[Any], None]


def uses_triton(tensor: Tensor) -> bool:
    return tensor.is_cuda or (tensor.is_cpu and os.environ.get("TRITON_INTERPRET") == "1")


def is_traced(tensor: Tensor) -> bool:
    """Whether the call must appear as a `torch.library` op. Other calls skip the dispatcher and its host time."""
    return (
        torch.compiler.is_compiling()
        or type(tensor) is not Tensor
        or tensor.is_meta
        or torch._C._len_torch_dispatch_stack() > 0
    )


def is_debugging(tensor: Tensor) -> bool:
    """Whether to read index tensors back and check them, which a graph capture does not allow."""
    if os.environ.get("INFER_OPS_DEBUG") != "1":
        return False
    return not (tensor.is_cuda and torch.cuda.is_current_stream_capturing())


def schema(record: Any, written: tuple[str, ...]) -> str:
    """Of an op whose arguments are the fields of a dataclass, and whose results are the `written` ones."""
    types: dict[object, str] = {Tensor: "Tensor", Tensor | None: "Tensor?", int: "SymInt", float: "float", bool: "bool"}
    types |= {list[float]: "float[]", list[Tensor | None]: "Tensor?[]"}
    arguments = []
    for field in dataclasses.fields(record):
        alias = f"(a{written.index(field.name)}!)" if field.name in written else ""
        arguments.append(f"{types[field.type].replace('Tensor', f'Tensor{alias}')} {field.name}")
    return f"({', '.join(arguments)}) -> ()"


def fields(record: Any) -> list[Any]:
    return [getattr(record, name) for name in type(record).__slots__]


def operator(name: str, record: Any, written: tuple[str, ...]) -> Callable[[Run], Run]:
    """Makes a function of one record appear as a `torch.library` op when traced. Its first field is a tensor."""

    def decorate(run: Run) -> Run:
        op = torch.library.custom_op(
            add_op_namespace_prefix(name),
            lambda *values: run(record(*values)),
            mutates_args=written,
            schema=schema(record, written),
        )
        op.register_fake(lambda *values: None)
        first = record.__slots__[0]

        def dispatch(call: Any) -> None:
            if is_traced(getattr(call, first)):
                with torch.no_grad():
                    op(*fields(call))
            else:
                run(call)

        return dispatch

    return decorate


def refuse_gradients(results: Iterable[Tensor | None], inputs: Iterable[Tensor | None]) -> None:
    """Ties the results to the inputs that require a gradient, so that a backward pass through them raises."""
    if not torch.is_grad_enabled():
        return
    sources = [tensor for tensor in inputs if tensor is not None and tensor.requires_grad]
    for result in results:
        if sources and result is not None:
            result.copy_(_forward_only(result.detach(), sources))


@torch.library.custom_op(add_op_namespace_prefix("forward_only"), mutates_args=())
def _forward_only(result: Tensor, sources: list[Tensor]) -> Tensor:
    return result.clone()


# An op rather than a plain `raise`: torch.compile traces the backward pass even if it never runs.
@torch.library.custom_op(add_op_namespace_prefix("no_gradient"), mutates_args=())
def _no_gradient(gradient: Tensor, shape: list[int], dtype: torch.dtype) -> Tensor:
    raise NotImplementedError("infer-ops is forward only: it cannot compute a gradient through its ops")


def _remember_sources(ctx: Any, inputs: tuple[Tensor, list[Tensor]], output: Tensor) -> None:
    ctx.sources = [(list(source.shape), source.dtype) for source in inputs[1]]


def _backward(ctx: Any, gradient: Tensor) -> tuple[None, list[Tensor]]:
    return None, [_no_gradient(gradient, shape, dtype) for shape, dtype in ctx.sources]


_forward_only.register_fake(lambda result, sources: torch.empty_like(result))
_forward_only.register_autograd(_backward, setup_context=_remember_sources)
_no_gradient.register_fake(lambda gradient, shape, dtype: gradient.new_empty(shape, dtype=dtype))
