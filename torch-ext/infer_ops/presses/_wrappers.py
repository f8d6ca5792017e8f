"""Presses that apply another press's score in their own way."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import Module

from .._models import private
from .._runtime import checks as check
from ..compress import compress_kv
from ._base import BasePress, Kwargs, ScorerPress
from ._layers import Inputs, Memory, adopt, compress_layer, per_token, with_call
from ._observed import KEYWORD


class Tokens(NamedTuple):
    """Some tokens of each KV head. The tensors are `[B, Hkv, n, dim]`."""

    keys: Tensor
    values: Tensor
    states: Tensor  # the head's own slice of the hidden states

    def between(self, first: int, end: int) -> "Tokens":
        return Tokens(self.keys[:, :, first:end], self.values[:, :, first:end], self.states[:, :, first:end])

    def followed_by(self, other: "Tokens") -> "Tokens":
        keys = torch.cat([self.keys, other.keys], 2)
        values = torch.cat([self.values, other.values], 2)
        states = torch.cat([self.states, other.states], 2)
        return Tokens(keys, values, states)

    def best(self, scores: Tensor, count: int) -> "Tokens":
        kept = compress_kv(self.keys.transpose(1, 2), self.values.transpose(1, 2), scores, count)
        states = self.states.take_along_dim(kept.positions[..., None].long(), 2)
        return Tokens(kept.k.transpose(1, 2), kept.v.transpose(1, 2), states)


@dataclass
class BlockPress(BasePress):
    """Reads the tokens in blocks: each block competes with the survivors so far, and only those are scored."""

    press: ScorerPress
    block_size: int = 128

    def __post_init__(self) -> None:
        if not isinstance(self.press, ScorerPress):
            raise TypeError(f"press must be a ScorerPress, got {type(self.press).__name__}")
        self.block_size = check.integer("block_size", self.block_size, minimum=1)

    @property
    def compression_ratio(self) -> float:
        return self.press.compression_ratio

    @compression_ratio.setter
    def compression_ratio(self, value: float) -> None:
        self.press.compression_ratio = value

    def post_init_from_model(self, model: Module) -> None:
        self.press.post_init_from_model(model)

    def compress(
        self, module: Module, hidden_states: Tensor, keys: Tensor, values: Tensor, attentions: Any, kwargs: Kwargs
    ) -> tuple[Tensor, Tensor]:
        _, heads, tokens, _ = keys.shape
        kept = self.press._kept(tokens)
        if hidden_states.shape[1] != tokens or hidden_states.shape[2] % heads:
            raise NotImplementedError("BlockPress needs hidden states for all tokens, and cuts them evenly among heads")
        # Each head carries its own slice of the hidden states, so a row of them may mix tokens.
        states = hidden_states.unflatten(2, (heads, -1)).transpose(1, 2)
        prompt = Tokens(keys, values, states)
        survivors = prompt.between(0, kept)
        for first in range(kept, tokens, self.block_size):
            end = first + self.block_size
            rivals = survivors.followed_by(prompt.between(first, end))
            mixed_states = rivals.states.transpose(1, 2).flatten(2)
            scores = self.press._scores(module, mixed_states, rivals.keys, rivals.values, None, _up_to(end, kwargs))
            survivors = rivals.best(scores, kept)
        return survivors.keys.contiguous(), survivors.values.contiguous()


def _up_to(end: int, kwargs: Kwargs) -> Kwargs:
    """A block is scored by the queries that have been read so far. The mask is for other keys than the survivors."""
    call = kwargs.get(KEYWORD)
    if call is None:
        return kwargs
    return with_call(kwargs, call._replace(queries=call.queries[:, :, :end], mask_rows=None))


@dataclass
class DecodingPress(BasePress):
    """Leaves the prompt whole, then cuts the cache to `target_size` tokens every `compression_interval` forward calls.

    The scorer sees the last `hidden_states_buffer_size` hidden states since the previous cut. Its ratio is not used.
    """

    base_press: ScorerPress
    compression_interval: int = 512
    target_size: int = 2048
    hidden_states_buffer_size: int = 256

    def __post_init__(self) -> None:
        if not isinstance(self.base_press, ScorerPress):
            raise TypeError(f"base_press must be a ScorerPress, got {type(self.base_press).__name__}")
        self.compression_interval = check.integer("compression_interval", self.compression_interval, minimum=1)
        self.target_size = check.integer("target_size", self.target_size, minimum=1)
        self.hidden_states_buffer_size = check.integer(
            "hidden_states_buffer_size", self.hidden_states_buffer_size, minimum=0
        )

    def post_init_from_model(self, model: Module) -> None:
        self.base_press.post_init_from_model(model)

    def compress(
        self, module: Module, hidden_states: Tensor, keys: Tensor, values: Tensor, attentions: Any, kwargs: Kwargs
    ) -> tuple[Tensor, Tensor]:
        if keys.shape[2] <= self.target_size:
            return keys, values
        ratio = self.base_press.compression_ratio
        self.base_press.compression_ratio = 1 - (self.target_size + 0.5) / keys.shape[2]  # safe from rounding down
        try:
            return self.base_press.compress(module, hidden_states, keys, values, attentions, kwargs)
        finally:
            self.base_press.compression_ratio = ratio

    def _after_attention(self, module: Module, layer: Any, inputs: Inputs, is_prompt: bool, block: int) -> None:
        if is_prompt:
            return
        adopt(layer)
        memory = layer.memory
        if memory is not None and memory.block != block:
            memory = None
        layer.memory = None
        calls = 1
        if memory is not None:
            calls += memory.calls
        recent = self._extend(memory, _by_token(inputs))
        if calls < self.compression_interval and inputs.hidden_states.shape[1] < self.target_size:
            layer.memory = Memory(block, calls, recent)
            return

        hidden_states = recent["hidden_states"]
        kwargs: Kwargs = inputs.kwargs | {"hidden_states": hidden_states, "position_embeddings": recent.get("rotation")}
        back = torch.arange(1 - hidden_states.shape[1], 1, device=hidden_states.device)
        kwargs["position_ids"] = kwargs["position_ids"][..., -1:] + back
        if KEYWORD in kwargs:
            call = kwargs[KEYWORD]._replace(queries=recent["queries"].transpose(1, 2), mask_rows=None)
            kwargs = with_call(kwargs, call)
        recent_inputs = Inputs(hidden_states, None, kwargs, inputs.real, recent["real"])
        compress_layer(self.compress, module, layer, recent_inputs)

    def _extend(self, memory: Memory | None, latest: dict[str, Any]) -> dict[str, Any]:
        size = max(self.hidden_states_buffer_size, 1)

        def start(new: Tensor) -> Tensor:
            return new[:, -size:].clone()

        def append(old: Tensor, new: Tensor) -> Tensor:
            joined = torch.cat([old, new[:, -size:]], 1)
            return joined[:, -size:]

        if memory is None:
            return private.tree_map(start, latest)
        return private.tree_map(append, memory.inputs, latest)


def _by_token(inputs: Inputs) -> dict[str, Any]:
    """What a scorer may need of this call, each as `[B, T, ...]`."""
    hidden_states = inputs.hidden_states
    real = inputs.real_inputs
    if real is None:
        real = hidden_states.new_ones(hidden_states.shape[:2], dtype=torch.bool)
    latest = {"hidden_states": hidden_states, "real": real.to(hidden_states.device)}

    rotation = inputs.kwargs.get("position_embeddings")
    rotation = per_token(lambda part: part.expand(len(hidden_states), *part.shape[1:]), rotation, hidden_states)
    if rotation is not None:
        latest["rotation"] = rotation
    if KEYWORD in inputs.kwargs:
        latest["queries"] = inputs.kwargs[KEYWORD].queries.transpose(1, 2)
    return latest
