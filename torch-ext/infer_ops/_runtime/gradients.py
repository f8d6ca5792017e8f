"""Makes a backward pass through our forward-only ops raise, where it would otherwise drop a gradient in silence."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from .._ops import add_op_namespace_prefix


def refuse_gradients(results: Iterable[Tensor | None], inputs: Iterable[Tensor | None]) -> None:
    """Ties the results to the inputs that require a gradient, so that a backward pass through them raises."""
    if not torch.is_grad_enabled():
        return
    sources = [tensor for tensor in inputs if tensor is not None and tensor.requires_grad]
    if not sources:
        return
    for result in results:
        if result is not None:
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
