"""The new tokens of a batch as columns, which is how transformers' streamers and stopping criteria expect them."""

import sys
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..._engine.request import Request
from .settings import Settings

MOST_AHEAD = 256  # tokens that a row may run past the last column that the criteria have seen


class Transcript:
    """Rows advance unevenly. A column is released once all have reached it, as if they had not."""

    def __init__(self, input_ids: Tensor, requests: list[Request], settings: Settings, streamer: Any) -> None:
        self.requests = requests
        self.settings = settings
        self.streamer = streamer
        self.stopped = [False] * len(requests)
        self.released = 0
        self.scores: tuple[Tensor, ...] | None = None  # what the criteria are shown
        self._columns = np.zeros((len(requests), 64), np.int64)
        self._sequences = input_ids.long()
        self._width = input_ids.shape[1]
        self._most_ahead = sys.maxsize
        if settings.processors is not None:
            self._most_ahead = 1
        elif settings.criteria or streamer is not None:
            self._most_ahead = MOST_AHEAD
        self._allow()

    @property
    def is_finished(self) -> bool:
        return all(self.stopped) or self.released >= self.settings.max_new

    def advance(self) -> None:
        """Releases the columns that are complete."""
        while not self.is_finished and (column := self._next_column()) is not None:
            self._release(column)
        if self.is_finished:
            for request in self.requests:
                request.end_with("stop")
        self._allow()

    def new_columns(self) -> np.ndarray:
        return self._columns[:, : self.released]

    def sequences(self) -> Tensor:
        """The prompt and the released columns."""
        new = self._columns[:, self._sequences.shape[1] - self._width : self.released]
        if new.size:
            self._sequences = torch.cat([self._sequences, torch.from_numpy(new).to(self._sequences.device)], 1)
        return self._sequences

    def _allow(self) -> None:
        if self._most_ahead != sys.maxsize:
            for request in self.requests:
                request.allowance = self.released + self._most_ahead

    def _next_column(self) -> list[int] | None:
        column = []
        for request, is_stopped in zip(self.requests, self.stopped, strict=True):
            if is_stopped and self.settings.pad is not None:
                column.append(self.settings.pad)
            elif request.new_count - request.pending > self.released:
                column.append(request.tokens[request.prompt_length + self.released])
            else:
                return None
        return column

    def _release(self, column: list[int]) -> None:
        if self.released == self._columns.shape[1]:
            self._columns = np.concatenate([self._columns, np.zeros_like(self._columns)], 1)
        self._columns[:, self.released] = column
        self.released += 1
        if self.streamer is not None:
            self.streamer.put(torch.tensor(column, device="cpu"))

        verdicts = [False] * len(column)
        if self.settings.criteria:
            stops = torch.zeros(len(column), dtype=torch.bool, device=self._sequences.device)
            for criterion in self.settings.criteria:
                stops = stops | criterion(self.sequences(), self.scores)
            verdicts = stops.tolist()
        for row, (token, verdict) in enumerate(zip(column, verdicts, strict=True)):
            if not self.stopped[row] and (verdict or token in self.settings.eos):
                self.stopped[row] = True
                if self.settings.pad is not None:
                    self.requests[row].end_with("stop")
