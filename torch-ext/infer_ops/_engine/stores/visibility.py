"""Which keys each query of a padded batch sees."""

import dataclasses

from torch import Tensor


@dataclasses.dataclass(frozen=True)
class Visibility:
    """All fields but `kv_ends` and `mask_width` are arguments of `attention`."""

    causal: bool = False
    window: int | None = None
    kv_starts: Tensor | None = None
    kv_lens: Tensor | None = None
    cu_seqlens: Tensor | None = None  # over the flattened batch, for queries and keys alike
    mask: Tensor | None = None
    kv_ends: Tensor | None = None  # with kv_starts, where the padding on the right begins
    mask_width: int | None = None  # of the caller's two-dimensional attention_mask
    key_ranges: Tensor | None = None  # it comes with no other limit than a `mask` of keys

    def from_key(self, first: int) -> "Visibility":
        """For a call that has only the keys from this one on. It may have no `kv_lens`."""
        if first == 0:
            return self
        names = ("kv_starts", "kv_ends", "key_ranges")
        moved = {name: (value - first).clamp_min(0) for name in names if (value := getattr(self, name)) is not None}
        return dataclasses.replace(self, **moved, mask=None if self.mask is None else self.mask[..., first:])
