"""What the model needs of any store, and what a store needs to know of the model."""

from abc import ABC, abstractmethod
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import Tensor

from ..._kv.formats import Heads

if TYPE_CHECKING:  # it needs NumPy, which loading the package must not
    from ..step import Step


class LayerSpec(NamedTuple):
    """One call that a model makes to attention in each forward pass."""

    kv_heads: int
    k_dim: int
    v_dim: int
    dtype: torch.dtype
    window: int | None = None
    source: int | None = None  # the earlier layer whose keys and values it reads, if it has none of its own

    @property
    def heads(self) -> Heads:
        return Heads(self.kv_heads, self.k_dim, self.v_dim, self.dtype)


class Scoring(NamedTuple):
    """How a layer turns products of queries and keys into weights. The fields are arguments of `attention`."""

    scale: float | None = None
    softcap: float | None = None
    sinks: Tensor | None = None


class Destination(NamedTuple):
    """Arguments of `write_kv`."""

    k_cache: Tensor
    v_cache: Tensor
    slots: Tensor


class Store(ABC):
    @property
    @abstractmethod
    def device_bytes(self) -> int:
        """Of the keys and values that it keeps on the model's device."""

    @property
    def needed_bytes(self) -> int:
        """How many of those the current call has needed."""
        return self.device_bytes

    @property
    def addresses(self) -> object | None:
        """An object that lives for as long as its tensors stay where they are. None if no graph may capture it."""
        return None

    def destination(self, layer: int, step: "Step") -> Destination | None:
        """Where the caller must write a layer's new keys and values before `attend`. None if `attend` stores them."""
        return None

    @abstractmethod
    def attend(
        self, layer: int, q: Tensor, k: Tensor, v: Tensor, step: "Step", scoring: Scoring, module: Any
    ) -> Tensor:
        """Takes the step's tokens as `[B, T, heads, dim]`, and returns their attention over all tokens so far."""
