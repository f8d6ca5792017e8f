"""A padded batch's prompt and new tokens, and the arrays for some of their columns."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from torch import Tensor

from . import media
from .request import Request, Variant
from .sharing import salt_of
from .step import Arrays
from .stores.base import LayerSpec

PADDING_KEY = -1


class PaddedPrompt(NamedTuple):
    """The arrays are `[B, width]`."""

    tokens: np.ndarray
    real: np.ndarray  # False for padding
    positions: np.ndarray  # it may have a first dimension more, for its axes
    keys: np.ndarray  # equal only for equal tokens, embeddings and positions
    embeds: Tensor | None  # [B, width, hidden]

    @property
    def width(self) -> int:
        return self.tokens.shape[1]

    @property
    def first_columns(self) -> np.ndarray:
        return self.real.argmax(1)

    @property
    def has_gaps(self) -> bool:
        return bool((self.real.sum(1) + self.first_columns < self.width).any())


class PaddedText:
    def __init__(
        self, prompt: PaddedPrompt, requests: list[Request], new_columns: Callable[[], np.ndarray], pad: int | None
    ) -> None:
        """`new_columns()` gives the new tokens `[B, n]` that the caller gets back. A row that has ended gets `pad`."""
        self.prompt = prompt
        self.requests = requests
        self.new_columns = new_columns
        self.pad = pad or 0
        self.longest = min(requests, key=lambda request: request.rope_lead)
        self._first_columns = prompt.first_columns
        self._rows = list(zip(requests, self._first_columns.tolist(), strict=True))
        self._has_gaps = prompt.has_gaps

    @property
    def known_width(self) -> int:
        return self.prompt.width + self.new_columns().shape[1]

    def variant(self, column: int) -> Variant:
        return self.longest.variant(self._index(column))

    def variant_end(self, column: int) -> int:
        return self.longest.variant_end(self._index(column)) + self.prompt.width - self.longest.prompt_length

    def keys(self, end: int) -> np.ndarray:
        keys = np.concatenate([self.prompt.keys, self.new_columns()], 1)[:, :end]
        start = 0
        while start < end:
            stop = min(self.variant_end(start), end)
            keys[:, start:stop] ^= salt_of(self.variant(start))
            start = stop
        keys[:, : self.prompt.width][~self.prompt.real[:, :end]] = PADDING_KEY
        return keys

    def blocks_around(self, cut: int) -> tuple[int, int]:
        """The nearest columns on each side at which a cut splits no row's block of image tokens."""
        first = cut
        end = cut
        while True:
            wider_first = min(request.block_around(first - offset)[0] + offset for request, offset in self._rows)
            wider_end = max(request.block_around(end - offset)[1] + offset for request, offset in self._rows)
            if (wider_first, wider_end) == (first, end):
                return first, end
            first = wider_first
            end = wider_end

    def inputs(self, start: int, end: int, last: int | None = None) -> Arrays:
        """Tokens that are not known yet are `pad`. Columns after the `last` are fillers, and repeat its position."""
        prompt = self.prompt
        new = slice(max(start - prompt.width, 0), max(end - prompt.width, 0))
        known = np.concatenate([prompt.tokens[:, start:end], self.new_columns()[:, new]], 1)
        tokens = np.full((len(known), end - start), self.pad, np.int64)
        tokens[:, : known.shape[1]] = known
        steps = np.arange(new.start, new.stop)
        if last is not None:
            steps = steps.clip(max=last - prompt.width)
        positions = np.concatenate([prompt.positions[..., start:end], prompt.positions[..., -1:] + 1 + steps], -1)
        arrays = {"tokens": tokens.clip(min=0), "positions": positions}
        if self.longest.first_column is not None:
            arrays["columns"] = np.tile(np.arange(start, end), (len(tokens), 1))
        return arrays

    def media_inputs(self, start: int, end: int) -> media.Inputs:
        return media.gather((request.media, start - offset, end - offset) for request, offset in self._rows)

    def visibility(self, start: int, end: int, layers: list[LayerSpec]) -> Arrays:
        """See `PassStore`."""
        arrays = {}
        if self._has_gaps:
            padding = ((0, 0), (0, max(end - self.prompt.width, 0)))
            arrays["real"] = np.pad(self.prompt.real[:, :end], padding, constant_values=True).astype(np.int32)
        elif self._first_columns.any():
            arrays["kv_starts"] = self._first_columns.astype(np.int32)

        offsets = self._first_columns[:, None]
        indices = np.arange(start, end) - offsets
        for window, is_chunked in dict.fromkeys((layer.window, layer.is_chunked) for layer in layers):
            if is_chunked:
                name = f"chunk_ranges{window}"
                ranges = np.stack([indices - indices % window, indices + 1], 2)
            elif self._has_blocks(start, end, window):
                name = f"block_ranges{window}"
                rows = zip(self.requests, indices.tolist(), strict=True)
                ranges = np.stack([media.key_ranges(own.media, row[0], row[-1] + 1, window) for own, row in rows])
            else:
                continue
            arrays[name] = np.where(indices[..., None] < 0, 0, ranges + offsets[..., None]).astype(np.int32)
        return arrays

    def _has_blocks(self, start: int, end: int, window: int | None) -> bool:
        return any(
            own.media and len(own.media.blocks_within(start - first, end - first, window)) for own, first in self._rows
        )

    def _index(self, column: int) -> int:
        """In the longest row."""
        return max(column - self.prompt.width + self.longest.prompt_length, 0)
