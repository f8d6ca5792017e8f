"""The descriptions of scoring and compression calls, which the public functions build and every back end reads."""

from dataclasses import dataclass

from torch import Tensor

from .._attention.call import UNBOUNDED

NORM, DIFFERENCE, MASS = range(3)


@dataclass(slots=True)
class Scoring:
    """Key j of a sequence is present if it lies among the `kv_lens` keys from `kv_starts` on."""

    out: Tensor  # fp32 [B, Hkv, S], contiguous
    k: Tensor  # [B, S, Hkv, D]; with a page table, [pages, page size, Hkv, D]
    page_table: Tensor | None
    kv_starts: Tensor | None
    kv_lens: Tensor | None
    kind: int

    # For MASS, as in `Problem`.
    q: Tensor | None = None
    lse: Tensor | None = None
    scale: float = 1.0
    softcap: float = 0.0
    left: int = UNBOUNDED
    right: int = UNBOUNDED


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
    k: Tensor  # as in `Scoring`
    v: Tensor
    page_table: Tensor | None
    positions: Tensor
    back: bool = False  # copy from `kept_k` to the first slots of `k` instead
