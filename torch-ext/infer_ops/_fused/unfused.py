"""A `LinearCall` as separate steps, with PyTorch's matrix products. On a GPU those are cuBLAS's."""

from collections.abc import Callable

import torch
from torch import Tensor

from .call import NOT_GATED, ActivationCall, LinearCall, NormCall


def linear(call: LinearCall, rms_norm: Callable[[NormCall], None], activate: Callable[[ActivationCall], None]) -> None:
    x = call.x
    if call.norm.weight is not None:
        x = x.new_empty(x.shape)
        rms_norm(NormCall(call.x, x, call.norm))

    projections = call.projections()
    if call.activation != NOT_GATED:
        up = torch.empty_like(call.out)
        _project(x, *projections[0], call.out)
        _project(x, *projections[1], up)
        activate(ActivationCall(call.out, up, call.out, call.activation))
    elif call.gate is not None:
        _project(x, *projections[0], call.out)
        if call.residual is None:
            call.out.mul_(call.gate.float().sigmoid())
        else:
            torch.addcmul(call.residual, call.out, call.gate.float().sigmoid(), out=call.out)
    elif call.residual is not None:
        weight, bias = projections[0]
        _project(x, weight, call.residual if bias is None else call.residual + bias, call.out)
    else:
        outs = call.out.split_with_sizes([weight.shape[0] for weight, _ in projections], dim=1)
        for (weight, bias), out in zip(projections, outs, strict=True):
            _project(x, weight, bias, out)


def _project(x: Tensor, weight: Tensor, addend: Tensor | None, out: Tensor) -> None:
    if addend is None:
        torch.mm(x, weight.t(), out=out)
    else:
        torch.addmm(addend, x, weight.t(), out=out)
