"""Slots of recurrent state, and the snapshots among them that a later prompt can start from.

A slot holds the state of every mixer after some tokens. It is written once: a step reads one slot and writes another.
So a step that fails leaves the state as it was, and a snapshot or a draft needs no copy.
"""

import contextlib
import hashlib
import itertools
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ..pool import PagePool
from .base import MixerSpec, StateSpec

DIGEST_BYTES = 16
LENGTHS = "snapshots.lengths"  # in a saved cache
DIGESTS = "snapshots.digests"


class Prefix(NamedTuple):
    length: int
    digest: bytes  # of its `sharing.page_keys`


def saved_mixers(tensors: dict[str, Tensor]) -> list[MixerSpec]:
    """Those whose snapshots these are, as far as their shapes tell."""
    mixers: list[MixerSpec] = []
    while f"snapshots.{len(mixers)}.0" in tensors:
        names = itertools.takewhile(tensors.__contains__, (f"snapshots.{len(mixers)}.{n}" for n in itertools.count()))
        states = tuple(StateSpec("", tuple(tensors[name].shape[1:]), tensors[name].dtype) for name in names)
        mixers.append(MixerSpec(states, may_pad=False))
    return mixers


class StateSlots:
    def __init__(self, mixers: list[MixerSpec], device: torch.device) -> None:
        """Each tensor has one slot more than the capacity. Slot -1 is that one, which rows of padding use."""
        self.slot_bytes = sum(mixer.slot_bytes for mixer in mixers)
        self.capacity = 0
        self.pool = PagePool()
        self.snapshots: dict[Prefix, int] = {}  # true after an interrupt at any line. `recount` rebuilds the rest
        self._prefixes: dict[int, Prefix] = {}
        self.tensors: list[list[Tensor]] = [
            [torch.empty(0, *state.shape, dtype=state.dtype, device=device) for state in mixer.states]
            for mixer in mixers
        ]

    @property
    def device_bytes(self) -> int:
        return self.capacity * self.slot_bytes

    def resize(self, capacity: int) -> None:
        """One tensor at a time. If that runs out of memory, the capacity stays as it was."""
        try:
            self._resize(capacity)
        except torch.OutOfMemoryError:
            with contextlib.suppress(torch.OutOfMemoryError):
                self._resize(self.capacity)
            raise

    def forget(self) -> None:
        self.snapshots = {}
        self.recount()

    def recount(self) -> None:
        """Drops the references of all requests."""
        self._prefixes = {slot: prefix for prefix, slot in self.snapshots.items()}
        idle = [slot for slot in self.pool.cached if slot in self._prefixes]
        self.pool = PagePool(self.capacity, [*idle, *self._prefixes])

    def take(self) -> int:
        slot = self.pool.take()
        if slot in self._prefixes:
            del self.snapshots[self._prefixes.pop(slot)]
        return slot

    def drop(self, slot: int) -> None:
        self.pool.drop(slot, is_indexed=slot in self._prefixes)

    def publish(self, keys: np.ndarray, slot: int) -> None:
        """The slot holds the state after these tokens."""
        prefix = Prefix(len(keys), hashlib.blake2b(keys.tobytes(), digest_size=DIGEST_BYTES).digest())
        if prefix not in self.snapshots and slot not in self._prefixes:
            self._prefixes[slot] = prefix
            self.snapshots[prefix] = slot

    def matches(self, keys: np.ndarray) -> dict[int, int]:
        """The slots of all snapshots that these tokens begin with, by their lengths."""
        found = {}
        hasher = hashlib.blake2b(digest_size=DIGEST_BYTES)
        start = 0
        for length in sorted({prefix.length for prefix in self.snapshots if prefix.length <= len(keys)}):
            hasher.update(keys[start:length].tobytes())
            start = length
            slot = self.snapshots.get(Prefix(length, hasher.digest()))
            if slot is not None:
                found[length] = slot
        return found

    def export(self, most_bytes: int | None = None) -> dict[str, Tensor]:
        """The snapshots, on the CPU. Past `most_bytes`, the least recently used are left out."""
        slots = list(self.pool.cached)
        if most_bytes is not None:
            slots = slots[max(len(slots) - most_bytes // self.slot_bytes, 0) :]
        prefixes = [self._prefixes[slot] for slot in slots]
        digests = np.frombuffer(b"".join(prefix.digest for prefix in prefixes), np.uint8)
        tensors = {
            LENGTHS: torch.tensor([prefix.length for prefix in prefixes], dtype=torch.int64, device="cpu"),
            DIGESTS: torch.from_numpy(digests.reshape(-1, DIGEST_BYTES).copy()),
        }
        for mixer, states in enumerate(self.tensors):
            for number, state in enumerate(states):
                tensors[f"snapshots.{mixer}.{number}"] = state[slots].cpu()
        return tensors

    def restore(self, tensors: dict[str, Tensor]) -> None:
        """Into empty slots."""
        lengths = tensors[LENGTHS].tolist()
        self.resize(len(lengths))
        for mixer, states in enumerate(self.tensors):
            for number, state in enumerate(states):
                state[: len(lengths)] = tensors[f"snapshots.{mixer}.{number}"]
        for slot, (length, digest) in enumerate(zip(lengths, tensors[DIGESTS], strict=True)):
            self.snapshots[Prefix(length, digest.numpy().tobytes())] = slot
        self.recount()

    def _resize(self, capacity: int) -> None:
        self.capacity = min(self.capacity, capacity)
        size = capacity + 1 if capacity else 0
        for states in self.tensors:
            for number, old in enumerate(states):
                if len(old) != size:
                    new = old.new_empty(size, *old.shape[1:])
                    new[: self.capacity] = old[: self.capacity]
                    new[capacity:] = 0
                    states[number] = new
        self.capacity = capacity
