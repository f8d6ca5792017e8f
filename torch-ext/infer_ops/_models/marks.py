"""Checks a function that transformers marks as `rotary_pos_emb`, since a few models mark one that turns another way."""

from collections.abc import Callable
from typing import Any

import torch

from .._fused import arguments, eager
from . import private

DIM = 8

_verdicts: dict[tuple[type, bool], bool] = {}


@private.constant_when_compiled
def is_usual_rotation(layer_class: type, has_angle_for_each_pair: bool) -> bool:
    """Whether `fused.rope` gives the result of the function that this class stands for."""
    key = layer_class, has_angle_for_each_pair
    if key not in _verdicts:
        function = private.marked_function(layer_class)
        _verdicts[key] = function is None or _is_usual(function, DIM // 2 if has_angle_for_each_pair else DIM)
    return _verdicts[key]


def _is_usual(function: Callable[..., Any], width: int) -> bool:
    x = torch.linspace(1, 2, DIM, dtype=torch.float32, device="cpu").view(1, 1, 1, DIM)
    angles = x[0, ..., :width]
    call = arguments.rope_call(x, x, angles.cos(), angles.sin(), False, None, None, None)
    eager.rope(call)
    rotated, _ = function(x, x, angles.cos(), angles.sin())
    return torch.allclose(rotated, call.q_out, atol=1e-5)
