"""Lets a store keep the latents of multi-head latent attention (MLA), and not the keys and values made from them.

transformers makes those in the attention module's method `expand_kv`, just before it attends.
"""

import weakref
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module

from .._attention.layouts import MAX_HEAD_DIM
from .._engine.stores.latent import Expansion
from . import interface, private


def install(modules: Iterable[Module], hooked: set[Module]) -> None:
    """A projection that is quantised, adapted or watched must run as it is, so its layer keeps keys and values."""
    for module in modules:
        projection = getattr(module, "kv_b_proj", None)
        if "expand_kv" in vars(module) or not hasattr(module, "expand_kv") or type(projection) is not torch.nn.Linear:
            continue
        is_plain = type(projection.weight) is torch.nn.Parameter and projection.bias is None
        is_watched = projection in hooked or "forward" in vars(projection) or private.has_global_hooks()
        if is_plain and not is_watched:
            vars(module)["expand_kv"] = Expander(module, projection.weight)


class Expander:
    """Takes the place of `expand_kv`. Tensors are `[B, heads, T, dim]`, with one head before they are expanded."""

    def __init__(self, module: Module, weight: Tensor) -> None:
        self._module: Any = weakref.ref(module)  # it holds this object in turn
        self._weight = weight
        self.expansion: Expansion | None = None

    def __call__(self, latents: Tensor, rotated: Tensor) -> tuple[Tensor, Tensor]:
        return interface.current.get().expand(self, latents, rotated)

    def run(self, latents: Tensor, rotated: Tensor) -> tuple[Tensor, Tensor]:
        module = self._module()
        k, v = type(module).expand_kv(module, latents, rotated)
        return k, v

    def examine(self, keys: Tensor, k: Tensor, v: Tensor) -> None:
        """Sets `expansion` if that makes `k` and `v` from `keys`, the latents and rotated keys. This syncs."""
        rank = self._weight.shape[1]
        heads = k.shape[1]
        k_dim = k.shape[3] - (keys.shape[3] - rank)
        if keys.shape[3] > MAX_HEAD_DIM or len(self._weight) != heads * (k_dim + v.shape[3]):
            return
        expansion = Expansion(self._weight.detach().unflatten(0, (heads, -1)), k_dim)
        ours = torch.cat(expansion.expand(keys.transpose(1, 2).to(v.dtype)), 3).transpose(1, 2).float()
        theirs = torch.cat([k, v], 3).float()
        if (ours - theirs).norm() <= 0.01 * theirs.norm():
            self.expansion = expansion
