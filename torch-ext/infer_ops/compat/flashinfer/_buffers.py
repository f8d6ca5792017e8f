"""Brings a plan's tensors to the device without waiting for it, and for CUDA graphs, to fixed addresses."""

from typing import Any

import torch
from torch import Tensor

from ..._attention.call import UNBOUNDED
from ..._runtime import checks as check
from ..._runtime.sizes import ceil_div, power_of_two
from .quantization import packbits

INTEGERS = (*check.INDICES, torch.uint32)
MOST_SLOTS = UNBOUNDED - 2**24  # of one call's pages, which leaves room for its queries


def vector(name: str, value: Any, length: int | None = None, meaning: str = "one for each request") -> Tensor:
    """Integers `[n]`, on any device."""
    check.tensor(name, value, INTEGERS)
    if value.dtype == torch.uint32:
        value = value.view(torch.int32)
    return check.vector(name, value, value.device, length, meaning)


def indptr(name: str, value: Any, batch: int | None = None) -> Tensor:
    """A running sum, on any device."""
    value = vector(name, value)
    return check.running_sum(name, value, value.device, batch)


class Buffers:
    """Without graphs, each plan has tensors of its own. With them, every plan overwrites the last one's."""

    def __init__(self, device: torch.device, is_fixed: bool, given: dict[str, tuple[str, Tensor | None]]) -> None:
        """`given` has the caller's buffers by their roles, each with its name in the constructor."""
        self.device = device
        self.is_fixed = is_fixed
        self.non_blocking = True
        self.names = {role: name for role, (name, _) in given.items()}
        self.tensors: dict[str, Tensor] = {}
        if not is_fixed:
            return
        for role, (name, buffer) in given.items():
            if buffer is not None:
                dtypes = (torch.uint8,) if role == "mask" else check.INDICES
                self.tensors[role] = check.tensor(name, buffer, dtypes, device, (1,))
                if not buffer.is_contiguous():
                    raise ValueError(f"{name} must be contiguous, got strides {buffer.stride()}")
            elif role != "mask":
                raise ValueError(f"{name} must be given with use_cuda_graph=True")

    def check_room(self, **planned: Tensor) -> None:
        """Comes before any buffer is written, so that a refused plan leaves the last one as it was."""
        if not self.is_fixed:
            return
        for role, values in planned.items():
            room = self.tensors[role].shape[0]
            needed = values.shape[0]
            if needed > room or (needed < room and role != "indices"):
                raise ValueError(
                    f"{self.names[role]} has {room} entries, but this plan has {needed}. With use_cuda_graph=True, "
                    "the number of requests is fixed, and their pages must fit"
                )

    def keep(self, role: str, values: Tensor) -> Tensor:
        """A vector whose length is the same in every plan of a graph."""
        if not self.is_fixed:
            self.tensors[role] = values.to(self.device, non_blocking=self.non_blocking)
            return self.tensors[role]
        if role not in self.tensors:
            self.tensors[role] = torch.empty_like(values, device=self.device)
        return self.tensors[role].copy_(values, non_blocking=self.non_blocking)

    def keep_pages(self, indices: Tensor) -> None:
        count = indices.shape[0]
        if not self.is_fixed:
            # A length that seldom changes lets `run` repeat the launches of earlier plans. The rest is never read.
            step = max(power_of_two(count) // 16, 16)
            self.tensors["indices"] = indices.new_empty(ceil_div(count, step) * step, device=self.device)
        self.tensors["indices"][:count].copy_(indices, non_blocking=self.non_blocking)

    def pages(self, page_size: int) -> Tensor:
        """As much of the buffer as a call can address."""
        indices = self.tensors["indices"]
        most = MOST_SLOTS // page_size
        return indices if indices.shape[0] <= most else indices[:most]

    def slot_bounds(self, pages: Tensor, page_size: int) -> Tensor:
        """Keeps the running sum of the requests' slots, from that of their pages."""
        if page_size > 1:
            return self.keep("bounds", pages * page_size)
        return self.tensors["kv_indptr"] if self.is_fixed else self.keep("bounds", pages)

    def lengths(self, pages: Tensor, last: Tensor, page_size: int) -> Tensor:
        """Each request's keys, from the running sum of the pages and the length of its last."""
        if pages.device != last.device:
            pages = pages.to(self.device, non_blocking=self.non_blocking)
            last = last.to(self.device, non_blocking=self.non_blocking)
        return torch.add(last, pages.diff(), alpha=page_size).sub_(page_size).clamp_min_(0)

    def longest(self, indptr: Tensor) -> int:
        """The largest step of a running sum. 0 if reading it would wait, or if a graph must serve later plans."""
        if self.is_fixed or not indptr.is_cpu or len(indptr) < 2:
            return 0
        return int(indptr.diff().max())

    def checked_mask(self, custom_mask: Tensor | None, packed_custom_mask: Tensor | None) -> Tensor | None:
        """Flat: bool, or else the packed one."""
        if packed_custom_mask is not None:
            mask = check.tensor("packed_custom_mask", packed_custom_mask, (torch.uint8,)).flatten()
            size = mask.shape[0]
        elif custom_mask is not None:
            mask = check.tensor("custom_mask", custom_mask, (torch.bool, torch.uint8, torch.int8)).flatten().bool()
            size = ceil_div(mask.shape[0], 8)
        else:
            return None
        if self.is_fixed and ("mask" not in self.tensors or self.tensors["mask"].shape[0] < size):
            raise ValueError(f"with use_cuda_graph=True, this mask needs a custom_mask_buf of at least {size} bytes")
        return mask

    def keep_mask(self, mask: Tensor, key_counts: Tensor) -> tuple[Tensor, Tensor]:
        """The mask, and where each request's part of it starts. A packed part starts on a whole byte."""
        sizes = self.tensors["qo_indptr"].diff().long() * key_counts
        if mask.dtype == torch.uint8:
            sizes = (sizes + 7) // 8 * 8
        starts = self.keep("mask_starts", sizes.cumsum(0) - sizes)
        if not self.is_fixed:
            return self.keep("mask", mask.contiguous()), starts
        if mask.dtype == torch.bool:
            mask = packbits(mask, "little")
        self.tensors["mask"][: mask.shape[0]].copy_(mask, non_blocking=self.non_blocking)
        return self.tensors["mask"], starts
