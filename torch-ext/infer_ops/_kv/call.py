"""The description of a write to a paged cache."""

from dataclasses import dataclass
from typing import NamedTuple

from torch import Tensor

from .._runtime import checks as check
from .._runtime import debug


class Stream(NamedTuple):
    """The keys or the values of a write, in the form that the back ends take."""

    new: Tensor  # [T, H, D], with a last stride of 1
    cache: Tensor  # [pages, page size, H, D]
    factor: float  # what to divide by, unless there is a `scale`
    scale: Tensor | None  # [1 or H]


@dataclass(slots=True)
class WriteCall:
    """The checked arguments of `write_kv`, with one dimension of `slots`."""

    k: Tensor
    v: Tensor | None
    k_cache: Tensor
    v_cache: Tensor | None
    slots: Tensor
    k_factor: float
    v_factor: float
    k_scale: Tensor | None
    v_scale: Tensor | None

    def keys(self) -> Stream:
        return _stream(self.k, self.k_cache, self.k_factor, self.k_scale)

    def values(self) -> Stream | None:
        if self.v is None or self.v_cache is None:
            return None
        return _stream(self.v, self.v_cache, self.v_factor, self.v_scale)


def check_pair(name: str, new: Tensor, cache: Tensor) -> None:
    """Of the new keys or values, and the cache that they go to."""
    check.tensor(name, new, check.FLOATS, dims=(3, 4))
    check.tensor(f"{name}_cache", cache, (new.dtype, *check.FP8), new.device, (3, 4))
    check.shape(f"{name}_cache", cache, (*cache.shape[:-2], *new.shape[-2:]), f"{name}'s heads and head dim")
    check.writable(f"{name}_cache", cache)


def check_slots(slots: Tensor, cache: Tensor) -> None:
    """This syncs."""
    debug.check_range("slots", slots, -1, cache.shape[:-2].numel() - 1)


def _stream(new: Tensor, cache: Tensor, factor: float, scale: Tensor | None) -> Stream:
    if cache.dim() == 3:
        cache = cache[:, None]
    return Stream(check.unit_stride(new.flatten(0, -3)), cache, factor, scale)
