"""What is stored of one padded batch, whose rows all have the same length. Its layers decide where the tokens go.

A forward pass counts only once `commit` has set the new length. Whatever the layers hold beyond that length, as after
an exception, is taken back before they are next used.
"""

import sys
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from ..._kv.formats import KVFormat, Scales
from ..._runtime import checks as check
from ..._runtime.gradients import refuse_gradients
from .base import Scoring
from .parts import Part
from .visibility import Visibility

States = list[list[Tensor]]  # for each mixer, each of its states as `[B, ...]`


class Pass(NamedTuple):
    """What one layer is given in a forward pass. The tensors are `[B, T, heads, dim]`."""

    q: Tensor
    k: Tensor
    v: Tensor
    past: int  # the tokens before these
    visibility: Visibility
    scoring: Scoring
    module: Any
    is_latent: bool = False  # the values are the first columns of the keys

    @property
    def stored_v(self) -> Tensor:
        return self.v[..., :0] if self.is_latent else self.v


class Frozen(NamedTuple):
    """A layer's tokens, for as long as it takes no more. See `decoding`."""

    parts: list[Part]
    k: Tensor  # [B, n, Hkv, D]: the tokens after those. New ones are to be held like them
    v: Tensor
    scales: Scales = Scales()
    most_tokens: int = 0  # that `k` may have at other times
    queries: Tensor | None = None  # `[B, any, H, D]`, if it needs those of the new tokens


class BatchLayer(ABC):
    window: int | None = None
    reads_prompt_whole = False  # its first pass must not be a mere chunk

    @property
    @abstractmethod
    def device_bytes(self) -> int: ...

    @property
    @abstractmethod
    def template(self) -> Tensor | None:
        """A tensor `[B, any, Hkv, D]` like the keys that it has been given, or None while it is empty."""

    @property
    @abstractmethod
    def shortest(self) -> int:
        """The fewest tokens that `go_back_to` can leave, apart from undoing the current pass."""

    @property
    def page_size(self) -> int:
        """After going back to a multiple of this, it is as if it had never held more."""
        return 1

    @property
    def takes_latents(self) -> bool:
        return False

    @property
    def room(self) -> int:
        """How many tokens may follow before those that it holds must change."""
        return sys.maxsize

    @abstractmethod
    def look(self, inputs: Pass) -> Tensor:
        """The attention of the new tokens, which are not stored."""

    @abstractmethod
    def add(self, inputs: Pass) -> None:
        """Stores the new tokens."""

    def attend(self, inputs: Pass) -> Tensor:
        out = self.look(inputs)
        self.add(inputs)
        return out

    @abstractmethod
    def freeze(self, tokens: int, padding: Visibility) -> Frozen:
        """It holds so many `tokens`, of which `padding` has the `kv_starts` or the `mask`, if any."""

    @abstractmethod
    def go_back_to(self, tokens: int) -> None:
        """Makes `tokens` its final length. It may be interrupted, and called again."""

    @abstractmethod
    def select_rows(self, rows: Tensor) -> None: ...

    @abstractmethod
    def export(self) -> dict[str, Tensor]:
        """Everything that `restore` needs, in tensors no larger than their contents."""

    @abstractmethod
    def restore(self, tensors: dict[str, Tensor], tokens: int, device: torch.device) -> None: ...

    @abstractmethod
    def clear(self) -> None: ...


class BatchStore:
    def __init__(self, layers: list[BatchLayer]) -> None:
        self.layers = layers
        self.tokens = 0
        self.text: np.ndarray | None = None  # [B, at least `tokens`] keys of the tokens, where the engine fed them
        self._states: dict[int, States] = {}  # a hybrid's, after so many tokens
        self._is_settled = True

    @property
    def device_bytes(self) -> int:
        self.settle()
        state_bytes = sum(state.nbytes for own in self.states for state in own)
        return sum(layer.device_bytes for layer in self.layers) + state_bytes

    @property
    def states(self) -> States:
        return self._states.get(self.tokens, [])

    @property
    def shortest(self) -> int:
        """The fewest tokens that `commit` can leave, other than none."""
        self.settle()
        return self.tokens if self.states else max(layer.shortest for layer in self.layers)

    def settle(self) -> None:
        if self._is_settled:
            return
        with torch.inference_mode():
            for layer in self.layers:
                if self.tokens == 0:
                    layer.clear()
                else:
                    layer.go_back_to(self.tokens)
        self._states = {self.tokens: self.states}
        self._is_settled = True

    def commit(self, tokens: int, states: States | None = None) -> None:
        self._is_settled = False
        if states is not None:
            self._states[tokens] = states
        self.tokens = tokens
        self.settle()

    def first_key(self, layer: int) -> int:
        """The first token that a layer's next queries can see. Masks for that layer start there."""
        window = self.layers[layer].window
        return 0 if window is None else max(self.tokens - window + 1, 0)

    def attend(self, index: int, inputs: Pass, method: Callable[[Pass], Tensor] | None = None) -> Tensor:
        """Calls a layer's `attend`, or another `method` of it."""
        with torch.inference_mode():  # which alone may write to tensors that were made both in and outside it
            out = (method or self.layers[index].attend)(self._conformed(index, inputs))
        out = out.to(inputs.q.dtype, copy=not torch.is_inference_mode_enabled())
        refuse_gradients([out], [inputs.q])
        return out

    def add(self, index: int, inputs: Pass) -> None:
        with torch.inference_mode():
            self.layers[index].add(self._conformed(index, inputs))

    def select_rows(self, indices: Any) -> None:
        self.settle()
        template = self.layers[0].template
        if template is None:
            return
        rows = torch.arange(len(template), device="cpu")[torch.as_tensor(indices, device="cpu")]
        if self.text is not None:
            self.text = self.text[rows.numpy()]
        self._states = {self.tokens: [[state[rows] for state in own] for own in self.states]}
        with torch.inference_mode():
            for layer in self.layers:
                layer.select_rows(rows)

    def export(self) -> dict[str, Tensor]:
        self.settle()
        if self.tokens == 0:
            return {}
        tensors = {}
        if self.text is not None:
            tensors["text"] = torch.from_numpy(self.text[:, : self.tokens].copy())
        for index, layer in enumerate(self.layers):
            tensors |= {f"{index}.{name}": tensor for name, tensor in layer.export().items()}
        for mixer, own in enumerate(self.states):
            tensors |= {f"states.{mixer}.{number}": state for number, state in enumerate(own)}
        return tensors

    def restore(self, tensors: dict[str, Tensor], tokens: int, device: torch.device) -> None:
        self.commit(0)
        if tokens == 0:
            return
        self._is_settled = False
        with torch.inference_mode():
            for index, layer in enumerate(self.layers):
                layer.restore(_under(f"{index}.", tensors), tokens, device)
        states: States = []
        while own := _under(f"states.{len(states)}.", tensors):
            states.append([own[str(number)].to(device) for number in range(len(own))])
        self.text = tensors["text"].numpy() if "text" in tensors else None
        self.commit(tokens, states)

    def move_to(self, device: torch.device) -> None:
        """A loaded cache is on the CPU until it meets its model."""
        self.settle()
        template = self.layers[0].template
        if template is not None and template.device != device:
            self.restore(self.export(), self.tokens, device)

    def _conformed(self, index: int, inputs: Pass) -> Pass:
        """The inputs in the layer's dtype. From here on, the layer may hold more than has been committed."""
        q, k, v = inputs[:3]
        dtype = k.dtype
        template = self.layers[index].template
        if template is not None:
            rows, _, kv_heads, dim = template.shape
            expected = rows, k.shape[1], kv_heads, dim
            check.shape("the new keys", k, expected, "the rows and heads that the cache holds")
            dtype = template.dtype
        k = check.unit_stride(_detached(k, dtype))
        v = k[..., : v.shape[3]] if inputs.is_latent else check.unit_stride(_detached(v, dtype))
        self._is_settled = False
        return Pass(_detached(q, dtype), k, v, *inputs[3:])


def export_scales(kv_format: KVFormat, scales: Scales, dtype: torch.dtype) -> dict[str, Tensor]:
    """What a layer's scaled numbers need beside them in a file. `dtype` is the model's."""
    if not kv_format.has_scales:
        return {}
    return {
        "scales": torch.tensor(scales, dtype=torch.float32, device="cpu"),
        "dtype": torch.empty(0, dtype=dtype, device="cpu"),
    }


def saved_scales(tensors: dict[str, Tensor]) -> Scales:
    return Scales(*tensors["scales"].tolist()) if "scales" in tensors else Scales()


def saved_dtype(tensors: dict[str, Tensor]) -> torch.dtype:
    return tensors.get("dtype", tensors["k"]).dtype


def _detached(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    if tensor.requires_grad:
        tensor = tensor.detach()
    return check.as_dtype(tensor, dtype)


def _under(prefix: str, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    return {name.removeprefix(prefix): value for name, value in tensors.items() if name.startswith(prefix)}
