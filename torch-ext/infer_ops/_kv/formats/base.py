"""What a store needs to know of a way to keep keys and values."""

from abc import ABC, abstractmethod
from typing import NamedTuple

import torch
from torch import Tensor


class Heads(NamedTuple):
    """The keys and values of one layer, as its model makes them."""

    kv_heads: int
    k_dim: int
    v_dim: int
    dtype: torch.dtype


class Scales(NamedTuple):
    """What a layer's stored numbers are multiplied by."""

    k: float = 1.0
    v: float = 1.0


class KVFormat(ABC):
    name: str | None
    seals = False  # a page is encoded once it is full, and is kept in the plain format until then
    has_scales = False

    def __deepcopy__(self, memo: dict[int, object]) -> "KVFormat":
        return self

    @abstractmethod
    def allocate(self, pages: int, page_size: int, heads: Heads, device: torch.device) -> list[Tensor]:
        """The tensors of a pool, not cleared. The first dimension of each counts pages."""

    def page_bytes(self, page_size: int, heads: Heads) -> int:
        return sum(tensor.nbytes for tensor in self.allocate(1, page_size, heads, torch.device("meta")))

    def choose_scales(self, k: Tensor, v: Tensor) -> Scales:
        """From a layer's first tokens. This syncs if the format `has_scales`."""
        return Scales()

    @abstractmethod
    def encode(self, k: Tensor, v: Tensor, scales: Scales) -> list[Tensor]:
        """From full pages of keys and values `[pages, page size, Hkv, D]` to those of a pool."""

    @abstractmethod
    def decode(self, pages: list[Tensor], heads: Heads, scales: Scales) -> tuple[Tensor, Tensor]:
        """From some of a pool's pages to keys and values `[pages, page size, Hkv, D]`, in a dtype that holds them."""
