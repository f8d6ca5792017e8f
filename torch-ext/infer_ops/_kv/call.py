"""The description of a write to a paged cache."""

from dataclasses import dataclass
from typing import NamedTuple

from torch import Tensor

from .._runtime import checks as check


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


def _stream(new: Tensor, cache: Tensor, factor: float, scale: Tensor | None) -> Stream:
    if cache.dim() == 3:
        cache = cache[:, None]
    return Stream(check.unit_stride(new.flatten(0, -3)), cache, factor, scale)
