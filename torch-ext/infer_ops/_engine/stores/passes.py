"""How the engine's model meets a `BatchStore` while it reads a prompt."""

import dataclasses
from abc import abstractmethod
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..step import Step
from .base import LayerSpec, Mix, MixerSpec, Scoring, Store
from .batch import BatchStore, Pass, States
from .latent import Expansion
from .visibility import Visibility


class BatchAccess(Store):
    """The batch has a layer for each of the model's that makes keys and values of its own."""

    def __init__(self, batch: BatchStore, layers: list[LayerSpec], mixers: Sequence[MixerSpec]) -> None:
        self.batch = batch
        self.layers = layers
        self.mixers = mixers
        makers = [index for index, layer in enumerate(layers) if layer.source is None]
        sources = [index if layer.source is None else layer.source for index, layer in enumerate(layers)]
        self.owners = [makers.index(source) for source in sources]  # the batch's layer for each of the model's

    @property
    def device_bytes(self) -> int:
        return self.batch.device_bytes

    def keeps_latents(self, layer: int) -> bool:
        return self.layers[layer].is_latent and self.batch.layers[self.owners[layer]].takes_latents

    def attend(self, layer: int, q: Tensor, k: Tensor, v: Tensor, step: Step, scoring: Scoring, module: Any) -> Tensor:
        return self._attend(layer, Pass(q, k, v, self.batch.tokens, Visibility(causal=True), scoring, module), step)

    def attend_to_latents(
        self, layer: int, q: Tensor, keys: Tensor, step: Step, scoring: Scoring, expansion: Expansion, module: Any
    ) -> Tensor:
        dtype = self.layers[layer].dtype  # under autocast, rotary embedding leaves the queries and keys in fp32
        keys = keys.to(dtype)
        tensors = expansion.absorb(q.to(dtype)).to(dtype), keys, keys[..., : expansion.rank]
        inputs = Pass(*tensors, self.batch.tokens, Visibility(causal=True), scoring, module, is_latent=True)
        return expansion.values_of(self._attend(layer, inputs, step))

    @abstractmethod
    def _attend(self, layer: int, inputs: Pass, step: Step) -> Tensor:
        """The inputs know nothing of padding and windows yet."""


class PassStore(BatchAccess):
    """A step has `real [B, keys]` if rows have gaps, or else `kv_starts [B]` if they are padded on the left.

    It has ranges of keys `[B, T, 2]` under the names that `ranges` gives them. Here they count the batch's columns.
    """

    def __init__(
        self, batch: BatchStore, layers: list[LayerSpec], mixers: Sequence[MixerSpec], first_columns: np.ndarray
    ) -> None:
        super().__init__(batch, layers, mixers)
        self._first_columns = first_columns
        self._last_readers = {owner: layer for layer, owner in enumerate(self.owners)}
        self._waiting: dict[int, Pass] = {}  # tokens are stored once all the layers that share them have looked
        self._states: dict[int, list[Tensor]] = {}

    def commit(self, tokens: int) -> None:
        states: States = [self._states.pop(mixer) for mixer in range(len(self.mixers))]
        self.batch.commit(tokens, states)

    def mix(self, mixer: int, x: Tensor, step: Step, mix: Mix) -> list[Tensor]:
        """Padding would reach some mixers' states, so a step that has any is read row by row."""
        past = self.batch.tokens
        rows, tokens = x.shape[:2]
        specs = self.mixers[mixer].states
        if past:
            states = [state.clone() for state in self.batch.states[mixer]]
        else:
            states = [x.new_zeros(rows, *spec.shape, dtype=spec.dtype) for spec in specs]
        if self._first_columns.max() <= past:
            outputs, self._states[mixer] = mix(x, states if past else None, None)
            return outputs

        outputs = []
        for row, first in enumerate((self._first_columns - past).tolist()):
            if first >= tokens:
                continue
            place = slice(row, row + 1), slice(max(first, 0), None)
            before = [state[row : row + 1] for state in states] if first < 0 else None
            results, after = mix(x[place], before, None)
            outputs = outputs or [result.new_zeros(rows, tokens, *result.shape[2:]) for result in results]
            for output, result in zip(outputs, results, strict=True):
                output[place] = result
            for state, own in zip(states, after, strict=True):
                state[row] = own[0]
        self._states[mixer] = states
        if not outputs:
            outputs, _ = mix(torch.zeros_like(x), None, None)
        return outputs

    def _attend(self, layer: int, inputs: Pass, step: Step) -> Tensor:
        if layer == 0:
            self.batch.settle()
        owner = self.owners[layer]
        inputs = inputs._replace(visibility=self._visibility(owner, inputs.q.shape[1], step))
        is_last = layer == self._last_readers[owner]
        if self.layers[layer].source is None:
            if is_last:
                return self.batch.attend(owner, inputs)
            self._waiting[owner] = inputs
        out = self.batch.attend(owner, inputs, self.batch.layers[owner].look)
        if is_last:
            self.batch.add(owner, self._waiting.pop(owner))
        return out

    def _visibility(self, owner: int, tokens: int, step: Step) -> Visibility:
        window = self.batch.layers[owner].window
        ranges = step.tensors.get(f"block_ranges{window}", step.tensors.get(f"chunk_ranges{window}"))
        seen = Visibility(True, window) if ranges is None else Visibility(key_ranges=ranges)
        if "real" in step.tensors:
            seen = dataclasses.replace(seen, mask=step.tensors["real"][:, None, None] != 0)
        elif "kv_starts" in step.tensors and ranges is None:
            starts = step.tensors["kv_starts"]
            seen = Visibility(
                True, window, kv_starts=starts, kv_ends=torch.full_like(starts, self.batch.tokens + tokens)
            )
        return seen.from_key(self.batch.first_key(owner))
