"""Plans the steps of a padded batch over a `BatchStore`. All rows advance together, and ended rows read padding."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from torch import Tensor

from .drafters import Drafter
from .request import NO_TOKEN, Request, Variant
from .scheduler import SMALLEST_CHUNK, Scheduler
from .sharing import salt_of
from .step import Arrays, Plan, Work
from .stores.batch import BatchStore

PADDING_KEY = -1


class PaddedPrompt(NamedTuple):
    """The arrays are `[B, width]`."""

    tokens: np.ndarray
    real: np.ndarray  # False for padding
    positions: np.ndarray
    keys: np.ndarray  # equal only for equal tokens, embeddings and positions
    embeds: Tensor | None  # [B, width, hidden]


class LockstepScheduler(Scheduler):
    plans_ahead = False

    def __init__(
        self,
        store: BatchStore,
        requests: list[Request],
        prompt: PaddedPrompt,
        new_columns: Callable[[], np.ndarray],
        chunk_tokens: int,
        drafter: Drafter | None,
    ) -> None:
        """`new_columns()` gives the new tokens `[B, n]` that the caller gets back. The store holds only such tokens."""
        self.store: BatchStore = store
        self._requests = requests
        self._prompt = prompt
        self._width = prompt.tokens.shape[1]
        self._new_columns = new_columns
        self._chunk_tokens = chunk_tokens
        self._drafter = drafter
        self._longest = min(requests, key=lambda request: request.rope_lead)
        self._planned_end = 0
        self._keep_matching_prefix()

    def plan(self) -> Plan | None:
        live = [request for request in self._requests if request.finish_reason is None]
        if not live or not all(request.can_step for request in live):
            return None
        if self._longest.rope.restarts and self._variant(0) != self._variant(self._text_width() - 1):
            self._longest.read_at_once = self._longest.prompt_length + self._new_columns().shape[1]
            self.store.commit(0)

        start = self.store.tokens
        end = min(self._text_width(), start + self._chunk_tokens, self._variant_end(start))
        if self._prompt.embeds is not None and start < self._width:
            end = min(end, self._width)
        is_last = end == self._text_width()
        is_decode = is_last and end > self._width
        drafts: list[tuple[int, ...]] = [()] * len(live)
        if is_decode and self._drafter is not None:
            drafts = self._drafter.propose(live)
        works = [Work(request, start, end, own) for request, own in zip(live, drafts, strict=True)]
        rows = [self._requests.index(request) for request in live]

        self._planned_end = end
        arrays = self._arrays(start, end, dict(zip(rows, drafts, strict=True)))
        plan = Plan(works, self._variant(start), is_decode, arrays, works if is_last else [], logit_rows=rows)
        if self._prompt.embeds is not None and start < self._width:
            plan.embeds = self._prompt.embeds[:, start:end]
        return plan

    def commit(self, plan: Plan, accepted: list[int]) -> None:
        """Accepted drafts are read again with the next step, once the caller has been given them."""
        self.store.text = self._keys(self._planned_end)
        self.store.commit(self._planned_end)

    def make_room(self, plan: Plan) -> bool:
        tokens = self._planned_end - self.store.tokens
        self._chunk_tokens = tokens // 2
        return tokens > SMALLEST_CHUNK

    def most_accepted(self, plan: Plan, tokens: list[list[int]]) -> int:
        return min(len(row) - row.count(NO_TOKEN) for row in tokens) - 1

    def _keep_matching_prefix(self) -> None:
        """The store may hold another text, or more of this one, as after an interrupted call."""
        held = self.store.tokens
        text = self.store.text
        if text is None:
            if held >= self._width:
                raise ValueError(
                    f"input_ids must hold the cache's {held} tokens and at least one more, got {self._width}"
                )
            return
        length = 0
        if len(text) == len(self._requests):
            length = min(held, self._width - 1)
            differences = np.flatnonzero((text[:, :length] != self._keys(length)).any(0))
            length = int(differences[0]) if len(differences) else length
        if length < held:
            self.store.commit(length if length >= self.store.shortest else 0)

    def _text_width(self) -> int:
        return self._width + self._new_columns().shape[1]

    def _variant(self, column: int) -> Variant:
        return self._longest.variant(self._index(column))

    def _variant_end(self, column: int) -> int:
        return self._longest.variant_end(self._index(column)) + self._width - self._longest.prompt_length

    def _index(self, column: int) -> int:
        """In the longest row."""
        return max(column - self._width + self._longest.prompt_length, 0)

    def _keys(self, end: int) -> np.ndarray:
        keys = np.concatenate([self._prompt.keys, self._new_columns()], 1)[:, :end]
        start = 0
        while start < end:
            stop = min(self._variant_end(start), end)
            keys[:, start:stop] ^= salt_of(self._variant(start))
            start = stop
        keys[:, : self._width][~self._prompt.real[:, :end]] = PADDING_KEY
        return keys

    def _arrays(self, start: int, end: int, drafts: dict[int, tuple[int, ...]]) -> Arrays:
        prompt = self._prompt
        new = self._new_columns()
        most_drafts = max(map(len, drafts.values()))
        drafted = np.zeros((len(new), most_drafts), np.int64)
        for row, own_drafts in drafts.items():
            drafted[row, : len(own_drafts)] = own_drafts
        new = np.concatenate([new, drafted], 1)
        new_positions = prompt.positions[:, -1:] + 1 + np.arange(new.shape[1])

        own = slice(start, end + most_drafts)
        own_new = slice(max(start - self._width, 0), max(own.stop - self._width, 0))
        tokens = np.concatenate([prompt.tokens[:, own], new[:, own_new]], 1)
        arrays = {
            "tokens": tokens.clip(min=0),
            "positions": np.concatenate([prompt.positions[:, own], new_positions[:, own_new]], 1),
            "keep": np.arange(tokens.shape[1] - 1 - most_drafts, tokens.shape[1]),
        }
        kv_starts = prompt.real.argmax(1)
        if (prompt.real.sum(1) + kv_starts < self._width).any():
            real = np.pad(prompt.real[:, : own.stop], ((0, 0), (0, own_new.stop)), constant_values=True)
            arrays["real"] = real.astype(np.int32)
        elif kv_starts.any():
            arrays["kv_starts"] = kv_starts.astype(np.int32)
        return arrays
