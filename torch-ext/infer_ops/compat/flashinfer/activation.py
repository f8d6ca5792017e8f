"""FlashInfer's `activation` module: gated activations. `enable_pdl` changes nothing."""

from torch import Tensor

from ..._fused import arguments
from ..._fused.call import ActivationCall
from ..._fused.op import ACTIVATION
from . import _results
from .jit.core import spec_generator

__all__ = ["gelu_and_mul", "gelu_tanh_and_mul", "silu_and_mul"]

gen_act_and_mul_module = spec_generator("act_and_mul")


def silu_and_mul(input: Tensor, out: Tensor | None = None, enable_pdl: bool | None = None) -> Tensor:
    """SiLU of the first half of `input [..., 2 * width]`, times the second half."""
    return _gate(input, out, "silu")


def gelu_and_mul(input: Tensor, out: Tensor | None = None, enable_pdl: bool | None = None) -> Tensor:
    """`silu_and_mul` with GELU."""
    return _gate(input, out, "gelu")


def gelu_tanh_and_mul(input: Tensor, out: Tensor | None = None, enable_pdl: bool | None = None) -> Tensor:
    """`silu_and_mul` with GELU's tanh approximation."""
    return _gate(input, out, "gelu_tanh")


def _gate(x: Tensor, out: Tensor | None, activation: str) -> Tensor:
    rows = arguments.features("input", x)
    width = rows.shape[1] // 2
    if rows.shape[1] % 2:
        raise ValueError(f"input must have an even last dimension, got shape {list(x.shape)}")
    out = _results.checked("out", out, x[..., :width])
    gated = _results.rows_for(out, rows)
    ACTIVATION(ActivationCall(rows[:, :width], rows[:, width:], gated, activation))
    return _results.store(out, gated)
