"""Plans the steps of a padded batch over a `BatchStore`. All rows advance together, and ended rows read padding."""

from collections.abc import Sequence

import numpy as np

from .drafters import Drafter
from .padded import PaddedText
from .request import NO_TOKEN, Request
from .scheduler import SMALLEST_CHUNK, Scheduler
from .step import Plan, Work
from .stores.base import LayerSpec, MixerSpec
from .stores.batch import BatchStore
from .stores.decoding import DecodeStore
from .stores.passes import PassStore


class LockstepScheduler(Scheduler):
    """The batch ends up with only such tokens as the caller gets back."""

    def __init__(
        self,
        batch: BatchStore,
        text: PaddedText,
        layers: list[LayerSpec],
        mixers: Sequence[MixerSpec],
        chunk_tokens: int,
        drafter: Drafter | None,
        captures: bool,
    ) -> None:
        self.plans_ahead = drafter is None
        self._batch = batch
        self._text = text
        self._chunk_tokens = chunk_tokens
        self._drafter = drafter
        self._captures = captures
        self._passes = PassStore(batch, layers, mixers, text.prompt.first_columns)
        self._decoding = DecodeStore(batch, layers, mixers, text.prompt, drafter.count if drafter else 0)
        self.store = self._passes
        self._keep_matching_prefix()
        self._read = batch.tokens  # the columns that the model has read, for the batch or for a stretch
        self._drafted = np.zeros((len(text.requests), 0), np.int64)  # what it has read after those, on trial
        self._planned = range(0)

    def plan(self) -> Plan | None:
        text = self._text
        live = [request for request in text.requests if request.finish_reason is None]
        pending = max((request.pending for request in live), default=0)
        width = text.known_width + pending
        self._accept_drafts(width - 1)
        if not live or not all(request.can_step for request in live):
            if not pending:
                self._end_stretch(width - 1)
            return None

        if text.longest.rope.restarts and text.variant(0) != text.variant(width - 1):
            if pending:
                return None
            text.longest.read_at_once = text.longest.prompt_length + text.new_columns().shape[1]
            self.store = self._passes
            self._batch.commit(0)
            self._read = 0
        if self.store is self._decoding and self._read >= self._decoding.end:
            self._end_stretch(self._read)
        if self.store is self._passes and self._read == width - 1 and self._read >= text.prompt.width:
            self._decoding.begin()
            self.store = self._decoding
        return self._plan_pass(live, width) if self.store is self._passes else self._plan_step(live, width)

    def commit(self, plan: Plan, accepted: list[int]) -> None:
        """Drafts count once the caller has been given them."""
        end = self._planned.stop
        if self.store is self._passes:
            self._batch.text = self._text.keys(end)
            self._passes.commit(end)
        self._read = end
        first_draft = len(self._planned)
        self._drafted = plan.arrays["tokens"][:, first_draft : first_draft + len(plan.works[0].drafts)]

    def make_room(self, plan: Plan) -> bool:
        tokens = len(self._planned)
        may_shrink = SMALLEST_CHUNK < tokens <= self._chunk_tokens  # a longer one is a single block
        self._chunk_tokens = tokens // 2
        return may_shrink

    def most_accepted(self, plan: Plan, tokens: list[list[int]]) -> int:
        return min(len(row) - row.count(NO_TOKEN) for row in tokens) - 1

    def _plan_pass(self, live: list[Request], width: int) -> Plan:
        text = self._text
        prompt = text.prompt
        start = self._read
        end = min(width, text.variant_end(start))
        is_whole = start == 0 and any(layer.reads_prompt_whole for layer in self._batch.layers)
        if not is_whole:
            end = min(end, start + self._chunk_tokens)
        reads_embeds = prompt.embeds is not None and start < prompt.width
        if reads_embeds:
            end = min(end, prompt.width)
        block_start, block_end = text.blocks_around(end)
        end = block_start if block_start > start else block_end

        arrays = text.inputs(start, end) | text.visibility(start, end, self._passes.layers)
        plan = self._last_column_of(live, range(start, end), width, arrays)
        plan.media = text.media_inputs(start, end)
        if reads_embeds and prompt.embeds is not None:
            plan.embeds = prompt.embeds[:, start:end]
        return plan

    def _plan_step(self, live: list[Request], width: int) -> Plan:
        text = self._text
        start = self._read
        if start < width - 1:  # a row ended among its drafts, so the columns after that are read again
            end = min(width, self._decoding.end, text.variant_end(start))
            arrays = text.inputs(start, end) | self._decoding.arrays(start, end - start)
            return self._last_column_of(live, range(start, end), width, arrays)

        # All rows advance by the shortest run that is accepted, so no row needs more drafts than another has.
        drafts = self._drafter.propose(live) if self._drafter else [()] * len(live)
        count = min(*map(len, drafts), self._decoding.end - width)
        columns = 1 + self._decoding.draft_tokens if count else 1
        arrays = text.inputs(start, start + columns, last=start + count) | self._decoding.arrays(start, columns)
        rows = self._rows_of(live)
        works = [Work(request, start, width, own[:count]) for request, own in zip(live, drafts, strict=True)]
        if count:
            arrays["tokens"][rows, 1 : 1 + count] = [work.drafts for work in works]

        self._planned = range(start, width)
        variant = text.variant(start)
        plan = Plan(works, variant, True, arrays, sampled=works)
        plan.may_capture = self._captures and text.longest.rope.recurs(variant)
        plan.pending = [(row * columns, request) for row, request in zip(rows, live, strict=True) if request.pending]
        if len(live) < len(text.requests):
            plan.logit_rows = rows
        return plan

    def _last_column_of(self, live: list[Request], columns: range, width: int, arrays: dict[str, np.ndarray]) -> Plan:
        """A plan that picks tokens only after the text's last column."""
        self._planned = columns
        arrays["keep"] = np.array([len(columns) - 1])
        works = [Work(request, columns.start, columns.stop) for request in live]
        is_last = columns.stop == width
        is_decode = is_last and width > self._text.prompt.width
        variant = self._text.variant(columns.start)
        return Plan(works, variant, is_decode, arrays, works if is_last else [], logit_rows=self._rows_of(live))

    def _rows_of(self, live: list[Request]) -> list[int]:
        is_live = set(live)
        return [row for row, request in enumerate(self._text.requests) if request in is_live]

    def _accept_drafts(self, end: int) -> None:
        """Those before this column that are what the caller was given."""
        drafted = self._drafted[:, : max(end - self._read, 0)]
        self._drafted = drafted[:, :0]
        if drafted.size:
            given = self._text.inputs(self._read, self._read + drafted.shape[1])["tokens"]
            self._read += int((drafted == given).all(0).cumprod().sum())

    def _end_stretch(self, most: int) -> None:
        if self.store is self._decoding:
            self._read = min(self._read, most)
            self._batch.text = self._text.keys(self._read)
            self.store = self._passes
            self._decoding.finish(self._read)

    def _keep_matching_prefix(self) -> None:
        """The batch may hold another text, or more of this one, as after an interrupted call."""
        batch = self._batch
        width = self._text.prompt.width
        if batch.text is None:
            if batch.tokens >= width:
                raise ValueError(
                    f"input_ids must hold the cache's {batch.tokens} tokens and at least one more, got {width}"
                )
            return
        length = 0
        if len(batch.text) == len(self._text.requests):
            length = min(batch.tokens, width - 1)
            differences = np.flatnonzero((batch.text[:, :length] != self._text.keys(length)).any(0))
            length = int(differences[0]) if len(differences) else length
        if length < batch.tokens:
            length -= length % max(layer.page_size for layer in batch.layers)
        length, _ = self._text.blocks_around(length)
        if length < batch.tokens:
            batch.commit(length if length >= batch.shortest else 0)
