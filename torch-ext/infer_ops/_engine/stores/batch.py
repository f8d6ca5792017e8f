"""A store for one padded batch, whose rows all have the same length. Its layers decide where the tokens go.

A forward pass counts only once `commit` has set the new length. Whatever the layers hold beyond that length, as after
an exception, is taken back before they are next used.
"""

from abc import ABC, abstractmethod
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from ..._runtime import checks as check
from ..._runtime.gradients import refuse_gradients
from ..step import Step
from .base import Scoring, Store
from .visibility import Visibility


class Pass(NamedTuple):
    """What one layer is given in a forward pass. The tensors are `[B, T, heads, dim]`."""

    q: Tensor
    k: Tensor
    v: Tensor
    past: int  # the tokens before these
    visibility: Visibility
    scoring: Scoring
    module: Any


class BatchLayer(ABC):
    window: int | None = None

    @property
    @abstractmethod
    def device_bytes(self) -> int: ...

    @property
    @abstractmethod
    def template(self) -> Tensor | None:
        """A tensor `[B, any, Hkv, D]` like the keys that it holds, or None while it is empty."""

    @property
    @abstractmethod
    def shortest(self) -> int:
        """The fewest tokens that `go_back_to` can leave, apart from undoing the current pass."""

    @abstractmethod
    def attend(self, inputs: Pass) -> Tensor:
        """Stores the new tokens, and returns their attention."""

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


class BatchStore(Store):
    def __init__(self, layers: list[BatchLayer]) -> None:
        self.layers = layers
        self.tokens = 0
        self.text: np.ndarray | None = None  # [B, at least `tokens`] keys of the tokens, where the engine fed them
        self._is_settled = True
        self._next_layer = 0

    @property
    def device_bytes(self) -> int:
        self.settle()
        return sum(layer.device_bytes for layer in self.layers)

    @property
    def shortest(self) -> int:
        """The fewest tokens that `commit` can leave, other than none."""
        self.settle()
        return max(layer.shortest for layer in self.layers)

    def settle(self) -> None:
        if self._is_settled:
            return
        for layer in self.layers:
            if self.tokens == 0:
                layer.clear()
            else:
                layer.go_back_to(self.tokens)
        self._next_layer = 0
        self._is_settled = True

    def commit(self, tokens: int) -> None:
        self._is_settled = False
        self.tokens = tokens
        self.settle()

    def first_key(self, layer: int) -> int:
        """The first token that a layer's next queries can see. Masks for that layer start there."""
        window = self.layers[layer].window
        return 0 if window is None else max(self.tokens - window + 1, 0)

    def attend(self, layer: int, q: Tensor, k: Tensor, v: Tensor, step: Step, scoring: Scoring, module: Any) -> Tensor:
        """The step has `real [B, keys]` if rows have gaps, or else `kv_starts [B]` if they are padded on the left."""
        first = self.first_key(layer)
        window = self.layers[layer].window
        visibility = Visibility(True, window)
        if "real" in step.tensors:
            visibility = Visibility(True, window, mask=step.tensors["real"][:, None, None, first:] != 0)
        elif "kv_starts" in step.tensors:
            starts = (step.tensors["kv_starts"] - first).clamp_min(0)
            ends = torch.full_like(starts, self.tokens + q.shape[1] - first)
            visibility = Visibility(True, window, starts, (ends - starts).clamp_min(0), kv_ends=ends)
        return self.run_layer(layer, Pass(q, k, v, self.tokens, visibility, scoring, module))

    def run_layer(self, index: int, inputs: Pass) -> Tensor:
        if index == 0:
            self.settle()
            self._follow_device(inputs.k.device)
        elif index != self._next_layer:
            raise NotImplementedError(
                f"this model's layer {index} attends when layer {self._next_layer} should, and the cache needs each "
                "layer to attend once, in order. Use transformers' DynamicCache"
            )
        layer = self.layers[index]
        k = inputs.k.detach()
        template = layer.template
        if template is not None:
            expected = template.shape[0], k.shape[1], *template.shape[2:]
            check.shape("the new keys", k, expected, "the rows and heads that the cache holds")
            k = k.to(template.dtype)
        v = inputs.v.detach().to(k.dtype)

        self._is_settled = False
        with torch.inference_mode():  # which alone may write to tensors that were made both in and outside it
            own = inputs._replace(q=inputs.q.detach().to(k.dtype), k=check.unit_stride(k), v=check.unit_stride(v))
            out = layer.attend(own)
        self._next_layer = index + 1
        out = out.to(inputs.q.dtype, copy=not torch.is_inference_mode_enabled())
        refuse_gradients([out], [inputs.q])
        return out

    def select_rows(self, indices: Any) -> None:
        self.settle()
        template = self.layers[0].template
        if template is None:
            return
        rows = torch.arange(len(template), device="cpu")[torch.as_tensor(indices, device="cpu")]
        if self.text is not None:
            self.text = self.text[rows.numpy()]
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
        return tensors

    def restore(self, tensors: dict[str, Tensor], tokens: int, device: torch.device) -> None:
        self.commit(0)
        if tokens == 0:
            return
        self._is_settled = False
        with torch.inference_mode():
            for index, layer in enumerate(self.layers):
                prefix = f"{index}."
                own = {name.removeprefix(prefix): value for name, value in tensors.items() if name.startswith(prefix)}
                layer.restore(own, tokens, device)
        self.text = tensors["text"].numpy() if "text" in tensors else None
        self.commit(tokens)

    def _follow_device(self, device: torch.device) -> None:
        """A loaded cache is on the CPU until it meets its model."""
        template = self.layers[0].template
        if template is not None and template.device != device:
            self.restore(self.export(), self.tokens, device)
