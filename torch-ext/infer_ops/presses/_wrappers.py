"""Presses that apply another press's score in their own way."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module

from .._runtime import checks as check
from ..compress import compress_kv
from ._base import BasePress, Kwargs, ScorerPress
from ._layers import Inputs, Memory, adopt, compress_layer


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
        k, v, h = (x[:, :, :kept] for x in (keys, values, states))
        for first in range(kept, tokens, self.block_size):
            k, v, h = (
                torch.cat([survivors, x[:, :, first : first + self.block_size]], 2)
                for survivors, x in ((k, keys), (v, values), (h, states))
            )
            scores = self.press._scores(module, h.transpose(1, 2).flatten(2), k, v, None, kwargs)
            result = compress_kv(k.transpose(1, 2), v.transpose(1, 2), scores, kept)
            k, v = result.k.transpose(1, 2), result.v.transpose(1, 2)
            h = h.take_along_dim(result.positions[..., None].long(), 2)
        return k.contiguous(), v.contiguous()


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
        batch, tokens = inputs.hidden_states.shape[:2]
        real = inputs.hidden_states.new_ones(batch, tokens, dtype=torch.bool)
        real = real if inputs.real_inputs is None else inputs.real_inputs.to(real.device)
        rotation = inputs.kwargs.get("position_embeddings") or ()
        latest = [x.expand(batch, *x.shape[1:]) for x in (inputs.hidden_states, real, *rotation)]
        memory, layer.memory = adopt(layer).memory, None
        _, calls, earlier = memory if memory and memory.block == block else (block, 0, [x[:, :0] for x in latest])
        size = max(self.hidden_states_buffer_size, 1)
        buffer = [torch.cat([old, new[:, -size:]], 1)[:, -size:] for old, new in zip(earlier, latest, strict=True)]
        if calls + 1 < self.compression_interval and tokens < self.target_size:
            layer.memory = Memory(block, calls + 1, buffer)
            return
        hidden_states, real, *rotation = buffer
        kwargs: Any = dict(inputs.kwargs, hidden_states=hidden_states, position_embeddings=tuple(rotation) or None)
        if kwargs.get("position_ids") is not None:
            back = torch.arange(1 - real.shape[1], 1, device=real.device)
            kwargs["position_ids"] = kwargs["position_ids"][..., -1:] + back
        compress_layer(self.compress, module, layer, Inputs(hidden_states, None, kwargs, inputs.real, real))
