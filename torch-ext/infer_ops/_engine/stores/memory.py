"""The tensors behind the pages of one group of layers, and how much of the device they may take."""

import contextlib
import sys

import numpy as np
import torch
from torch import Tensor

from ..step import upload
from .base import LayerSpec

PAGE_SIZE = 128  # the Hopper kernel copies such pages whole
SPARE_SHARE = 0.25  # of the free memory, which is left for the model's activations
MAX_SPARE_BYTES = 2**32


class PageMemory:
    """Layers with the same window form a group. A page number means the same tokens in each of them."""

    def __init__(self, window: int | None, layers: list[LayerSpec], device: torch.device) -> None:
        """Of those among a model's `layers` that have this window."""
        own = {index: layer for index, layer in enumerate(layers) if layer.window == window and layer.source is None}
        self.window = window
        self.device = device
        self.page_bytes = PAGE_SIZE * sum(layer.token_bytes for layer in own.values())
        self.capacity = 0
        self.tensors: dict[int, list[Tensor]] = {}  # each layer's keys and values, [pages, PAGE_SIZE, Hkv, D]
        for index, layer in own.items():
            shapes = [(0, PAGE_SIZE, layer.kv_heads, dim) for dim in (layer.k_dim, layer.v_dim)]
            self.tensors[index] = [torch.empty(shape, dtype=layer.dtype, device=device) for shape in shapes]

    def resize(self, capacity: int) -> None:
        """One tensor at a time, so that the old and the new pages are never both whole in memory.

        New pages are not cleared, since attention reads no slot past a sequence's length.
        """
        self.capacity = min(self.capacity, capacity)
        for pair in self.tensors.values():
            for index, old in enumerate(pair):
                if len(old) != capacity:
                    new = old.new_empty(capacity, *old.shape[1:])
                    if self.capacity:
                        new[: self.capacity] = old[: self.capacity]
                    pair[index] = new
        self.capacity = capacity

    def trim(self) -> None:
        """Undoes what it can of a `resize` that ran out of memory. The tensors that it cannot copy stay too long."""
        with contextlib.suppress(torch.OutOfMemoryError):
            self.resize(self.capacity)

    def copy_pages(self, sources: list[int], targets: list[int]) -> None:
        pages = upload({"sources": np.array(sources, np.int64), "targets": np.array(targets, np.int64)}, self.device)
        for pair in self.tensors.values():
            for tensor in pair:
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
