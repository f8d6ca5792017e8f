"""What the model needs of any store, and what a store needs to know of the model."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import Tensor

from ..._kv.formats import Heads

if TYPE_CHECKING:  # it needs NumPy, which loading the package must not
    from ..step import Step
    from .latent import Expansion


class LayerSpec(NamedTuple):
    """One call that a model makes to attention in each forward pass."""

    kv_heads: int
    k_dim: int
    v_dim: int
    dtype: torch.dtype
    window: int | None = None
    source: int | None = None  # the earlier layer whose keys and values it reads, if it has none of its own
    is_chunked: bool = False  # the text is cut into chunks of `window` tokens, and a query sees only its own
    is_latent: bool = False  # its values are the first columns of its keys, and take no memory: see `latent`

    @property
    def heads(self) -> Heads:
        """As they are stored."""
        return Heads(self.kv_heads, self.k_dim, 0 if self.is_latent else self.v_dim, self.dtype)


class StateSpec(NamedTuple):
    name: str
    shape: tuple[int, ...]  # for one row
    dtype: torch.dtype


class MixerSpec(NamedTuple):
    """A recurrent or convolutional block. What it keeps of earlier tokens has a fixed size."""

    states: tuple[StateSpec, ...]
    may_pad: bool  # padding before the first token leaves its states at zero

    @property
    def slot_bytes(self) -> int:
        return sum(math.prod(state.shape) * state.dtype.itemsize for state in self.states)


# Runs a mixer on `[B, T, hidden]`. It takes the rows' states, which it may overwrite, or None at the start of a text.
# Then it takes a mask `[B, T]` that is False for padding, or None. It returns its outputs `[B, T, ...]` and new states.
Mix = Callable[[Tensor, list[Tensor] | None, Tensor | None], tuple[list[Tensor], list[Tensor]]]


class StatePools(NamedTuple):
    """Where a mixer's states are in a decode step. Rows of padding have slot -1, which may be read and written."""

    tensors: list[Tensor]  # one `[slots, ...]` for each of `MixerSpec.states`
    slots: Tensor  # int32 [rows]: the state before the step, which must be left as it is
    next_slots: Tensor  # int32 [rows, T]: for the state after each token


class Scoring(NamedTuple):
    """How a layer turns products of queries and keys into weights. The fields are arguments of `attention`."""

    scale: float | None = None
    softcap: float | None = None
    sinks: Tensor | None = None


class Destination(NamedTuple):
    """Arguments of `write_kv`."""

    k_cache: Tensor
    v_cache: Tensor
    slots: Tensor


class Store(ABC):
    mixers: Sequence[MixerSpec] = ()
    draft_tokens = 0  # the most that a decode step has for each row

    @property
    @abstractmethod
    def device_bytes(self) -> int:
        """Of the keys and values that it keeps on the model's device."""

    @property
    def needed_bytes(self) -> int:
        """How many of those the current call has needed."""
        return self.device_bytes

    @property
    def addresses(self) -> object | None:
        """An object that lives for as long as its tensors stay where they are. None if no graph may capture it."""
        return None

    def destination(self, layer: int, step: "Step") -> Destination | None:
        """Where the caller must write a layer's new keys and values before `attend`. None if `attend` stores them."""
        return None

    @abstractmethod
    def attend(
        self, layer: int, q: Tensor, k: Tensor, v: Tensor, step: "Step", scoring: Scoring, module: Any
    ) -> Tensor:
        """Takes the step's tokens as `[B, T, heads, dim]`, and returns their attention over all tokens so far."""

    def keeps_latents(self, layer: int) -> bool:
        """Whether this layer is to call `attend_to_latents`."""
        return False

    def attend_to_latents(
        self, layer: int, q: Tensor, keys: Tensor, step: "Step", scoring: Scoring, expansion: "Expansion", module: Any
    ) -> Tensor:
        """As `attend`, and it stores the `keys` itself. `q` and the result are those of the expanded heads."""
        raise NotImplementedError(f"a {type(self).__name__} keeps no latents")

    def state_pools(self, mixer: int, step: "Step") -> StatePools | None:
        """For a caller that updates a mixer's states itself. None if this step must go through `mix`."""
        return None

    def mix(self, mixer: int, x: Tensor, step: "Step", mix: Mix) -> list[Tensor]:
        """Takes the step's hidden states `[B, T, hidden]`, and returns the mixer's outputs after all tokens so far."""
        raise NotImplementedError(f"a {type(self).__name__} keeps no recurrent state")
