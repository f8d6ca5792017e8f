"""The tensors behind the pages of one group of layers, and how much of the device they may take."""

import contextlib
import sys
from typing import NamedTuple

import numpy as np
import torch

from ..._kv.formats import PLAIN, KVFormat
from ..._runtime import checks as check
from ..step import upload
from .base import LayerSpec

PAGE_SIZE = 128  # the Hopper kernel copies such pages whole
LONGEST_PLAIN_WINDOW = 2 * PAGE_SIZE  # in a shorter one, open pages would take more than sealing saves
SPARE_SHARE = 0.25  # of the free memory, which is left for the model's activations
MAX_SPARE_BYTES = 2**32


class Group(NamedTuple):
    """Layers with the same window form a group. A page number means the same tokens in each of them.

    In a format that seals its pages, they form a second group for their open pages. A token needs no open page but its
    own, so that group has a window of one token.
    """

    window: int | None
    format: KVFormat
    open_for: "Group | None" = None


def groups_of(layer: LayerSpec, kv_format: KVFormat) -> list[Group]:
    """The one that the layer keeps its tokens in, and then that of its open pages, if it has any."""
    if not kv_format.seals:
        return [Group(layer.window, kv_format)]
    if layer.window is not None and layer.window <= LONGEST_PLAIN_WINDOW:
        return [Group(layer.window, PLAIN)]
    sealed = Group(layer.window, kv_format)
    return [sealed, Group(1, PLAIN, open_for=sealed)]


class PageMemory:
    def __init__(self, group: Group, layers: dict[int, LayerSpec], device: torch.device) -> None:
        """`layers` are those that write to the group's pages, by their numbers."""
        self.window = group.window
        self.format = group.format
        self.is_open = group.open_for is not None
        self.device = device
        self.page_bytes = sum(self.format.page_bytes(PAGE_SIZE, layer.heads) for layer in layers.values())
        self.capacity = 0
        self.tensors = {
            index: self.format.allocate(0, PAGE_SIZE, layer.heads, device) for index, layer in layers.items()
        }

    def resize(self, capacity: int) -> None:
        """One tensor at a time, so that the old and the new pages are never both whole in memory.

        New pages are not cleared, since attention reads no slot past a sequence's length.
        """
        self.capacity = min(self.capacity, capacity)
        for pool in self.tensors.values():
            for index, old in enumerate(pool):
                if len(old) != capacity:
                    new = old.new_empty(capacity, *old.shape[1:])
                    if self.capacity:
                        new[: self.capacity] = old[: self.capacity]
                    pool[index] = new
        self.capacity = capacity

    def trim(self) -> None:
        """Undoes what it can of a `resize` that ran out of memory. The tensors that it cannot copy stay too long."""
        with contextlib.suppress(torch.OutOfMemoryError):
            self.resize(self.capacity)

    def copy_pages(self, sources: list[int], targets: list[int]) -> None:
        pages = upload({"sources": np.array(sources, np.int64), "targets": np.array(targets, np.int64)}, self.device)
        for pool in self.tensors.values():
            for tensor in map(check.as_words, pool):
                tensor.index_copy_(0, pages["targets"], tensor.index_select(0, pages["sources"]))


def spare_bytes(device: torch.device) -> int:
    """How much more the pages may take, and still leave the model room to run."""
    if device.type != "cuda":
        return sys.maxsize
    free, total = torch.cuda.mem_get_info(device)
    allocated = torch.cuda.memory_allocated(device)
    free += torch.cuda.memory_reserved(device) - allocated
    free = min(free, int(total * torch.cuda.get_per_process_memory_fraction(device)) - allocated)
    return free - min(int(free * SPARE_SHARE), MAX_SPARE_BYTES)
