"""Which keys each query of a padded batch sees."""

import dataclasses

from torch import Tensor


@dataclasses.dataclass(frozen=True)
class Visibility:
    """The first six fields are arguments of `attention`."""

    causal: bool = False
    window: int | None = None
    kv_starts: Tensor | None = None
    kv_lens: Tensor | None = None
    cu_seqlens: Tensor | None = None  # over the flattened batch, for queries and keys alike
    mask: Tensor | None = None
    kv_ends: Tensor | None = None  # with kv_starts, where the padding on the right begins
    mask_width: int | None = None  # of the caller's two-dimensional attention_mask
