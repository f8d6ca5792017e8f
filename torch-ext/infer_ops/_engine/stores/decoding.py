"""How the engine's model meets a `BatchStore` while it decodes, so that a graph can replay its steps.

Decoding goes in *stretches* of up to 128 tokens. For one stretch the batch is frozen, and each layer's new tokens go to
a small buffer. A query attends to both. When the stretch ends, the batch takes the tokens that are wanted in one pass,
and only then may it evict, seal, grow or offload. So drafts cost nothing to take back.
"""

import dataclasses
from collections.abc import Sequence
from typing import Any

import numpy as np
from torch import Tensor

from ..._kv.formats import FP8, Heads, Scales
from ..._runtime.sizes import ceil_div, power_of_two
from ...kv_cache import write_kv
from ..padded import PaddedPrompt
from ..step import Arrays, Step, upload
from . import parts, pieces
from .allocator import Addresses
from .base import Destination, LayerSpec, Mix, MixerSpec, StatePools
from .batch import BatchStore, Frozen, Pass
from .passes import BatchAccess
from .visibility import Visibility

STRETCH = 128  # each ends at a multiple of this, as 4-bit pages do, or earlier
LEAST_ROOM = 512  # for a window that is still filling. Its buffer doubles from there


class Buffer:
    """One layer's latest tokens, at fixed addresses. So are its copies of the tables of the earlier ones."""

    def __init__(self, frozen: Frozen, capacity: int) -> None:
        self.signature = _signature(frozen, capacity)
        self.capacity = capacity
        self.scales = frozen.scales
        self.k, self.v = (like.new_zeros(len(like), capacity, *like.shape[2:]) for like in (frozen.k, frozen.v))
        self.queries = None
        if frozen.queries is not None:
            self.queries = frozen.queries.new_zeros(len(self.k), capacity, *frozen.queries.shape[2:])
        self._tables = [{name: table.clone() for name, table in part.tables.items()} for part in frozen.parts]
        self.parts: list[parts.Part] = []
        self.held = 0  # of the batch's own tokens, which come first

    def fill(self, frozen: Frozen) -> None:
        self.held = frozen.k.shape[1]
        if self.held:
            self.k[:, : self.held] = frozen.k
            self.v[:, : self.held] = frozen.v
        self.parts = []
        for part, tables in zip(frozen.parts, self._tables, strict=True):
            for name, table in tables.items():
                table.copy_(part.tables[name])
            self.parts.append(part._replace(tables=tables))

    def as_pages(self) -> list[Tensor]:
        pages = len(self.k) * self.capacity // STRETCH
        return [each.view(pages, STRETCH, *each.shape[2:]) for each in (self.k, self.v)]

    def new_tokens(self, count: int, example: Pass) -> Pass:
        own = slice(self.held, self.held + count)
        k = self.k[:, own]
        v = self.v[:, own]
        if k.dtype != example.k.dtype:
            k, v = FP8.decode([k, v], Heads(k.shape[2], k.shape[3], v.shape[3], example.k.dtype), self.scales)
        q = k if self.queries is None else self.queries[:, own]
        return example._replace(q=q, k=k, v=parts.values_of(k, v, example.v.shape[3]))


class DecodeStore(BatchAccess):
    """Layers whose buffers are alike form a group, named after the first. A step has `slots` and `ranges` for each."""

    def __init__(
        self, batch: BatchStore, layers: list[LayerSpec], mixers: Sequence[MixerSpec], prompt: PaddedPrompt, drafts: int
    ) -> None:
        super().__init__(batch, layers, mixers)
        self.draft_tokens = drafts
        self.end = 0  # of the stretch
        self._real = prompt.real
        self._first_columns = prompt.first_columns
        self._has_gaps = prompt.has_gaps
        self._buffers: dict[int, Buffer] = {}
        self._groups: list[int] = []  # of each of the batch's layers
        self._examples: dict[int, Pass] = {}  # what each was last given, without its tokens
        self._chunked = {owner for owner, layer in zip(self.owners, layers, strict=True) if layer.is_chunked}
        self._ring = drafts + 2  # slots of state for a row: one before a step, and one after each of its tokens
        self._pools: list[list[Tensor]] = []
        self._addresses: Addresses | None = None

    @property
    def addresses(self) -> object | None:
        return self._addresses

    def begin(self) -> None:
        """A stretch, after the batch's tokens."""
        batch = self.batch
        batch.settle()
        start = batch.tokens
        self.end = start + min(STRETCH - start % STRETCH, *(layer.room for layer in batch.layers))
        padding = self._padding_of(start)
        kinds = []
        has_moved = False
        for owner, layer in enumerate(batch.layers):
            frozen = layer.freeze(start, padding)
            held = min(frozen.most_tokens, max(power_of_two(frozen.k.shape[1]), LEAST_ROOM))
            capacity = ceil_div(held + STRETCH + self.draft_tokens, STRETCH) * STRETCH
            if owner not in self._buffers or self._buffers[owner].signature != _signature(frozen, capacity):
                self._addresses = None
                self._buffers[owner] = Buffer(frozen, capacity)
                has_moved = True
            self._buffers[owner].fill(frozen)
            kinds.append((layer.window, owner in self._chunked, frozen.k.shape[1], capacity))
        self._groups = [kinds.index(kind) for kind in kinds]
        if has_moved and all(_is_readable(buffer) for buffer in self._buffers.values()):
            self._addresses = Addresses()
        self._load_states(start)

    def finish(self, end: int) -> None:
        """The batch takes the stretch's tokens before column `end`."""
        start = self.batch.tokens
        for buffer in self._buffers.values():
            buffer.parts = []  # so that a layer can free the tensors that it outgrows
        if end <= start:
            return
        for owner, buffer in self._buffers.items():
            self.batch.add(owner, buffer.new_tokens(end - start, self._examples[owner]._replace(past=start)))
        states = [[pool[self._slots_after(end)].clone() for pool in own] for own in self._pools]
        self.batch.commit(end, states)

    def arrays(self, start: int, width: int) -> Arrays:
        """For a step that reads so many columns."""
        rows = np.arange(len(self._real))[:, None]
        columns = np.arange(start, start + width)
        arrays = {}
        for group in dict.fromkeys(self._groups):
            buffer = self._buffers[group]
            offset = self.batch.tokens - buffer.held
            arrays[f"slots{group}"] = rows * buffer.capacity + columns - offset
            firsts = (self._first_keys(group, columns) - offset).clip(min=0)
            ends = np.broadcast_to(columns + 1 - offset, firsts.shape)
            arrays[f"ranges{group}"] = np.stack([firsts, ends], 2).astype(np.int32)
            if self._has_gaps:
                arrays[f"real{group}"] = self._real_between(offset, offset + buffer.capacity).astype(np.int32)
        if self.mixers:
            slots = (rows * self._ring + np.arange(start, start + width + 1) % self._ring).astype(np.int32)
            arrays["state_slots"] = slots[:, 0].copy()
            arrays["next_state_slots"] = slots[:, 1:].copy()
        return arrays

    def destination(self, layer: int, step: Step) -> Destination | None:
        """The caller's write takes no scales."""
        owner = self.owners[layer]
        buffer = self._buffers[owner]
        if self.layers[layer].source is not None or buffer.scales != Scales() or buffer.v.shape[3] == 0:
            return None
        k_pages, v_pages = buffer.as_pages()
        return Destination(k_pages, v_pages, step.tensors[f"slots{self._groups[owner]}"])

    def state_pools(self, mixer: int, step: Step) -> StatePools:
        return StatePools(self._pools[mixer], step.tensors["state_slots"], step.tensors["next_state_slots"])

    def mix(self, mixer: int, x: Tensor, step: Step, mix: Mix) -> list[Tensor]:
        return pieces.mix_in_decode(mix, x, self.state_pools(mixer, step))

    def _attend(self, layer: int, inputs: Pass, step: Step) -> Tensor:
        owner = self.owners[layer]
        buffer = self._buffers[owner]
        group = self._groups[owner]
        if self.layers[layer].source is None:
            self._write(layer, inputs, step)
        seen = Visibility(key_ranges=step.tensors[f"ranges{group}"])
        if self._has_gaps:
            seen = dataclasses.replace(seen, mask=step.tensors[f"real{group}"][:, None, None] != 0)
        v_dim = inputs.v.shape[3]
        earlier = parts.over_parts(inputs.q, v_dim, buffer.parts, inputs.scoring)
        v = parts.values_of(buffer.k, buffer.v, v_dim)
        return parts.over_latest(inputs.q, buffer.k, v, seen, inputs.scoring, earlier, buffer.scales)

    def _write(self, layer: int, inputs: Pass, step: Step) -> None:
        owner = self.owners[layer]
        buffer = self._buffers[owner]
        slots = step.tensors[f"slots{self._groups[owner]}"]
        if self.destination(layer, step) is None:
            parts.write(inputs.k, inputs.v, buffer.as_pages(), slots, buffer.scales)
        if buffer.queries is not None:
            write_kv(inputs.q, None, buffer.queries.flatten(0, 1), None, slots)
        k, v = (each.new_empty(0, 0, *each.shape[2:], device="meta") for each in (inputs.k, inputs.v))
        self._examples[owner] = inputs._replace(q=k, k=k, v=v)

    def _first_keys(self, owner: int, columns: np.ndarray) -> np.ndarray:
        """`[B, T]`: the first column that each query sees."""
        window = self.batch.layers[owner].window
        firsts = np.repeat(self._first_columns[:, None], len(columns), 1)
        if window is None:
            return firsts
        if owner in self._chunked:
            return columns - (columns - firsts) % window
        return np.maximum(firsts, columns - window + 1)

    def _real_between(self, first: int, end: int) -> np.ndarray:
        real = np.ones((len(self._real), end - first), bool)
        in_prompt = self._real[:, first:end]
        real[:, : in_prompt.shape[1]] = in_prompt
        return real

    def _padding_of(self, tokens: int) -> Visibility:
        template = self.batch.layers[0].template
        assert template is not None
        if self._has_gaps:
            real = upload({"real": self._real_between(0, tokens).astype(np.int32)}, template.device)["real"]
            return Visibility(mask=real[:, None, None] != 0)
        if self._first_columns.any():
            starts = upload({"starts": self._first_columns.astype(np.int32)}, template.device)["starts"]
            return Visibility(kv_starts=starts)
        return Visibility()

    def _load_states(self, start: int) -> None:
        states = self.batch.states
        if not self._pools:
            self._pools = [[each.new_empty(len(each) * self._ring, *each.shape[1:]) for each in own] for own in states]
        for pools, own in zip(self._pools, states, strict=True):
            for pool, state in zip(pools, own, strict=True):
                pool[self._slots_after(start)] = state

    def _slots_after(self, tokens: int) -> slice:
        """Those with each row's state after so many tokens."""
        return slice(tokens % self._ring, None, self._ring)


def _signature(frozen: Frozen, capacity: int) -> Any:
    """Equal where a graph that was captured for one reads the other right."""
    described = []
    for part in frozen.parts:
        pools = [(pool.data_ptr(), pool.shape, pool.stride()) if pool.numel() else None for pool in part.pools]
        tables = {name: table.shape for name, table in part.tables.items()}
        described.append((pools, tables, part.is_even))
    return described, capacity


def _is_readable(buffer: Buffer) -> bool:
    """A part that is on the host is copied at each step, from tensors that differ between stretches."""
    return all(pool.device == buffer.k.device for part in buffer.parts for pool in part.pools)
