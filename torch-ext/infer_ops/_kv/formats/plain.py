"""Keys and values in the model's own dtype."""

import torch
from torch import Tensor

from .base import Heads, KVFormat, Scales


class Plain(KVFormat):
    name = None

    def allocate(self, pages: int, page_size: int, heads: Heads, device: torch.device) -> list[Tensor]:
        shape = (pages, page_size, heads.kv_heads)
        return [torch.empty(*shape, dim, dtype=heads.dtype, device=device) for dim in (heads.k_dim, heads.v_dim)]

    def encode(self, k: Tensor, v: Tensor, scales: Scales) -> list[Tensor]:
        return [k, v]

    def decode(self, pages: list[Tensor], heads: Heads, scales: Scales) -> tuple[Tensor, Tensor]:
        k, v = pages
        return k, v


PLAIN = Plain()
