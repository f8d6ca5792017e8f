"""A sliding-window layer of a padded batch. It is small, and stays on the model's device."""

from typing import NamedTuple

import torch
from torch import Tensor

from ...attention import attention
from .batch import BatchLayer, Pass


class Tail(NamedTuple):
    k: Tensor  # [B, n, Hkv, D]: the latest tokens
    v: Tensor
    end: int  # how many it has seen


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
        return 0 if self._tail is None else self._tail.k.nbytes + self._tail.v.nbytes

    @property
    def template(self) -> Tensor | None:
        return None if self._tail is None else self._tail.k

    @property
    def shortest(self) -> int:
        first_held = 0 if self._tail is None else self._tail.end - self._tail.k.shape[1]
        return first_held + self.window - 1 if first_held else 0

    def attend(self, inputs: Pass) -> Tensor:
        k, v = inputs.k, inputs.v
        self._before_pass = self._tail
        if self._tail is not None:
            k = torch.cat([self._tail.k, k], 1)
            v = torch.cat([self._tail.v, v], 1)
        self._tail = Tail(self._latest(k), self._latest(v), inputs.past + inputs.k.shape[1])

        first = k.shape[1] - inputs.k.shape[1] - min(inputs.past, self.window - 1)
        seen = inputs.visibility
        return attention(
            inputs.q,
            k[:, first:],
            v[:, first:],
            causal=seen.causal,
            window=seen.window,
            kv_starts=seen.kv_starts,
            kv_lens=seen.kv_lens,
            mask=seen.mask,
            scale=inputs.scoring.scale,
            softcap=inputs.scoring.softcap,
            sinks=inputs.scoring.sinks,
        )

    def go_back_to(self, tokens: int) -> None:
        if self._before_pass is not None and self._before_pass.end == tokens:
            self._tail = self._before_pass
        self._before_pass = None
        if self._tail is not None and self._tail.end > tokens:
            k, v, end = self._tail
            self._tail = Tail(k[:, : tokens - end], v[:, : tokens - end], tokens)

    def select_rows(self, rows: Tensor) -> None:
        if self._tail is not None:
            self._tail = Tail(self._tail.k[rows], self._tail.v[rows], self._tail.end)

    def export(self) -> dict[str, Tensor]:
        assert self._tail is not None
        first = max(self._tail.k.shape[1] - self.window, 0)
        return {"k": self._tail.k[:, first:], "v": self._tail.v[:, first:]}

    def restore(self, tensors: dict[str, Tensor], tokens: int, device: torch.device) -> None:
        self._tail = Tail(tensors["k"].to(device), tensors["v"].to(device), tokens)

    def clear(self) -> None:
        self._before_pass = None
        self._tail = None

    def _latest(self, states: Tensor) -> Tensor:
        """A copy, so that a long chunk's memory is freed."""
        return states[:, max(states.shape[1] - self._kept, 0) :].clone()
