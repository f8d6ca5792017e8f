"""Checks a function that transformers marks as `rotary_pos_emb`, since a few models mark one that turns another way."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from .._fused import arguments, eager
from .._runtime.checks import FLOATS
from . import private

DIM = 8

_verdicts: dict[tuple[type, bool], bool] = {}


def is_usual_rotation(layer_class: type, q: Tensor, cos: Tensor) -> bool:
    """Whether `fused.rope` gives the result of the function that this class stands for."""
    if cos.shape[-1] < q.shape[-1]:  # a branch, since the comparison is no constant if shapes are dynamic
        return _verdict(layer_class, True)
    return _verdict(layer_class, False)


@private.constant_when_compiled
def _verdict(layer_class: type, has_angle_for_each_pair: bool) -> bool:
    key = layer_class, has_angle_for_each_pair
    if key not in _verdicts:
        function = private.marked_function(layer_class)
        _verdicts[key] = function is None or _is_usual(function, DIM // 2 if has_angle_for_each_pair else DIM)
    return _verdicts[key]


def heads_dim(cos: Tensor, unsqueeze_dim: int) -> int:
    """Counted from the end, as broadcasting does."""
    return unsqueeze_dim if unsqueeze_dim < 0 else unsqueeze_dim - cos.dim() - 1


def fits_rope(q: Tensor, k: Tensor, cos: Tensor, sin: Tensor, heads: int) -> bool:
    """Whether `fused.rope` takes these, once dimension `heads` is the last but one. Broadcasting allows more."""
    if not 2 <= cos.dim() < q.dim() == k.dim() <= 4 or heads == -1:
        return False
    if q.dtype != k.dtype or cos.dtype != sin.dtype or q.dtype not in FLOATS or cos.dtype not in FLOATS:
        return False
    tokens = q.movedim(heads, -2).shape[:-2]
    has_row_for_each = cos.shape[:-1] in (tokens, tokens[-1:], (1, tokens[-1]))
    return has_row_for_each and sin.shape == cos.shape and k.movedim(heads, -2).shape[:-2] == tokens


def _is_usual(function: Callable[..., Any], width: int) -> bool:
    x = torch.linspace(1, 2, DIM, dtype=torch.float32, device="cpu").view(1, 1, 1, DIM)
    angles = x[0, ..., :width]
    call = arguments.rope_call(x, x, angles.cos(), angles.sin(), False, None, None, None)
    eager.rope(call)
    rotated, _ = function(x, x, angles.cos(), angles.sin())
    return torch.allclose(rotated, call.q_out, atol=1e-5)
