"""Picks tokens through transformers' logits processors, which expect the whole batch, one column at a time."""

from typing import Any

import torch
from torch import Tensor

from ..._engine.sampler import Sampler
from ..._engine.step import Work
from ...sampling import sample
from .transcript import Transcript


class ColumnSampler(Sampler):
    """Collects each row's logits until all have come. Rows that have ended keep zeros."""

    picks_on_device = False

    def __init__(self, transcript: Transcript, config: Any) -> None:
        super().__init__([])
        self.transcript = transcript
        self.logits: tuple[Tensor, ...] | None = None
        if config.return_dict_in_generate and config.output_logits:
            self.logits = ()
        if config.return_dict_in_generate and config.output_scores:
            transcript.scores = ()
        self._rows = {request: row for row, request in enumerate(transcript.requests)}
        self._column: Tensor | None = None

    def pick(self, works: list[Work], logits: Tensor, last_tokens: Tensor) -> None:
        if self._column is None:
            self._column = logits.new_zeros(len(self._rows), logits.shape[2], dtype=torch.float32)
        rows = [self._rows[work.request] for work in works]
        if rows == list(range(len(self._rows))):
            self._column.copy_(logits[:, 0])
        else:
            self._column[rows] = logits[:, 0].float()

    def finish_column(self) -> None:
        transcript = self.transcript
        live = [request for request in transcript.requests if request.finish_reason is None]
        if self._column is None or not all(request.pending for request in live):
            return
        sequences = transcript.sequences()
        logits = self._column.to(sequences.device)
        self._column = None
        if self.logits is not None:
            self.logits += (logits.clone(),)  # a processor may work in place
        scores = transcript.settings.processors(sequences, logits)
        if transcript.scores is not None:
            transcript.scores += (scores,)

        seeds = torch.tensor([request.seed for request in transcript.requests], device=scores.device)
        tokens = sample(
            scores, transcript.settings.sampling.temperature, seed=seeds, offset=transcript.released
        ).tolist()
        for request in live:
            request.receive(tokens[self._rows[request]], frozenset(transcript.settings.eos))
        transcript.advance()
