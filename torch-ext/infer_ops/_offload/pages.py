"""Keys and values that grow in host memory, one pinned page at a time. Nothing that is stored ever moves."""

import contextlib
import copy
from itertools import chain

import torch
from torch import Tensor

from .._runtime.sizes import ceil_div, power_of_two
from .staging import ALIGNMENT, Pair, copy_stream
from .stream import Segment

PAGE_BYTES = 2**23
MIN_PAGE_TOKENS = 64


class HostPages:
    """A page holds keys, then values, as `[tokens, B, H, D]`, so that any run of tokens is one dense copy."""

    def __init__(self, k: Tensor, v: Tensor) -> None:
        """For tokens shaped like `k` and `v`, which are `[B, tokens, H, D]`."""
        self.device = k.device
        self.dtype = k.dtype
        self.shapes = [(tensor.shape[0], *tensor.shape[2:]) for tensor in (k, v)]
        self.token_bytes = [rows * heads * dim * k.element_size() for rows, heads, dim in self.shapes]
        # A power of two, since torch's pinned allocator would round anything else up to one.
        self.page_bytes = max(PAGE_BYTES, power_of_two(MIN_PAGE_TOKENS * sum(self.token_bytes)))
        gap = ALIGNMENT if self.token_bytes[0] % ALIGNMENT else 0
        self.page_tokens = (self.page_bytes - gap) // max(sum(self.token_bytes), 1)
        self.pages: list[Pair] = []
        self.tokens = 0

    def __deepcopy__(self, memo: dict[int, object]) -> "HostPages":
        """A plain copy would not be pinned."""
        twin = copy.copy(self)
        twin.pages = [self._new_page() for _ in self.pages]
        for target, source in zip(chain(*twin.pages), chain(*self.pages), strict=True):
            target.copy_(source)
        return twin

    def append(self, k: Tensor, v: Tensor) -> None:
        """On the copy stream, so that it comes before every later read and holds up no other work."""
        while len(self.pages) * self.page_tokens < self.tokens + k.shape[1]:
            self.pages.append(self._new_page())
        sources = [k.transpose(0, 1).contiguous(), v.transpose(0, 1).contiguous()]
        with self._after_compute(sources):
            done = 0
            while done < k.shape[1]:
                index, first = divmod(self.tokens + done, self.page_tokens)
                count = min(self.page_tokens - first, k.shape[1] - done)
                for page, source in zip(self.pages[index], sources, strict=True):
                    target = page.transpose(0, 1)[first : first + count]
                    target.copy_(source[done : done + count], non_blocking=self.device.type == "cuda")
                done += count
        self.tokens += k.shape[1]

    def segment(self) -> Segment:
        whole, rest = divmod(self.tokens, self.page_tokens)
        pages = self.pages[:whole]
        if rest:
            k, v = self.pages[whole]
            pages.append((k[:, :rest], v[:, :rest]))
        return Segment(pages, on_host=True)

    def _new_page(self) -> Pair:
        memory = torch.empty(self.page_bytes, dtype=torch.uint8, device="cpu", pin_memory=self.device.type == "cuda")
        k_shape, v_shape = self.shapes
        k_bytes = self.page_tokens * self.token_bytes[0]
        v_bytes = self.page_tokens * self.token_bytes[1]
        v_start = ceil_div(k_bytes, ALIGNMENT) * ALIGNMENT
        k = memory[:k_bytes].view(self.dtype).view(self.page_tokens, *k_shape)
        v = memory[v_start : v_start + v_bytes].view(self.dtype).view(self.page_tokens, *v_shape)
        return k.transpose(0, 1), v.transpose(0, 1)

    def _after_compute(self, sources: list[Tensor]) -> contextlib.AbstractContextManager[None]:
        if self.device.type != "cuda":
            return contextlib.nullcontext()
        stream = copy_stream(self.device)
        stream.wait_stream(torch.cuda.current_stream(self.device))
        for source in sources:
            source.record_stream(stream)
        return torch.cuda.stream(stream)
