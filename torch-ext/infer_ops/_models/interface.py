"""The attention and mask functions that a model's view calls. They hand each layer over to the current pass."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from contextvars import ContextVar
from typing import Any, NoReturn, Protocol

import torch
from torch import Tensor
from torch.nn import Module

from .._engine.step import Step
from .._engine.stores.base import Destination, Scoring, StatePools, Store
from .._engine.stores.latent import Expansion
from ..kv_cache import write_kv
from .attention_call import model_type, scoring_of
from .errors import refuse
from .patterns import Pattern, recognise

NAME = "infer_ops_generate"


class WindowMask:
    """Takes the place of a causal mask, since some models tell their attention of a sliding window in no other way."""

    ndim = 4

    def __init__(self, window: int | None, shape: tuple[int, ...], is_chunked: bool = False) -> None:
        self.window = window
        self.is_chunked = is_chunked  # the window is the length of a chunk
        self.shape = shape  # transformers reads it where a model passes its mask on to an inner one

    def to(self, *_: Any, **__: Any) -> "WindowMask":
        return self

    def __getitem__(self, index: Any) -> "WindowMask":
        """Gemma 4 takes the rows of the queries whose logits it keeps. The view keeps all, or gives their indices."""
        if index != (slice(None), slice(None), slice(0, None), slice(None)):
            _refuse_edit()
        return self

    def __getattr__(self, name: str) -> NoReturn:
        if name.startswith("_"):
            raise AttributeError(name)
        _refuse_edit()

    @classmethod
    def __torch_function__(cls, *_: Any, **__: Any) -> NoReturn:
        _refuse_edit()


def _refuse_edit() -> NoReturn:
    refuse("models that compute with their attention mask")


class Mixing(Protocol):
    """What a pass needs of a `mixers.Mixer`."""

    index: int

    def run(self, x: Tensor, states: list[Tensor] | None, real: Tensor | None) -> tuple[list[Tensor], list[Tensor]]: ...

    def examine(self, index: int, x: Tensor) -> None: ...


class Expanding(Protocol):
    """What a pass needs of a `latent.Expander`."""

    expansion: Expansion | None

    def run(self, latents: Tensor, rotated: Tensor) -> tuple[Tensor, Tensor]: ...

    def examine(self, keys: Tensor, k: Tensor, v: Tensor) -> None: ...


class Pass(ABC):
    """One forward pass. Layers are numbered in the order in which they attend."""

    reads_blocks = False  # whether it can meet blocks of image tokens in a mask

    def __init__(self) -> None:
        self.layers = 0

    @abstractmethod
    def attend(self, module: Module, q: Tensor, k: Tensor, v: Tensor, mask: Any, arguments: dict[str, Any]) -> Tensor:
        """From `[B, heads, T, dim]` to `[B, T, heads, dim]`."""

    def mix(self, mixer: Mixing, x: Tensor) -> list[Tensor]:
        """The outputs of a recurrent block. Without a store, each row is a text of its own."""
        outputs, _ = mixer.run(x, None, None)
        return outputs

    def state_pools(self, mixer: Mixing) -> StatePools | None:
        """See `Store.state_pools`."""
        return None

    def expand(self, expander: Expanding, latents: Tensor, rotated: Tensor) -> tuple[Tensor, Tensor]:
        """What a layer of latent attention then passes to `attend` as its keys and values."""
        return expander.run(latents, rotated)

    def note_mask(self, pattern: Pattern) -> None:
        """The model has asked for this mask."""
        return None


class StorePass(Pass):
    def __init__(self, step: Step, store: Store) -> None:
        super().__init__()
        self.step = step
        self.store = store
        self._expansion: Expansion | None = None  # of the layer that is about to attend

    def expand(self, expander: Expanding, latents: Tensor, rotated: Tensor) -> tuple[Tensor, Tensor]:
        if not self.store.keeps_latents(self.layers):
            return expander.run(latents, rotated)
        self._expansion = expander.expansion
        return torch.cat([latents, rotated], 3), latents

    def attend(self, module: Module, q: Tensor, k: Tensor, v: Tensor, mask: Any, arguments: dict[str, Any]) -> Tensor:
        if self._expansion is not None:
            return self._attend_to_latents(module, q.transpose(1, 2), k.transpose(1, 2), scoring_of(arguments))
        # Under autocast, rotary embedding leaves the queries and keys in fp32.
        q = q.transpose(1, 2).to(v.dtype)
        k = k.transpose(1, 2).to(v.dtype)
        v = v.transpose(1, 2)
        destination = self.destination()
        if destination is not None:
            write_kv(k, v, *destination)
        return self.attend_to_written(module, q, k, v, scoring_of(arguments))

    def mix(self, mixer: Mixing, x: Tensor) -> list[Tensor]:
        return self.store.mix(mixer.index, x, self.step, mixer.run)

    def state_pools(self, mixer: Mixing) -> StatePools | None:
        return self.store.state_pools(mixer.index, self.step)

    def destination(self) -> Destination | None:
        return self.store.destination(self.layers, self.step)

    def attend_to_written(self, module: Module, q: Tensor, k: Tensor, v: Tensor, scoring: Scoring) -> Tensor:
        """Takes `[B, T, heads, dim]`, once the keys and values are at their `destination`."""
        out = self.store.attend(self.layers, q, k, v, self.step, scoring, module)
        self.layers += 1
        return out

    def _attend_to_latents(self, module: Module, q: Tensor, keys: Tensor, scoring: Scoring) -> Tensor:
        assert self._expansion is not None
        if scoring.scale is None:
            scoring = scoring._replace(scale=q.shape[3] ** -0.5)
        out = self.store.attend_to_latents(self.layers, q, keys, self.step, scoring, self._expansion, module)
        self._expansion = None
        self.layers += 1
        return out


current: ContextVar[Pass] = ContextVar(NAME)  # not every model hands its keywords down to attention


def register() -> None:
    from transformers import AttentionInterface, AttentionMaskInterface

    AttentionInterface.register(NAME, _attend)
    AttentionMaskInterface.register(NAME, _describe_mask)


def _attend(
    module: Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Any,
    dropout: float | None = None,  # importing kvpress wraps this function in one that passes it by position
    **arguments: Any,
) -> tuple[Tensor, None]:
    if dropout is not None:
        arguments["dropout"] = dropout
    return current.get().attend(module, query, key, value, attention_mask, arguments), None


def _describe_mask(
    *, mask_function: Callable[..., Any], attention_mask: Any = None, **options: Any
) -> WindowMask | None:
    if isinstance(attention_mask, WindowMask):
        return attention_mask
    # The probe has shown that text makes no blocks of image tokens, and a step's plan has those of its images.
    pattern = recognise(mask_function, options, is_text=isinstance(current.get(), StorePass))
    if pattern == Pattern(causal=False) and attention_mask is None:
        return None  # BART's decoder asks for a cross-attention mask even where it has no encoder
    has_blocks = pattern is not None and pattern.block_ids is not None and not current.get().reads_blocks
    if pattern is None or not pattern.causal or pattern.sequence_ids is not None or has_blocks:
        kind = getattr(options.get("config"), "model_type", "this model")
        refuse(f"masks other than a causal one and a sliding window, as {kind} has")
    current.get().note_mask(pattern)
    shape = options["batch_size"], 1, options["q_length"], options["kv_length"]
    return WindowMask(pattern.chunk or pattern.window, shape, is_chunked=pattern.chunk is not None)


def window_of(module: Module, mask: Any) -> int | None:
    if not isinstance(mask, WindowMask):
        refuse(f"attention with a mask of its own, or none, as {model_type(module)} has")
    return mask.window
