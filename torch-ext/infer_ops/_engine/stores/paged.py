"""Keys and values in GPU pages, which requests share where their tokens are equal.

A full page is read-only. A request that matches only part of a page gets a copy of it.
"""

from typing import Any

import torch
from torch import Tensor

from ..._kv.formats import Scales
from ..._runtime import checks as check
from ..._runtime.sizes import ceil_div
from ...kv_cache import write_kv
from ..prefixes import NO_PAGE, Node
from ..request import Request
from ..sharing import page_keys
from ..step import Step
from . import archive, latent, paged_attend
from .allocator import PageAllocator
from .base import Destination, LayerSpec, Scoring, Store

FIRST_ROOM = 1024  # new tokens that each request gets pages for at once. The pools grow if it needs more
QUESTION_TOKENS = 1024  # a lasting store keeps so many more in sliding windows, for prompts that differ at their ends


class PagedStore(Store):
    def __init__(self, layers: list[LayerSpec], pages: PageAllocator) -> None:
        """`hybrid.paged_store` makes both the store and its allocator."""
        self.layers = layers
        self.pages = pages
        self.format = pages.format
        self.scales: list[Scales | None] = [None if self.format.has_scales else Scales() for _ in layers]
        self.page_size = self.pages.page_size
        self.windows = [group.window for group in self.pages.groups]
        self.rewind_tokens = 0  # how far a request may be taken back
        self._needed_bytes = 0

    @property
    def device_bytes(self) -> int:
        return self.pages.device_bytes

    @property
    def needed_bytes(self) -> int:
        return self.device_bytes if self.pages.lasting else self._needed_bytes

    @property
    def addresses(self) -> object | None:
        """Choosing the scales syncs, so that step cannot be captured."""
        return None if None in self.scales else self.pages.addresses

    def expect(self, requests: list[Request], shared: list[int], most_rows: int) -> None:
        """Grows the pools once for a whole call, as far as the device allows. `shared` tokens need no new pages."""
        self.pages.device_limit = None
        if self.pages.lasting:
            shared = [max(count, self.held_prefix(request)[1]) for request, count in zip(requests, shared, strict=True)]
        wanted = []
        for window, pool in zip(self.windows, self.pages.pools, strict=True):
            needs = [
                self._pages_needed(request, count, window) for request, count in zip(requests, shared, strict=True)
            ]
            wanted.append(sum(sorted(needs)[-most_rows:]) + len(pool.cached))
        self.pages.grow_towards(wanted)
        self._needed_bytes = min(self.pages.bytes_of(wanted), self.device_bytes)

    def held_prefix(self, request: Request) -> tuple[list[Node], int]:
        """The longest prefix that every group of layers has the pages to continue from: its nodes, and its length."""
        path, length = self.pages.index.match(page_keys(request, request.final_length - 1))
        length, _ = request.block_around(length)
        while (gap := self._last_gap(path, length)) is not None:
            length, _ = request.block_around(gap * self.page_size)
        return path[: ceil_div(length, self.page_size)], length

    def share(self, request: Request) -> None:
        """Gives a request that has no pages the longest prefix that the store holds."""
        path, length = self.held_prefix(request)
        request.pages = [[NO_PAGE] * len(path) for _ in self.windows]
        request.computed = length
        for number, window in enumerate(self.windows):
            for place in range(self._first_visible(length, window), len(path)):
                self.pages.pools[number].hold(path[place].pages[number])
                request.pages[number][place] = path[place].pages[number]
        if length % self.page_size and not self._own_last_page(request):
            self.release(request)
            request.pages = [[] for _ in self.windows]

    def reserve(self, request: Request, end: int, spare_pages: int = 0, is_alone: bool = False) -> bool:
        """Pages for a step up to token `end`. Layers with full attention get them for all of its tokens at once.

        Returns False, and changes nothing, unless `spare_pages` more are left for the other requests.
        """
        missing = [self._missing(request, number, end) for number in range(len(self.windows))]
        if not any(missing):
            return True
        for number, places in enumerate(missing):
            spare = spare_pages if self.windows[number] is None else 0
            if not self.pages.make_available(number, len(places) + spare, is_essential=is_alone):
                return False
        for number, places in enumerate(missing):
            pages = request.pages[number]
            for place in places:
                pages += [NO_PAGE] * (place + 1 - len(pages))
                pages[place] = self.pages.take(number)
        in_use = self.pages.bytes_of([len(pool.references) for pool in self.pages.pools])
        self._needed_bytes = max(self._needed_bytes, in_use)
        return True

    def commit(self, request: Request, computed: int, shares: bool) -> None:
        """Its first `computed` tokens are stored. With `shares`, other requests can find them from now on."""
        request.computed = computed
        if shares:
            self._publish(request)
        for number, window in enumerate(self.windows):
            if window is not None:
                self._drop_behind_window(request, number, window)

    def release(self, request: Request) -> None:
        """The last pages go first, so that they are the first to be reused."""
        self._publish(request)
        for number, pages in enumerate(request.pages):
            for page in reversed(pages):
                if page != NO_PAGE:
                    self.pages.drop(number, page)
        request.pages = []
        request.computed = 0

    def export(self, most_bytes: int | None = None) -> dict[str, Tensor]:
        tensors = archive.export(self.pages, most_bytes)
        if self.format.has_scales and None not in self.scales:
            tensors["scales"] = torch.tensor(self.scales, dtype=torch.float32, device="cpu")
        return tensors

    def restore(self, tensors: dict[str, Tensor]) -> None:
        archive.restore(self.pages, tensors)
        if "scales" in tensors:
            self.scales = [Scales(*pair) for pair in tensors["scales"].tolist()]

    def destination(self, layer: int, step: Step) -> Destination | None:
        """The caller's write takes no scales."""
        if self.layers[layer].source is not None or self.scales[layer] != Scales():
            return None
        return self._destination(layer, step)

    def attend(self, layer: int, q: Tensor, k: Tensor, v: Tensor, step: Step, scoring: Scoring, module: Any) -> Tensor:
        spec = self.layers[layer]
        owner = layer if spec.source is None else spec.source
        numbers = self.pages.groups_of[layer]
        pools = [self.pages.groups[number].tensors[owner] for number in numbers]
        tables = [step.tensors[f"table{number}"] for number in numbers]
        k_cache, v_cache = pools[-1]
        pages = paged_attend.Pages(k_cache, v_cache, tables[0], self._write_scaled(layer, k, v, step))
        is_prefill = "cu_seqlens" in step.tensors
        if len(numbers) > 1:
            pages = pages._replace(sealed=pools[0][0], open_table=tables[1])
            if spec.source is None:
                paged_attend.seal(k, v, pages, step.tensors)
        if is_prefill and (spec.window is not None or pages.sealed is not None):
            return paged_attend.over_pages_and_chunk(q, k, v, pages, step.tensors, spec.window, scoring)
        if spec.window is None and "run_table" in step.tensors:
            return paged_attend.over_shared_prefixes(q, pages, step.tensors, scoring)
        return paged_attend.over_pages(q, pages, step.tensors, spec.window, scoring)

    def keeps_latents(self, layer: int) -> bool:
        return self.layers[layer].is_latent

    def attend_to_latents(
        self,
        layer: int,
        q: Tensor,
        keys: Tensor,
        step: Step,
        scoring: Scoring,
        expansion: latent.Expansion,
        module: Any,
    ) -> Tensor:
        dtype = self.layers[layer].dtype  # under autocast, rotary embedding leaves the queries and keys in fp32
        q = q.to(dtype)
        keys = keys.to(dtype)
        scales = self.scales[layer] or self.format.choose_scales(keys, keys)
        self.scales[layer] = scales
        k_cache, _, slots = self._destination(layer, step)
        write_kv(keys, None, k_cache, None, slots, k_scale=scales.k)
        if "key_slots" in step.tensors:
            stored = check.as_words(k_cache).flatten(0, 1)[step.tensors["key_slots"]].view(k_cache.dtype)
            return latent.over_expanded(q, stored.to(dtype) * scales.k, expansion, step.tensors, scoring)

        table = step.tensors[f"table{self.pages.groups_of[layer][0]}"]
        pages = paged_attend.Pages(k_cache, k_cache[..., : expansion.rank], table, scales)
        if "run_table" in step.tensors:
            out = paged_attend.over_shared_prefixes(expansion.absorb(q), pages, step.tensors, scoring)
        else:
            out = paged_attend.over_pages(expansion.absorb(q), pages, step.tensors, None, scoring)
        return expansion.values_of(out)

    def _destination(self, layer: int, step: Step) -> Destination:
        number = self.pages.groups_of[layer][-1]
        k_cache, v_cache = self.pages.groups[number].tensors[layer]
        return Destination(k_cache, v_cache, step.tensors[f"slots{number}"])

    def _write_scaled(self, layer: int, k: Tensor, v: Tensor, step: Step) -> Scales:
        """Writes the tokens, if `destination` did not let the caller do so. Returns the layer's scales."""
        source = self.layers[layer].source
        is_written = source is not None or self.scales[layer] == Scales()
        scales = self.scales[layer if source is None else source] or self.format.choose_scales(k, v)
        self.scales[layer] = scales
        if not is_written:
            write_kv(k, v, *self._destination(layer, step), k_scale=scales.k, v_scale=scales.v)
        return scales

    def _pages_needed(self, request: Request, shared: int, window: int | None) -> int:
        total = request.prompt_length + min(request.max_new_tokens, FIRST_ROOM)
        own = ceil_div(total, self.page_size) - shared // self.page_size
        if window is None:
            return own
        windows = 1 + len(set(request.branch_points))
        return min(
            own, windows * (ceil_div(window, self.page_size) + 1) + ceil_div(self._margin(window), self.page_size)
        )

    def _margin(self, window: int) -> int:
        """A window of one token, as open pages have, needs no earlier ones to go on from the start of a page."""
        return QUESTION_TOKENS if self.pages.lasting and window > 1 else 0

    def _first_visible(self, index: int, window: int | None) -> int:
        """The first page that the token at this index sees."""
        return 0 if window is None else max(index - window + 1, 0) // self.page_size

    def _last_gap(self, path: list[Node], length: int) -> int | None:
        """The last page that some group would need to continue from `length` tokens, and does not have."""
        for place in reversed(range(ceil_div(length, self.page_size))):
            for page, window in zip(path[place].pages, self.windows, strict=True):
                if page == NO_PAGE and place >= self._first_visible(length, window):
                    return place
        return None

    def _own_last_page(self, request: Request) -> bool:
        groups = range(len(self.windows))
        if not all(self.pages.make_available(number, 1, is_essential=False) for number in groups):
            return False
        for number, pages in enumerate(request.pages):
            source = pages[-1]
            pages[-1] = self.pages.take(number)
            if source != NO_PAGE:
                self.pages.copy_later(number, source, pages[-1])
                self.pages.drop(number, source)
        return True

    def _missing(self, request: Request, number: int, end: int) -> list[int]:
        pages = request.pages[number]
        window = self.windows[number]
        if window is None or request.is_decoding:
            return list(range(len(pages), ceil_div(max(end, len(request.tokens)), self.page_size)))
        places = range(request.computed // self.page_size, ceil_div(end, self.page_size))
        absent = [place for place in places if place >= len(pages) or pages[place] == NO_PAGE]
        return [place for place in absent if self._is_worth_keeping(request, place, end, window)]

    def _is_worth_keeping(self, request: Request, place: int, computed: int, window: int) -> bool:
        """Whether a page lies in the window of this request's next token, or of another that will share its prompt."""
        if place >= self._first_visible(computed - self.rewind_tokens - 1, window):
            return True
        if request.new_count:
            return False
        if place >= self._first_visible(request.prompt_length - self._margin(window) - 1, window):
            return True
        return any(
            self._first_visible(point, window) <= place <= point // self.page_size for point in request.branch_points
        )

    def _drop_behind_window(self, request: Request, number: int, window: int) -> None:
        pages = request.pages[number]
        first_kept = self._first_visible(request.computed - self.rewind_tokens - 1, window)
        if first_kept == 0 or (request.new_count > 1 and pages[first_kept - 1] == NO_PAGE and request.is_decoding):
            return
        for place in range(first_kept):
            if pages[place] != NO_PAGE and not self._is_worth_keeping(request, place, request.computed, window):
                self.pages.drop(number, pages[place])
                pages[place] = NO_PAGE

    def _publish(self, request: Request) -> None:
        self.pages.copy_now()
        keys = page_keys(request, request.shareable_length)
        for number, page in self.pages.index.insert(keys, request.pages):
            self.pages.pools[number].forget(page)
