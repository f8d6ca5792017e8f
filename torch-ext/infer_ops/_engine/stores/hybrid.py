"""GPU pages for a model's attention, and slots of recurrent state for its mixers.

A state cannot be cut back, so a prompt can share only a prefix that has a snapshot. A request leaves snapshots where
other prompts are known to branch off, and in a lasting store also where they are likely to.
"""

import torch
from torch import Tensor

from ..._kv import formats
from ..._kv.formats import PLAIN, KVFormat
from ..._runtime.sizes import ceil_div
from ..prefixes import Node
from ..request import Request
from ..sharing import WORTH_WAITING, page_keys
from ..step import Step
from . import paged, pieces
from .allocator import GROWTH, Addresses, PageAllocator
from .base import LayerSpec, Mix, MixerSpec, StatePools
from .paged import PagedStore
from .snapshots import LENGTHS, StateSlots

MOST_SNAPSHOTS = 32  # a lasting store grows to keep this many, beyond the slots that its calls need
TEMPLATE_TOKENS = 32  # a chat template may write the end of a prompt differently in the next turn


class HybridAllocator(PageAllocator):
    """The slots and the pages share one limit."""

    def __init__(
        self,
        layers: list[LayerSpec],
        mixers: list[MixerSpec],
        device: torch.device,
        lasting: bool,
        budget: int | None,
        kv_format: KVFormat,
    ) -> None:
        super().__init__(layers, device, lasting, budget, kv_format)
        self.states = StateSlots(mixers, device)
        self.wanted_slots = 0  # `grow_towards` makes room for these too

    def clear(self) -> None:
        self.states.forget()
        self.addresses = Addresses()
        self.states.resize(0)
        super().clear()

    def forget(self) -> None:
        self.states.forget()
        super().forget()

    def recount(self) -> None:
        self.states.recount()
        super().recount()

    def grow_towards(self, wanted: list[int]) -> None:
        states = self.states
        more_slots = self.wanted_slots - states.capacity
        if more_slots > 0:
            more_bytes = more_slots * states.slot_bytes + max(self.bytes_of(wanted) - self.device_bytes, 0)
            most = GROWTH if self.lasting else 1
            self._grow_slots(int(more_slots * min((self._limit() - self.device_bytes) / more_bytes, most)))
        super().grow_towards(wanted)

    def make_slots_available(self, count: int, is_essential: bool) -> bool:
        """As `make_available` does for pages."""
        pool = self.states.pool
        keeps_snapshots = self.lasting and len(pool.cached) <= MOST_SNAPSHOTS
        if count <= (len(pool.free) if keeps_snapshots else pool.available):
            return True
        room = (self._limit() - self.device_bytes) // self.states.slot_bytes
        self._grow_slots(min(max(count - len(pool.free), int(pool.capacity * (GROWTH - 1))), room))
        if is_essential:
            self._grow_slots(count - pool.available)
        return count <= pool.available

    def _limit(self) -> int:
        """What the slots leave for the pages."""
        if self.device_limit is None:
            super()._limit()
            assert self.device_limit is not None
            self.device_limit += self.states.device_bytes
        return super()._limit() - self.states.device_bytes

    def _grow_slots(self, count: int) -> None:
        if count <= 0:
            return
        self.addresses = Addresses()
        try:
            self.states.resize(self.states.capacity + count)
        except torch.OutOfMemoryError:
            self.device_limit = self.device_bytes + self.states.device_bytes
        self.states.pool.grow(self.states.capacity)


class HybridStore(PagedStore):
    pages: HybridAllocator

    def __init__(self, layers: list[LayerSpec], mixers: list[MixerSpec], pages: HybridAllocator) -> None:
        super().__init__(layers, pages)
        self.mixers = mixers
        self.states = pages.states

    @property
    def device_bytes(self) -> int:
        return self.pages.device_bytes + self.states.device_bytes

    @property
    def needed_bytes(self) -> int:
        if self.pages.lasting:
            return self.device_bytes
        slots = min(self.pages.wanted_slots, self.states.capacity)
        return min(super().needed_bytes, self.pages.device_bytes) + slots * self.states.slot_bytes

    def expect(self, requests: list[Request], shared: list[int], most_rows: int) -> None:
        rows = min(len(requests), most_rows)
        snapshots = len(self.states.pool.cached) + sum(len(self._stops(request)) for request in requests)
        self.pages.wanted_slots = rows * (1 + self._slots_to_decode) + min(snapshots, MOST_SNAPSHOTS)
        super().expect(requests, shared, most_rows)

    def held_prefix(self, request: Request) -> tuple[list[Node], int]:
        path, length = super().held_prefix(request)
        if not self.layers:
            length = request.final_length - 1
        for held in sorted(self.states.matches(page_keys(request, length)), reverse=True):
            is_between_blocks = request.block_around(held) == (held, held)
            if is_between_blocks and (not self.layers or self._last_gap(path, held) is None):
                return path[: ceil_div(held, self.page_size)], held
        return [], 0

    def share(self, request: Request) -> None:
        """Where the pages go further than any snapshot, two prompts have parted. The next one may part there too."""
        _, length_in_pages = super().held_prefix(request)
        super().share(request)
        if request.computed:
            slot = self.states.matches(page_keys(request, request.computed))[request.computed]
            self.states.pool.hold(slot)
            request.states[request.computed] = slot
        if length_in_pages >= request.computed + WORTH_WAITING:
            request.branch_points.append(length_in_pages)

    def reserve(self, request: Request, end: int, spare_pages: int = 0, is_alone: bool = False) -> bool:
        """Also slots for the states that the step leaves. A prompt is read only if all rows could then decode."""
        start = request.computed
        self._drop_states(request, [length for length in request.states if length > start])
        lengths = range(start + 1 if request.is_decoding else end, end + 1)
        spare = 0 if request.is_decoding else (spare_pages + 1) * self._slots_to_decode
        if not self.pages.make_slots_available(len(lengths) + spare, is_essential=is_alone):
            return False
        if not super().reserve(request, end, spare_pages, is_alone):
            return False
        for length in lengths:
            request.states[length] = self.states.take()
        if not request.is_decoding:
            for stop in sorted(self._stops(request)):
                if start < stop < end and self.pages.make_slots_available(1 + spare, is_essential=False):
                    request.states[stop] = self.states.take()
        return True

    def commit(self, request: Request, computed: int, shares: bool) -> None:
        super().commit(request, computed, shares)
        if shares:
            stops = self._stops(request)
            self._keep_snapshots(request, [each for each in request.states if self.pages.lasting or each in stops])
        first_kept = max(computed - self.rewind_tokens, min(request.prompt_length + 1, computed))
        self._drop_states(request, [length for length in request.states if not first_kept <= length <= computed])

    def release(self, request: Request) -> None:
        """One that has only been set aside may find its state again."""
        if request.computed in request.states and (self.pages.lasting or request.finish_reason is None):
            self._keep_snapshots(request, [request.computed])
        self._drop_states(request, list(request.states))
        super().release(request)

    def export(self, most_bytes: int | None = None) -> dict[str, Tensor]:
        """Snapshots may take half of `most_bytes`, since each is of use only with its pages."""
        if most_bytes is None:
            return super().export() | self.states.export()
        snapshots = self.states.export(most_bytes // 2 if self.layers else most_bytes)
        return super().export(most_bytes - len(snapshots[LENGTHS]) * self.states.slot_bytes) | snapshots

    def restore(self, tensors: dict[str, Tensor]) -> None:
        super().restore(tensors)
        self.states.restore(tensors)

    def state_pools(self, mixer: int, step: Step) -> StatePools | None:
        if "state_slots" not in step.tensors:
            return None
        return StatePools(self.states.tensors[mixer], step.tensors["state_slots"], step.tensors["next_state_slots"])

    def mix(self, mixer: int, x: Tensor, step: Step, mix: Mix) -> list[Tensor]:
        pools = self.state_pools(mixer, step)
        if pools is None:
            return pieces.mix_in_prefill(mix, x, self.states.tensors[mixer], step.tensors)
        return pieces.mix_in_decode(mix, x, pools)

    @property
    def _slots_to_decode(self) -> int:
        """That a request needs, beyond the one with its present state."""
        return 1 + self.draft_tokens + self.rewind_tokens

    def _stops(self, request: Request) -> set[int]:
        """The lengths at which its prompt is worth a snapshot."""
        stops = set(request.branch_points)
        if self.pages.lasting:
            stops |= {request.prompt_length - back for back in (0, TEMPLATE_TOKENS, paged.QUESTION_TOKENS)}
        if self.format.seals:  # only whole pages last
            stops = {stop - stop % self.page_size for stop in stops}
        return {stop for stop in stops if stop > 0}

    def _keep_snapshots(self, request: Request, lengths: list[int]) -> None:
        for length in lengths:
            if length <= request.shareable_length and not (self.format.seals and length % self.page_size):
                self.states.publish(page_keys(request, length), request.states[length])

    def _drop_states(self, request: Request, lengths: list[int]) -> None:
        for length in lengths:
            self.states.drop(request.states.pop(length))


def paged_store(
    layers: list[LayerSpec],
    mixers: list[MixerSpec],
    device: torch.device,
    lasting: bool = False,
    budget: int | None = None,
    kv_format: KVFormat = PLAIN,
) -> PagedStore:
    """The kind of store that a model with these layers and mixers needs.

    A `lasting` one keeps what it has computed for later calls, up to `budget` bytes. `kv_format` is for its pages:
    states keep their own dtypes.
    """
    kv_format = formats.for_layer(kv_format, is_latent=any(layer.is_latent for layer in layers))
    if mixers:
        return HybridStore(layers, mixers, HybridAllocator(layers, mixers, device, lasting, budget, kv_format))
    return PagedStore(layers, PageAllocator(layers, device, lasting, budget, kv_format))
