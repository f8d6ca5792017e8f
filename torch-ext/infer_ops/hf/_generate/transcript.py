"""The host's copy of the new tokens, which feeds the streamer and the stopping criteria."""

from typing import Any

import torch
from torch import Tensor

from .settings import Settings


class Transcript:
    """Speculating rows advance unevenly. A column is released once all have reached it, as if they had not."""

    def __init__(self, input_ids: Tensor, settings: Settings, streamer: Any, done: Tensor) -> None:
        """`done [B]` is how the device learns of the rows that a criterion has stopped."""
        self.settings, self.streamer, self.done = settings, streamer, done
        self.rows: list[list[int]] = [[] for _ in range(len(input_ids))]
        self.stopped = [False] * len(input_ids)
        self.released = 0
        self._sequences, self._pending = input_ids.long(), list[list[int]]()

    @property
    def is_finished(self) -> bool:
        return all(self.stopped) or self.released >= self.settings.max_new

    @property
    def furthest(self) -> int:
        return max(map(len, self.rows))

    def extend(self, tokens: Tensor) -> None:
        """Reads a step's `[B, n]` tokens, padded with -1. This is the step's one sync."""
        for row, new in zip(self.rows, tokens.tolist(), strict=True):
            row += [token for token in new if token >= 0]
        while not self.is_finished and (column := self._next_column()) is not None:
            self._release(column)

    def sequences(self) -> Tensor:
        """The prompt and the released columns."""
        if self._pending:
            self._sequences = torch.cat([self._sequences, self._sequences.new_tensor(self._pending).T], 1)
            self._pending = []
        return self._sequences

    def _next_column(self) -> list[int] | None:
        column, pad = [], self.settings.pad
        for row, stopped in zip(self.rows, self.stopped, strict=True):
            if stopped and pad is not None:
                column.append(pad)
            elif len(row) > self.released:
                column.append(row[self.released])
            else:
                return None
        return column

    def _release(self, column: list[int]) -> None:
        self._pending.append(column)
        self.released += 1
        if self.streamer is not None:
            self.streamer.put(torch.tensor(column, device="cpu"))
        ending = [token in self.settings.eos for token in column]
        if self.settings.criteria:
            stops = torch.zeros_like(self.done, device=self._sequences.device)
            for criterion in self.settings.criteria:
                stops = stops | criterion(self.sequences(), None)
            if self.settings.pad is not None:
                self.done |= stops.to(self.done)
            ending = [any(pair) for pair in zip(ending, stops.tolist(), strict=True)]
        self.stopped = [any(pair) for pair in zip(self.stopped, ending, strict=True)]
