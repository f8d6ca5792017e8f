"""Lays the works of a step out as arrays. Steps that a graph may replay are padded to a few sizes, called buckets."""

import numpy as np
import torch

from .._runtime.sizes import ceil_div, power_of_two
from . import media
from .request import NO_TOKEN, Variant
from .step import Plan, Work
from .stores import latent, pieces, ranges, tables
from .stores.paged import PagedStore

MAX_CAPTURED_TOKENS = 1024  # a longer prefill takes so long that the host's time no longer shows
NARROWEST_TABLE = 8


def bucket(count: int) -> int:
    """The least of 1, 2, 3, 4, 6, 8, 12, 16, 24 and so on that holds `count`."""
    power = power_of_two(count)
    return power * 3 // 4 if power * 3 // 4 >= max(count, 1) else power


def decode_plan(works: list[Work], variant: Variant, store: PagedStore, width: int, pads: bool) -> Plan:
    """Each row has its last token and then its drafts. A row with fewer drafts repeats its last position."""
    rows = bucket(len(works)) if pads else len(works)
    tokens = np.zeros((rows, width), np.int64)
    positions = np.zeros((*_axes(works), rows, width), np.int64)
    pending = []
    for row, (request, start, _, drafts) in enumerate(works):
        if request.pending:
            pending.append((row * width, request))
        else:
            tokens[row, 0] = request.tokens[start]
        positions[..., row, :] = request.new_position(start)
        if drafts:
            tokens[row, 1 : 1 + len(drafts)] = drafts
            positions[..., row, :] += np.arange(width).clip(max=len(drafts))
    arrays = {"tokens": tokens, "positions": positions}
    if _needs_indices(works, store):
        indices = np.zeros((rows, width), np.int64)
        indices[: len(works)] = np.array([work.start for work in works])[:, None] + np.arange(width)
        arrays |= ranges.of_chunks(store.layers, indices)
        arrays["columns"] = indices + np.pad(_first_columns(works), (0, rows - len(works)))[:, None]
    arrays |= tables.for_decode(store, works, rows, width, _table_width(works, store, width))
    if store.mixers:
        arrays |= pieces.for_decode(works, rows, width)
    return Plan(works, variant, True, arrays, sampled=works, may_capture=pads, pending=pending)


def prefill_plan(works: list[Work], variant: Variant, store: PagedStore, pads: bool) -> Plan:
    """The works follow each other in one row. Either all of them read embeddings, or none does."""
    ends = np.cumsum([work.end - work.start for work in works])
    total = int(ends[-1])
    has_embeds = reads_embeds(works[0])
    inputs = media.gather((work.request.media, work.start, work.end) for work in works)
    pads = pads and total <= MAX_CAPTURED_TOKENS and not has_embeds and not inputs and not store.mixers
    rows = bucket(len(works)) if pads else len(works)
    width = total
    if pads and total > 1:  # a single token, as after a prompt that was all in the cache, has faster kernels
        width = bucket(max(total, 16))

    tokens = np.zeros((1, width), np.int64)
    positions = np.zeros((*_axes(works), 1, width), np.int64)
    sampled = []
    keep = []
    pending = []
    for work, end in zip(works, ends.tolist(), strict=True):
        request = work.request
        columns = slice(end - (work.end - work.start), end)
        tokens[0, columns] = request.tokens[work.start : work.end]
        positions[..., 0, columns] = request.positions(work.start, work.end)
        if work.end == len(request.tokens):
            sampled.append(work)
            keep.append(end - 1)
            if request.pending:
                pending.append((end - 1, request))
    tokens[tokens == NO_TOKEN] = 0
    if pads:
        keep += [0] * (rows - len(keep))

    arrays = {"tokens": tokens, "positions": positions, "keep": np.array(keep, np.int64)}
    if _needs_indices(works, store):
        indices = np.pad(np.concatenate([np.arange(work.start, work.end) for work in works]), (0, width - total))
        arrays |= ranges.of_chunks(store.layers, indices)
        first_columns = np.repeat(_first_columns(works), np.diff(ends, prepend=0))
        arrays["columns"] = (indices + np.pad(first_columns, (0, width - total)))[None]
    blocks = ranges.of_blocks(works, store.layers, width)
    arrays |= blocks
    if not pads and not blocks and any(layer.is_latent for layer in store.layers):
        arrays |= latent.for_prefill(works, store.windows.index(None), store.page_size)
    arrays |= tables.for_prefill(store, works, rows, width, _table_width(works, store, 0))
    if store.mixers:
        arrays |= pieces.for_prefill(works, may_pad=all(mixer.may_pad for mixer in store.mixers))
    plan = Plan(works, variant, False, arrays, sampled, may_capture=pads, media=inputs, pending=pending)
    if has_embeds:
        parts = [request.embeds[start:end] for request, start, end, _ in works if request.embeds is not None]
        plan.embeds = torch.cat(parts)[None]
    return plan


def reads_embeds(work: Work) -> bool:
    return work.request.embeds is not None and work.start < work.request.prompt_length


def _axes(works: list[Work]) -> tuple[int, ...]:
    """Text has the same position on each."""
    return max(work.request.position_axes for work in works)


def _needs_indices(works: list[Work], store: PagedStore) -> bool:
    return works[0].request.first_column is not None or any(layer.is_chunked for layer in store.layers)


def _first_columns(works: list[Work]) -> np.ndarray:
    return np.array([work.request.first_column or 0 for work in works], np.int64)


def _table_width(works: list[Work], store: PagedStore, more_tokens: int) -> int:
    longest = max(work.end for work in works) + more_tokens
    return bucket(max(ceil_div(longest, store.page_size), NARROWEST_TABLE))
