"""Presses that apply another press's score in their own way."""

from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor
from torch.nn import Module

from .._models import private
from .._runtime import checks as check
from ..compress import compress_kv
from . import _scoring
from ._base import BasePress, Budgets, Kwargs, Wrapper, as_press
from ._layers import Inputs, Memory, adopt, compress_layer
from ._observed import KEYWORD
from ._scene import Kept, Scene, per_token, with_call
from ._scoring import Needs, Scorer


class Tokens(NamedTuple):
    """Some tokens of each KV head. The tensors are `[B, Hkv, n, dim]`."""

    keys: Tensor
    values: Tensor
    states: Tensor  # the head's own slice of the hidden states
    places: Tensor  # [B, Hkv, n, 1]

    def between(self, first: int, end: int) -> "Tokens":
        return Tokens(*(part[:, :, first:end] for part in self))

    def followed_by(self, other: "Tokens") -> "Tokens":
        return Tokens(*(torch.cat(parts, 2) for parts in zip(self, other, strict=True)))

    def best(self, scores: Tensor, count: int) -> "Tokens":
        kept = compress_kv(self.keys.transpose(1, 2), self.values.transpose(1, 2), scores, count)
        states, places = (part.take_along_dim(kept.positions[..., None].long(), 2) for part in self[2:])
        return Tokens(kept.k.transpose(1, 2), kept.v.transpose(1, 2), states, places)


@dataclass
class BlockPress(Wrapper):
    """Reads the tokens in blocks: each block competes with the survivors so far, and only those are scored.

    If the scorer `is_tokenwise`, the same tokens survive one round among all, so that is what it does.
    """

    block_size: int = 128

    def __post_init__(self) -> None:
        super().__post_init__()
        self.block_size = check.integer("block_size", self.block_size, minimum=1)

    def _keep(self, scene: Scene) -> Kept:
        if getattr(self.press, "is_tokenwise", False):
            return _scoring.keep_best(self.press, scene)
        kept = _scoring.kept_count(self.press, scene.tokens)
        places = Kept.of(scene).places
        assert places is not None
        prompt = Tokens(scene.keys, scene.values, _states_by_head(self.press, scene), places[..., None])
        survivors = prompt.between(0, kept)
        for first in range(kept, scene.tokens, self.block_size):
            end = first + self.block_size
            rivals = survivors.followed_by(prompt.between(first, end))
            mixed_states = rivals.states.transpose(1, 2).flatten(2)
            kwargs = _without_last_queries(max(scene.tokens - end, 0), scene.kwargs)
            own = Scene(scene.module, mixed_states, rivals.keys, rivals.values, None, kwargs)
            survivors = rivals.best(_scoring.scores_of(self.press, own), kept)
        return Kept(survivors.keys.contiguous(), survivors.values.contiguous(), survivors.places[..., 0])


def _states_by_head(scorer: Scorer, scene: Scene) -> Tensor:
    """Each head carries its own slice of the hidden states, so a row of them may mix tokens."""
    heads = scene.keys.shape[1]
    reads_states = KEYWORD not in scene.kwargs or _scoring.needs_of(scorer) is Needs.INPUTS
    if scene.hidden_states is None or not reads_states:
        return scene.keys[..., :0]
    if scene.hidden_states.shape[1] != scene.tokens or scene.hidden_states.shape[2] % heads:
        raise NotImplementedError("BlockPress needs hidden states for all tokens, and cuts them evenly among heads")
    return scene.hidden_states.unflatten(2, (heads, -1)).transpose(1, 2)


def _without_last_queries(count: int, kwargs: Kwargs) -> Kwargs:
    """A block is scored by the queries that have been read so far. The mask is for other keys than the survivors."""
    call = kwargs.get(KEYWORD)
    if call is None:
        return kwargs
    end = call.queries.shape[2] - count
    return with_call(kwargs, call._replace(queries=call.queries[:, :, :end], mask_rows=None))


@dataclass
class DecodingPress(BasePress):
    """Leaves the prompt whole, then cuts the cache to `target_size` tokens every `compression_interval` forward calls.

    The scorer sees the last `hidden_states_buffer_size` hidden states since the previous cut. Its ratio is not used.
    """

    _UNEVEN_HEADS: ClassVar[str] = (
        "DecodingPress cannot cut heads that differ in length. Use hf.CompressedCache with a budget, which takes "
        "AdaKVPress"
    )

    base_press: Scorer
    compression_interval: int = 512
    target_size: int = 2048
    hidden_states_buffer_size: int = 256

    def __post_init__(self) -> None:
        if isinstance(self.base_press, BasePress) and self.base_press._budgets is Budgets.BY_HEAD:
            raise NotImplementedError(self._UNEVEN_HEADS)
        _scoring.check_scorer("base_press", self.base_press)
        as_press("base_press", self.base_press)
        self.compression_interval = check.integer("compression_interval", self.compression_interval, minimum=1)
        self.target_size = check.integer("target_size", self.target_size, minimum=1)
        self.hidden_states_buffer_size = check.integer(
            "hidden_states_buffer_size", self.hidden_states_buffer_size, minimum=0
        )

    def post_init_from_model(self, model: Module) -> None:
        _scoring.start(self.base_press, model)

    def reset(self) -> None:
        """Does nothing, since each block starts afresh."""

    @property
    def _decodes(self) -> bool:
        return True

    def _keep(self, scene: Scene) -> Kept:
        if scene.tokens <= self.target_size:
            return Kept.of(scene)
        with _scoring.at_ratio(self.base_press, _scoring.ratio_that_keeps(self.target_size, scene.tokens)):
            return as_press("base_press", self.base_press)._apply(scene)

    def _after_attention(self, module: Module, layer: Any, inputs: Inputs, is_prompt: bool, block: int) -> None:
        if is_prompt:
            return
        if inputs.real is not None and inputs.real.dim() == 3:
            raise NotImplementedError(self._UNEVEN_HEADS)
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
        is_uneven = bool(as_press("base_press", self.base_press)._budgets)
        compress_layer(self._apply, module, layer, recent_inputs, is_uneven)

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
