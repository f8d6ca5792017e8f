"""FlashInfer's `norm` module. `enable_pdl` and `backend` change nothing."""

import torch
import torch.nn.functional as F
from torch import Tensor

from ..._fused import arguments
from ..._fused.call import NormCall
from ..._fused.op import RMS_NORM
from ..._runtime import checks as check
from ..._runtime import replay
from . import _results
from .jit.core import spec_generator

__all__ = [
    "fused_add_rmsnorm",
    "fused_add_rmsnorm_quant",
    "gemma_fused_add_rmsnorm",
    "gemma_rmsnorm",
    "layernorm",
    "rmsnorm",
    "rmsnorm_quant",
]

gen_norm_module = spec_generator("norm")


def rmsnorm(
    input: Tensor,
    weight: Tensor,
    eps: float = 1e-6,
    out: Tensor | None = None,
    enable_pdl: bool | None = None,
    *,
    backend: str = "auto",
) -> Tensor:
    """`fused.rms_norm` of `input [..., width]`. `out` may be `input`."""
    return _normalize(input, weight, eps, out, False)


def gemma_rmsnorm(
    input: Tensor, weight: Tensor, eps: float = 1e-6, out: Tensor | None = None, enable_pdl: bool | None = None
) -> Tensor:
    """`rmsnorm` that multiplies by `1 + weight`."""
    return _normalize(input, weight, eps, out, True)


def fused_add_rmsnorm(
    input: Tensor, residual: Tensor, weight: Tensor, eps: float = 1e-6, enable_pdl: bool | None = None
) -> None:
    """Adds `input` to `residual`, and then overwrites `input` with `rmsnorm` of that sum."""
    _add_and_normalize(input, residual, weight, eps, False)


def gemma_fused_add_rmsnorm(
    input: Tensor, residual: Tensor, weight: Tensor, eps: float = 1e-6, enable_pdl: bool | None = None
) -> None:
    """`fused_add_rmsnorm` that multiplies by `1 + weight`."""
    _add_and_normalize(input, residual, weight, eps, True)


def rmsnorm_quant(
    out: Tensor,
    input: Tensor,
    weight: Tensor,
    scale: float | Tensor,
    eps: float = 1e-6,
    enable_pdl: bool | None = None,
) -> None:
    """Writes `rmsnorm(input) / scale` into the fp8 tensor `out`, clamped to its range."""
    _quantize(out, check.tensor("input", input, check.FLOATS), weight, scale, eps)


def fused_add_rmsnorm_quant(
    out: Tensor,
    input: Tensor,
    residual: Tensor,
    weight: Tensor,
    scale: float | Tensor,
    eps: float = 1e-6,
    enable_pdl: bool | None = None,
) -> None:
    """Adds `input` to `residual`, and writes `rmsnorm_quant` of that sum into `out`."""
    check.tensor("input", input, check.FLOATS)
    _results.checked("residual", check.tensor("residual", residual, (input.dtype,)), input)
    total = input.float() + residual
    _quantize(out, total, weight, scale, eps)
    residual.copy_(total)


def layernorm(input: Tensor, gemma: Tensor, beta: Tensor, eps: float = 1e-6) -> Tensor:
    """torch's layer norm of `input [..., width]`, computed in fp32. `gemma` is the weight, and `beta` the bias."""
    arguments.features("input", input)
    for name, tensor in ("gemma", gemma), ("beta", beta):
        check.tensor(name, tensor, check.FLOATS, input.device)
        check.shape(name, tensor, input.shape[-1:], "the last dimension of input")
    eps = arguments.epsilon("eps", eps)
    return F.layer_norm(input.float(), input.shape[-1:], gemma.float(), beta.float(), eps).to(input.dtype)


def _quantize(out: Tensor, x: Tensor, weight: Tensor, scale: float | Tensor, eps: float) -> None:
    check.tensor("out", out, check.FP8, x.device)
    check.shape("out", out, x.shape, "that of input")
    check.writable("out", out)
    factor, factors = check.head_scale("scale", scale, x.device, 1)
    normalized = _normalize(x.float(), weight, eps, None, False)
    normalized /= factor if factors is None else factors
    largest = torch.finfo(out.dtype).max
    out.copy_(normalized.clamp_(-largest, largest))


# Replay is safe for both: where a result is copied, the kernel wrote to memory that is neither passed nor returned.
@replay.entry
def _normalize(x: Tensor, weight: Tensor, eps: float, out: Tensor | None, zero_centered: bool) -> Tensor:
    rows = arguments.features("input", x)
    norm = arguments.norm_from("", weight, eps, zero_centered, x)
    out = _results.checked("out", out, x)
    normalized = _results.rows_for(out, rows, weight)
    RMS_NORM(NormCall(rows, normalized, norm))
    return _results.store(out, normalized)


@replay.entry
def _add_and_normalize(x: Tensor, residual: Tensor, weight: Tensor, eps: float, zero_centered: bool) -> None:
    rows = arguments.features("input", x)
    check.writable("input", x)
    _results.checked("residual", check.tensor("residual", residual, (x.dtype,)), x)
    addend = residual.reshape(rows.shape).contiguous()
    norm = arguments.norm_from("", weight, eps, zero_centered, x)
    normalized = _results.rows_for(x, rows, addend, weight)
    total = _results.rows_for(residual, rows, addend, weight)
    RMS_NORM(NormCall(rows, normalized, norm, addend, total))
    _results.store(residual, total)
    _results.store(x, normalized)
