"""A layer of a padded batch that compresses its first pass, the prompt, and keeps every token after that."""

import dataclasses
import sys
from collections.abc import Callable
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from ..._kv import formats
from ..._kv.formats import Heads, KVFormat, Scales
from . import parts, rounds
from .batch import BatchLayer, Frozen, Pass, export_scales, saved_dtype, saved_scales
from .head_growing import GrowingPages
from .visibility import Visibility


class Survivors(NamedTuple):
    """Of one row of the prompt."""

    k: Tensor  # [tokens, D], one head after another
    v: Tensor
    counts: Tensor  # [Hkv]
    is_kept: Tensor | None  # [Hkv, the row's real tokens], if that is known


class Compressor(Protocol):
    @property
    def takes_latents(self) -> bool: ...

    def for_layer(self, inputs: Pass) -> Callable[[int, slice | Tensor], Survivors]:
        """A function of a row, and of the index of its real tokens."""


class Prompts(NamedTuple):
    """Which tokens were kept. Copies of a row share one entry."""

    is_kept: Tensor  # [prompts, Hkv, the longest]
    lengths: Tensor  # [prompts]: their real tokens
    of_rows: Tensor  # [B]


class Undo(NamedTuple):
    past: int
    lengths: Tensor
    open_pages: list[Tensor]


class PressedLayer(BatchLayer):
    reads_prompt_whole = True

    def __init__(self, compressor: Compressor, kv_format: KVFormat) -> None:
        self.compressor = compressor
        self.format = kv_format
        self.pages: GrowingPages | None = None
        self._heads = 0
        self._prompts: Prompts | None = None
        self._prompt_width = 0
        self._undo: Undo | None = None

    @property
    def device_bytes(self) -> int:
        return 0 if self.pages is None else sum(pool.nbytes for pool in self.pages.pools)

    @property
    def template(self) -> Tensor | None:
        if self.pages is None:
            return None
        return self._empty(self.pages.head.k_dim, self.pages.head.dtype)

    @property
    def shortest(self) -> int:
        return sys.maxsize

    @property
    def takes_latents(self) -> bool:
        return self.compressor.takes_latents if self.pages is None else self.pages.head.v_dim == 0

    def look(self, inputs: Pass) -> Tensor:
        q, k, v, past, seen, scoring, *_ = inputs
        earlier = None
        if self.pages is not None:
            earlier = parts.over_parts(q, v.shape[3], [self.pages.part()], scoring)
        seen = dataclasses.replace(seen, kv_lens=None)  # causal attention hides the padding on the right
        return parts.over_latest(q, k, v, seen.from_key(past), scoring, earlier, Scales())

    def add(self, inputs: Pass) -> None:
        rows, tokens = inputs.k.shape[:2]
        real = rounds.real_tokens(inputs.visibility, tokens, inputs.past + tokens)
        pages = self.pages
        if pages is None:
            self._compress(inputs, real)
            return
        self._undo = Undo(inputs.past, pages.lengths, [pool.clone() for pool in pages.open_pages])
        pages.reserve(tokens, more=(inputs.past - self._prompt_width) // 2)
        k, v = (each.transpose(1, 2) for each in (inputs.k, inputs.stored_v))
        if real is None:
            pages.append(k.flatten(0, 2), v.flatten(0, 2), torch.full_like(pages.lengths, tokens))
        else:
            real = real[:, None].expand(rows, self._heads, tokens)
            pages.append(k[real], v[real], real.sum(2).flatten())

    def freeze(self, tokens: int, padding: Visibility) -> Frozen:
        assert self.pages is not None
        k, v = (self._empty(pool.shape[3], pool.dtype) for pool in self.pages.pools[:2])
        return Frozen([self.pages.part()], k, v, self.pages.scales)

    def go_back_to(self, tokens: int) -> None:
        undo = self._undo
        if undo is not None and undo.past == tokens and self.pages is not None:
            self.pages.lengths = undo.lengths
            self.pages.open_pages = undo.open_pages
        self._undo = None

    def select_rows(self, rows: Tensor) -> None:
        assert self.pages is not None
        self.pages.select((rows[:, None] * self._heads + torch.arange(self._heads, device="cpu")).flatten())
        if self._prompts is not None:
            self._prompts = self._prompts._replace(of_rows=self._prompts.of_rows[rows])

    def kept_positions(self) -> Tensor:
        assert self.pages is not None
        if self._prompts is None:
            raise ValueError("this cache's press defines its own compress, which does not tell the positions it keeps")
        is_kept = self._prompts.is_kept[self._prompts.of_rows]
        lengths = self.pages.lengths.view(-1, self._heads, 1)
        index = torch.arange(int(lengths.max()) if len(lengths) else 0, device=lengths.device)
        in_prompt = is_kept.sum(2, keepdim=True)
        earlier = (~is_kept).to(torch.int8).argsort(dim=2, stable=True)[..., index.clamp_max(is_kept.shape[2] - 1)]
        later = self._prompts.lengths[self._prompts.of_rows, None, None] + index - in_prompt
        return torch.where(index < in_prompt, earlier, later).masked_fill(index >= lengths, -1).int()

    def export(self) -> dict[str, Tensor]:
        pages = self.pages
        assert pages is not None
        tensors = pages.export()
        tensors["lengths"] = pages.lengths.view(-1, self._heads)
        if self._prompts is not None:
            tensors["is_kept"] = self._prompts.is_kept[self._prompts.of_rows]
            tensors["prompt_lengths"] = self._prompts.lengths[self._prompts.of_rows]
        return tensors | export_scales(pages.format, pages.scales, pages.head.dtype)

    def restore(self, tensors: dict[str, Tensor], tokens: int, device: torch.device) -> None:
        rows, self._heads = tensors["lengths"].shape
        lengths = tensors["lengths"].flatten().cpu()
        head = Heads(1, tensors["k"].shape[1], tensors["v"].shape[1], saved_dtype(tensors))
        kv_format = formats.for_layer(self.format, is_latent=head.v_dim == 0)
        self.pages = GrowingPages(lengths, head, kv_format, saved_scales(tensors), device)
        self.pages.restore(tensors, lengths)
        self._prompt_width = tokens
        if "is_kept" in tensors:
            is_kept = tensors["is_kept"].to(device)
            self._prompts = Prompts(is_kept, tensors["prompt_lengths"].to(device), torch.arange(rows, device=device))

    def clear(self) -> None:
        self._undo = None
        self.pages = None
        self._prompts = None

    def _compress(self, inputs: Pass, real: Tensor | None) -> None:
        rows, self._prompt_width, self._heads, k_dim = inputs.k.shape
        device = inputs.k.device
        compress = self.compressor.for_layer(inputs)
        survivors = [compress(row, slice(None) if real is None else real[row].nonzero()[:, 0]) for row in range(rows)]
        k = torch.cat([own.k for own in survivors])
        v = k[:, :0] if inputs.is_latent else torch.cat([own.v for own in survivors])
        counts = torch.cat([own.counts for own in survivors])

        head = Heads(1, k_dim, v.shape[1], k.dtype)
        kv_format = formats.for_layer(self.format, is_latent=head.v_dim == 0)
        scales = kv_format.choose_scales(k, k if inputs.is_latent else v)
        self.pages = GrowingPages(counts.cpu(), head, kv_format, scales, device)
        self.pages.append(k, v, counts)
        masks = [own.is_kept.T for own in survivors if own.is_kept is not None]
        if len(masks) == rows:
            is_kept = torch.nn.utils.rnn.pad_sequence(masks, batch_first=True).mT
            lengths = counts.new_full((rows,), self._prompt_width) if real is None else real.sum(1)
            self._prompts = Prompts(is_kept, lengths, torch.arange(rows, device=device))

    def _empty(self, dim: int, dtype: torch.dtype) -> Tensor:
        assert self.pages is not None
        rows = len(self.pages.lengths) // self._heads
        return torch.empty(rows, 0, self._heads, dim, dtype=dtype, device=self.pages.device)
