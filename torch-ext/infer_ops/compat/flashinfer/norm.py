"""FlashInfer's `norm` module: RMSNorm. `enable_pdl` and `backend` change nothing."""

from torch import Tensor

from ..._fused import arguments
from ..._fused.call import NormCall
from ..._fused.op import RMS_NORM
from ..._runtime import checks as check
from ..._runtime import replay
from . import _results

__all__ = ["fused_add_rmsnorm", "gemma_fused_add_rmsnorm", "gemma_rmsnorm", "rmsnorm"]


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
