"""Hands out the pages of a paged store, and keeps its pools, its prefix index and its tensors in step."""

import sys

import torch

from ..._kv.formats import KVFormat
from ..pool import PagePool
from ..prefixes import PrefixIndex
from . import memory
from .base import LayerSpec
from .memory import PageMemory

GROWTH = 1.25


class Addresses:
    """Stands for the present addresses of a store's tensors. Graphs are dropped with it."""


class PageAllocator:
    """Groups of layers are known by their numbers, and each has a pool of its own."""

    def __init__(
        self, layers: list[LayerSpec], device: torch.device, lasting: bool, budget: int | None, kv_format: KVFormat
    ) -> None:
        """A `lasting` one grows to keep what is cached, up to `budget` bytes. Others reuse cached pages first."""
        self.device = device
        self.lasting = lasting
        self.budget = sys.maxsize if budget is None else budget
        self.format = kv_format
        self.page_size = memory.PAGE_SIZE
        by_layer = [memory.groups_of(layer, kv_format) for layer in layers]
        groups = list(dict.fromkeys(group for own in by_layer for group in own))
        self.groups_of = [[groups.index(group) for group in own] for own in by_layer]  # see `memory.groups_of`
        writers = {index: layer for index, layer in enumerate(layers) if layer.source is None}
        self.groups = []
        for group in groups:
            members = {index: layer for index, layer in writers.items() if group in by_layer[index]}
            self.groups.append(PageMemory(group, members, device))
        self.pools = [PagePool() for _ in groups]
        self.index = PrefixIndex(len(groups), self.page_size)
        self.addresses = Addresses()
        self.device_limit: int | None = None  # the bytes that the device allows. It is asked only when needed
        self._copies: list[dict[int, int]] = [{} for _ in groups]  # from each target page to its source

    @property
    def device_bytes(self) -> int:
        return self.bytes_of([group.capacity for group in self.groups])

    def bytes_of(self, pages: list[int]) -> int:
        return sum(count * group.page_bytes for count, group in zip(pages, self.groups, strict=True))

    def forget(self) -> None:
        """Empties the pages, and keeps their memory."""
        self.index = PrefixIndex(len(self.groups), self.page_size)
        self.recount()

    def clear(self) -> None:
        """Empties the pages, and gives their memory back."""
        self.index = PrefixIndex(len(self.groups), self.page_size)
        self.addresses = Addresses()
        for group in self.groups:
            group.resize(0)
        self.device_limit = None
        self.recount()

    def recount(self) -> None:
        """Drops the references of all requests, whatever state an exception has left them in."""
        self.index.rebuild_owners()
        self._copies = [{} for _ in self.groups]
        for number, owners in enumerate(self.index.owners):
            idle = [page for page in self.pools[number].cached if page in owners]
            self.pools[number] = PagePool(self.groups[number].capacity, [*idle, *reversed(owners)])

    def grow_towards(self, wanted: list[int]) -> None:
        """Gives each pool that many pages, or the same share of them that fits."""
        if all(count <= pool.capacity for count, pool in zip(wanted, self.pools, strict=True)):
            return
        if self.lasting:  # growing drops the graphs, so leave room for the next call too
            wanted = [int(count * GROWTH) for count in wanted]
        wanted = [max(count, pool.capacity) for count, pool in zip(wanted, self.pools, strict=True)]
        held = self.device_bytes
        share = min((self._limit() - held) / (self.bytes_of(wanted) - held), 1)
        for number, count in enumerate(wanted):
            capacity = self.pools[number].capacity
            self._grow(number, capacity + int((count - capacity) * share))

    def make_available(self, number: int, count: int, is_essential: bool) -> bool:
        """Whether `take` can now give that many pages. `is_essential` ones may go past the limit."""
        pool = self.pools[number]
        if count <= (len(pool.free) if self.lasting else pool.available):
            return True
        room = (self._limit() - self.device_bytes) // self.groups[number].page_bytes
        wanted = max(count - len(pool.free), int(pool.capacity * (GROWTH - 1)))
        self._grow(number, pool.capacity + min(wanted, room))
        if is_essential:
            self._grow(number, pool.capacity + count - pool.available)
        return count <= pool.available

    def take(self, number: int) -> int:
        page = self.pools[number].take()
        self.index.unlink(number, page)
        return page

    def drop(self, number: int, page: int) -> None:
        """An open page is not worth caching: it is large, and computing its tokens again takes little time."""
        if self.groups[number].is_open and self.pools[number].references[page] == 1:
            self.index.unlink(number, page)
        self.pools[number].drop(page, is_indexed=page in self.index.owners[number])

    def copy_later(self, number: int, source: int, target: int) -> None:
        """The copies of a step are made together, by `copy_now`."""
        self._copies[number][target] = source

    def copy_now(self) -> None:
        for group, copies in zip(self.groups, self._copies, strict=True):
            if copies:
                group.copy_pages(list(copies.values()), list(copies))
                copies.clear()

    def _limit(self) -> int:
        if self.device_limit is None:
            self.device_limit = self.device_bytes + memory.spare_bytes(self.device)
        return min(self.device_limit, self.budget)

    def _grow(self, number: int, capacity: int) -> None:
        group = self.groups[number]
        if capacity <= group.capacity:
            return
        self.addresses = Addresses()
        try:
            group.resize(capacity)
        except torch.OutOfMemoryError:
            group.trim()
            self.device_limit = self.device_bytes
        self.pools[number].grow(group.capacity)
