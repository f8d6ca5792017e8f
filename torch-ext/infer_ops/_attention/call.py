"""The one description of an attention call that every public function builds and every back end reads."""

from dataclasses import dataclass

from torch import Tensor

UNBOUNDED = 2**30 - 1
"""A reach that hides no key. Token counts stay below it, so a position plus a reach fits in int32."""


@dataclass(slots=True)
class Problem:
    """A sequence's keys are its cached keys, then its fresh ones. Of n queries on m keys, query i sits at m - n + i.

    The fields are checked, and tensors have a last stride of 1. Values on the device are not checked: back ends clamp.
    """

    q: Tensor  # [B, T, H, D], or [1, T, H, D] when packed
    out: Tensor  # [B, T, H, Dv]
    k: Tensor  # [pages, page size, Hkv, D]; without a page table, sequence b reads page b, or the only page
    v: Tensor
    batch: int
    scale: float
    own_out: bool = False  # `out` was allocated for this call; otherwise it may have any strides and overlap an input
    lse: Tensor | None = None  # [B, T, H], contiguous

    cu_seqlens_q: Tensor | None = None  # [batch + 1]
    clear_padding: bool = True  # whether rows outside every sequence become (0, -inf) or stay as they are

    # The cached keys are those of cu_seqlens_k's span (or all), less the first kv_starts, cut to kv_lens.
    cu_seqlens_k: Tensor | None = None
    kv_starts: Tensor | None = None
    kv_lens: Tensor | None = None
    page_table: Tensor | None = None  # [batch or 1, pages]

    # Scales of the cached keys: a number times a tensor whose entries each serve an equal run of query heads.
    k_factor: float = 1.0
    v_factor: float = 1.0
    k_scale: Tensor | None = None
    v_scale: Tensor | None = None

    fresh_k: Tensor | None = None  # laid out like q: one key for each query
    fresh_v: Tensor | None = None
    skip_cached: bool = False  # a skipped part keeps its positions
    skip_fresh: bool = False

    # A query at position p sees the keys p - left .. p + right.
    left: int = UNBOUNDED
    right: int = UNBOUNDED
    # [batch, 2] of (a, b), unused where a < 0: each query also sees up to key a - 1, and from position a on, b - 1.
    boundaries: Tensor | None = None
    tree_mask: Tensor | None = None  # int64 [B, T]; bit j: the query sees its sequence's j-th new token

    # Either [batch or 1, H or 1, queries or 1, keys or 1], or flat: then (i, j) of a sequence with m keys is element
    # mask_starts + i * (mask_offsets + m) + mask_offsets + j. A float mask is added to the logits.
    mask: Tensor | None = None
    mask_starts: Tensor | None = None
    mask_offsets: Tensor | None = None
    mask_bits: bool = False  # the flat mask holds eight elements a byte, lowest bit first
    mask_cached: bool = True  # whether the mask covers the cached keys too

    softcap: float = 0.0
    sinks: Tensor | None = None  # [H]
    alibi_slopes: Tensor | None = None  # [batch or 1, H]; adds -slope * |p - j| after the cap
    alibi_signed: bool = False  # adds slope * (j - p) instead; with a cap, slope * (j - i) before the cap
    xai_length: int = 0  # past this position, logits are multiplied by log(p) / log(xai_length)

    # The result over other keys, which this call's is merged with. `out` may be `carry`; `lse` may not be `carry_lse`.
    carry: Tensor | None = None  # fp32 [B, T, H, Dv]; not read where carry_lse is -inf
    carry_lse: Tensor | None = None  # [B, T, H], contiguous

    batch_invariant: bool = False  # then there are no fresh keys, no tree and no carry
    num_splits: int = 0  # 0: the back end chooses
    scratch_bytes: int = 2**26  # the most that it may then spend on them

    @property
    def values_in_keys(self) -> bool:
        """Whether all values are the first columns of their keys."""
        return is_prefix(self.v, self.k) and (self.fresh_k is None or is_prefix(self.fresh_v, self.fresh_k))

    @property
    def capacity(self) -> int:
        """How many cached keys a sequence can address."""
        return self.k.shape[1] * (1 if self.page_table is None else self.page_table.shape[1])


def is_prefix(v: Tensor | None, k: Tensor | None) -> bool:
    if k is None or v is None:
        return False
    steps = zip(k.shape[:3], k.stride(), v.stride(), strict=False)  # reshaping gives a size of 1 any stride
    return k.data_ptr() == v.data_ptr() and v.shape[3] <= k.shape[3] and all(n == 1 or a == b for n, a, b in steps)
