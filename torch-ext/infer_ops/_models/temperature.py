"""Llama 4 scales the queries of some layers by their place in the padded batch, which it asks transformers' cache for.

A view has no such cache. So the layer's own scaling is turned off, and its projection of the queries scales them.
"""

import sys
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module

from .tree import own_forward


def install(modules: Iterable[Any], columns: Callable[[], Tensor]) -> int:
    """`columns()` gives the place of each token of the pass. Returns the first length at which any query is scaled."""
    first_scaled = sys.maxsize
    for module in modules:
        if getattr(module, "attn_temperature_tuning", False) and not getattr(module, "use_rope", True):
            module.attn_temperature_tuning = False
            module.q_proj.forward = _scaled(module.q_proj, module.floor_scale, module.attn_scale, columns)
            first_scaled = min(first_scaled, module.floor_scale)
    return first_scaled


def _scaled(projection: Module, period: int, rate: float, columns: Callable[[], Tensor]) -> Callable[..., Tensor]:
    project = own_forward(projection)

    def forward(x: Tensor) -> Tensor:
        queries: Tensor = project(x)
        own = columns()[: len(x), -x.shape[1] :]  # a press may run the layer again, on a row's last tokens
        periods = torch.floor((own.float() + 1) / period)
        return (queries * (1 + rate * periods.log1p())[..., None]).to(queries.dtype)

    return forward
