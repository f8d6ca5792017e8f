"""A sliding-window layer of a padded batch. It is small, and stays on the model's device in the model's dtype."""

from typing import NamedTuple

import torch
from torch import Tensor

from ..._kv.formats import Scales
from . import parts
from .batch import BatchLayer, Frozen, Pass
from .visibility import Visibility


class Tail(NamedTuple):
    k: Tensor  # [B, n, Hkv, D]: the latest tokens
    v: Tensor
    end: int  # how many tokens there have been

    @property
    def first(self) -> int:
        return self.end - self.k.shape[1]

    @property
    def nbytes(self) -> int:
        return self.k.nbytes + self.v.nbytes

    def between(self, first: int, end: int) -> "Tail":
        """Those of these tokens that it has."""
        own = slice(max(first - self.first, 0), end - self.first)
        return Tail(self.k[:, own], self.v[:, own], end)

    def followed_by(self, k: Tensor, v: Tensor) -> "Tail":
        if self.k.shape[1] == 0:
            return Tail(k, v, self.end + k.shape[1])
        return Tail(torch.cat([self.k, k], 1), torch.cat([self.v, v], 1), self.end + k.shape[1])

    def copy_from(self, first: int) -> "Tail":
        """A copy, so that a long chunk's memory is freed."""
        k, v, end = self.between(first, self.end)
        return Tail(k.clone(), v.clone(), end)

    def of_rows(self, rows: Tensor) -> "Tail":
        return Tail(self.k[rows], self.v[rows], self.end)


class WindowLayer(BatchLayer):
    window: int

    def __init__(self, window: int, spare_tokens: int) -> None:
        """It keeps `spare_tokens` from before the window, so that as many can be taken back."""
        self.window = window
        self._kept = window - 1 + spare_tokens
        self._tail: Tail | None = None
        self._before_pass: Tail | None = None

    @property
    def device_bytes(self) -> int:
        return 0 if self._tail is None else self._tail.nbytes

    @property
    def template(self) -> Tensor | None:
        return None if self._tail is None else self._tail.k

    @property
    def shortest(self) -> int:
        first_held = 0 if self._tail is None else self._tail.first
        return first_held + self.window - 1 if first_held else 0

    def look(self, inputs: Pass) -> Tensor:
        return self._attend_to(self._joined(inputs), inputs)

    def add(self, inputs: Pass) -> None:
        self._keep(self._joined(inputs))

    def attend(self, inputs: Pass) -> Tensor:
        joined = self._joined(inputs)
        self._keep(joined)
        return self._attend_to(joined, inputs)

    def freeze(self, tokens: int, padding: Visibility) -> Frozen:
        assert self._tail is not None
        k, v, _ = self._tail.between(tokens - self.window + 1, tokens)
        return Frozen([], k, v, most_tokens=self.window - 1)

    def go_back_to(self, tokens: int) -> None:
        if self._before_pass is not None and self._before_pass.end == tokens:
            self._tail = self._before_pass
        self._before_pass = None
        if self._tail is not None and self._tail.end > tokens:
            self._tail = self._tail.between(0, tokens)

    def select_rows(self, rows: Tensor) -> None:
        if self._tail is not None:
            self._tail = self._tail.of_rows(rows)

    def export(self) -> dict[str, Tensor]:
        assert self._tail is not None
        k, v, _ = self._tail.between(self._tail.end - self.window, self._tail.end)
        return {"k": k, "v": v}

    def restore(self, tensors: dict[str, Tensor], tokens: int, device: torch.device) -> None:
        self._tail = Tail(tensors["k"].to(device), tensors["v"].to(device), tokens)

    def clear(self) -> None:
        self._before_pass = None
        self._tail = None

    def _joined(self, inputs: Pass) -> Tail:
        if self._tail is None:
            return Tail(inputs.k, inputs.v, inputs.k.shape[1])
        return self._tail.followed_by(inputs.k, inputs.v)

    def _keep(self, joined: Tail) -> None:
        self._before_pass = self._tail
        self._tail = joined.copy_from(joined.end - self._kept)

    def _attend_to(self, joined: Tail, inputs: Pass) -> Tensor:
        k, v, _ = joined.between(inputs.past - self.window + 1, joined.end)
        return parts.over_latest(inputs.q, k, v, inputs.visibility, inputs.scoring, None, Scales())
