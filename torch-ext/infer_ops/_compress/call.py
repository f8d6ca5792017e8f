"""The descriptions of scoring, selection and compaction calls, and the checks of where their keys are kept."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from .._attention.call import Reach
from .._attention.layouts import MAX_HEAD_DIM
from .._kv import pages
from .._runtime import checks as check

MAX_KEYS = 2**24

NORM = "norm"
DIFFERENCE = "difference"
MASS = "mass"


@dataclass(slots=True)
class Keys:
    """Key j of a sequence is present if it lies among the `kv_lens` keys from `kv_starts` on."""

    k: Tensor  # [B, S, Hkv, D]; with a page table, [pages, page size, Hkv, D]
    page_table: Tensor | None
    kv_starts: Tensor | None
    kv_lens: Tensor | None

    @property
    def batch(self) -> int:
        return self.k.shape[0] if self.page_table is None else self.page_table.shape[0]

    @property
    def capacity(self) -> int:
        return pages.capacity(self.k, self.page_table)


@dataclass(slots=True)
class KeyScoring:
    out: Tensor  # fp32 [B, Hkv, S], contiguous
    keys: Keys
    kind: str

    # Only MASS reads these. They are as in `AttentionCall`.
    reach: Reach
    q: Tensor | None = None
    lse: Tensor | None = None
    scale: float = 1.0
    softcap: float = 0.0


@dataclass(slots=True)
class Selection:
    positions: Tensor  # int32 [B, H, keep], contiguous: ascending, then -1
    lengths: Tensor  # int32 [B, H], contiguous
    scores: Tensor  # [B, H, S], with a last stride of 1
    kv_starts: Tensor | None = None
    kv_lens: Tensor | None = None
    counts: Tensor | None = None  # [B, H]
    protected: Tensor | None = None  # like scores
    protect_first: int = 0
    protect_last: int = 0


@dataclass(slots=True)
class Compaction:
    kept_k: Tensor  # [B, keep, Hkv, D]; zero where the position is -1
    kept_v: Tensor
    k: Tensor  # as in `Keys`
    v: Tensor
    page_table: Tensor | None
    positions: Tensor
    back: bool = False  # copy from `kept_k` to the first slots of `k` instead


def check_keys(k: Any, page_table: Any, kv_starts: Any, kv_lens: Any) -> Keys:
    k = check_cache("k", k, paged=page_table is not None)
    if page_table is not None:
        page_table = check.unit_stride(check.tensor("page_table", page_table, check.INDICES, k.device, (2,)))
        if kv_lens is None or kv_starts is not None:
            raise ValueError("page_table needs kv_lens, and does not go with kv_starts")
    keys = Keys(k, page_table, None, None)
    if keys.capacity > MAX_KEYS:
        raise ValueError(f"a sequence may have at most {MAX_KEYS} keys, got room for {keys.capacity}")
    if kv_starts is not None:
        keys.kv_starts = check.vector("kv_starts", kv_starts, k.device, keys.batch)
    if kv_lens is not None:
        keys.kv_lens = check.vector("kv_lens", kv_lens, k.device, keys.batch)
    return keys


def check_cache(name: str, value: Any, paged: bool) -> Tensor:
    """`[B, S, H, D]`, `[pages, page size, H, D]` or `[slots, H, D]`, with four dimensions."""
    result = check.tensor(name, value, check.STORED, dims=(3, 4) if paged else (4,)).detach()
    if result.shape[-2] == 0 or not 1 <= result.shape[-1] <= MAX_HEAD_DIM:
        raise ValueError(f"{name} must end in heads and a head dim of 1 to {MAX_HEAD_DIM}, got {list(result.shape)}")
    if paged and result.stride(-1) != 1:
        raise ValueError(f"a paged {name} must have a last stride of 1, got strides {result.stride()}")
    return check.unit_stride(result if result.dim() == 4 else result[:, None])


def selection(scores: Tensor, keep: int, **options: Any) -> Selection:
    """With room for the `keep` best of each row of `scores [B, H, S]`."""
    batch, heads, _ = scores.shape
    positions = scores.new_empty(batch, heads, keep, dtype=torch.int32)
    lengths = scores.new_empty(batch, heads, dtype=torch.int32)
    return Selection(positions, lengths, scores, **options)
