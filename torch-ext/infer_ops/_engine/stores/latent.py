"""Multi-head latent attention (MLA), over pages that hold only each token's latent and its rotated key.

A head's key and value are linear maps of the latent. With few queries, those maps are *absorbed*: applied to the
queries and the results, so that all heads read the pages as they are. With many, expanding the latents costs less.
"""

from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from ...attention import attention
from ..step import Arrays, Work
from .base import Scoring

WORTH_EXPANDING = 192  # queries for each key. Absorbed attention does three times the arithmetic on each pair


class Expansion(NamedTuple):
    weight: Tensor  # [heads, k_dim + v_dim, rank]: from a latent to the unrotated part of a key, and to a value
    k_dim: int

    @property
    def rank(self) -> int:
        return self.weight.shape[2]

    def expand(self, keys: Tensor) -> tuple[Tensor, Tensor]:
        """From `[..., 1, rank + rotated]` to the keys and values `[..., heads, dim]`."""
        latents, rotated = keys.tensor_split([self.rank], -1)
        both = torch.nn.functional.linear(latents[..., 0, :], self.weight.flatten(0, 1))
        k, v = both.unflatten(-1, self.weight.shape[:2]).tensor_split([self.k_dim], -1)
        return torch.cat([k, rotated.expand(*k.shape[:-1], -1)], -1), v

    def absorb(self, q: Tensor) -> Tensor:
        """Queries `[B, T, heads, dim]` for the keys in the pages."""
        plain, rotated = q.tensor_split([self.k_dim], 3)
        return torch.cat([_by_head(plain, self.weight[:, : self.k_dim]), rotated], 3)

    def values_of(self, latents: Tensor) -> Tensor:
        return _by_head(latents, self.weight[:, self.k_dim :].mT).contiguous()


def _by_head(x: Tensor, matrices: Tensor) -> Tensor:
    return torch.bmm(x.flatten(0, 1).transpose(0, 1), matrices).transpose(0, 1).unflatten(0, x.shape[:2])


def for_prefill(works: list[Work], group: int, page_size: int) -> Arrays:
    """Where a step's keys are, if it is to expand them."""
    keys = sum(work.end for work in works)
    pairs = sum((work.end - work.start) * work.end for work in works)
    is_all_new = all(work.start == 0 for work in works)
    if pairs < WORTH_EXPANDING * keys and not is_all_new:
        return {}
    slots = []
    for request, _, end, _ in works:
        indices = np.arange(end)
        slots.append(np.array(request.pages[group])[indices // page_size] * page_size + indices % page_size)
    boundaries = np.cumsum([0, *(work.end for work in works)], dtype=np.int32)
    return {"key_slots": np.concatenate(slots), "key_boundaries": boundaries}


def over_expanded(q: Tensor, keys: Tensor, expansion: Expansion, step: dict[str, Tensor], scoring: Scoring) -> Tensor:
    """`keys` are those at the step's `key_slots`."""
    k, v = expansion.expand(keys)
    options: dict[str, Any] = {"cu_seqlens_q": step["cu_seqlens"], "cu_seqlens_k": step["key_boundaries"]}
    out: Tensor = attention(q[0], k, v, causal=True, **scoring._asdict(), **options)
    return out[None]
