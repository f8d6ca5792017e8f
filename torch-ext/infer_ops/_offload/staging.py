"""Brings chunks of host KV to the device through a ring of buffers, on a stream of its own."""

import collections
import contextlib
import functools
import itertools
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._runtime import private
from .._runtime.sizes import ceil_div
from .plan import BUFFERS

# Pageable or strided memory goes through pinned bounce buffers, which are small enough to stay in the CPU's cache.
BOUNCE_BYTES = 2**24  # torch pins memory in powers of two
BOUNCE_BUFFERS = 2
ALIGNMENT = 256

Pair = tuple[Tensor, Tensor]
Chunk = Sequence[Pair]
"""Keys and values `[B, tokens, H, D]` on the host, in pieces that follow one another and are stored alike."""


class Staged(NamedTuple):
    source: list[tuple[int, torch.Size]]
    slot: int
    k: Tensor
    v: Tensor


@functools.cache
def copy_stream(device: torch.device) -> torch.cuda.Stream:
    return torch.cuda.Stream(device)


class Stager:
    """Two events order each buffer: `filled` comes before its reader, and `read` before its refill.

    Stagers share no buffers, so an abandoned one cannot disturb the next. Without CUDA, copies are plain.
    """

    def __init__(self, device: torch.device, chunk_bytes: int) -> None:
        self.device = device
        self.stream = copy_stream(device) if device.type == "cuda" else None
        size = ceil_div(chunk_bytes + ALIGNMENT, ALIGNMENT) * ALIGNMENT
        self.buffers = torch.empty(BUFFERS, size, dtype=torch.uint8, device=device)
        self.chunk_bytes = chunk_bytes
        self.uses = 0
        self.bounces = 0
        self.ahead: collections.deque[Staged] = collections.deque()
        self.bounce: list[tuple[Tensor, torch.cuda.Event]] = []
        if self.stream is not None:
            self.filled = [torch.cuda.Event() for _ in range(BUFFERS)]
            self.read = [torch.cuda.Event() for _ in range(BUFFERS)]
            # Earlier work may still use the buffers' memory, or be writing the KV to the host.
            self.stream.wait_stream(torch.cuda.current_stream(device))
            self.started = self.stream.record_event()

    @contextlib.contextmanager
    def staged(self, chunk: Chunk) -> Iterator[Pair]:
        """The chunk on the device, for work that is queued on the current stream inside the block."""
        if self.ahead and self.ahead[0].source != _identify(chunk):
            self.ahead.clear()
        _, slot, k, v = self.ahead.popleft() if self.ahead else self._fill(chunk)
        if self.stream is None:
            yield k, v
            return
        compute = torch.cuda.current_stream(self.device)
        compute.wait_event(self.filled[slot])
        try:
            yield k, v
        finally:
            self.read[slot].record(compute)

    def prefetch(self, chunks: Iterable[Chunk]) -> None:
        """Starts on the chunks that will be asked for next. Call `forget` if their memory is rewritten before that."""
        self.forget()
        self.ahead.extend(self._fill(chunk) for chunk in itertools.islice(chunks, BUFFERS))

    def forget(self) -> None:
        self.ahead.clear()

    def finish(self) -> None:
        """Waits for the copies. The host memory may then change, and the buffers may go back to the allocator."""
        if self.stream is not None:
            self.stream.record_event().synchronize()

    def _fill(self, chunk: Chunk) -> Staged:
        slot = self.uses % BUFFERS
        self.uses = self.uses + 1
        tokens = sum(k.shape[1] for k, _ in chunk)
        k_pieces, v_pieces = zip(*chunk, strict=True)
        by_token = _is_token_major(k_pieces[0])
        memory = self.buffers.view(k_pieces[0].dtype)
        k_start = slot * self.buffers.shape[1]
        k = _carve(memory, k_start, k_pieces[0], tokens, by_token)
        v_start = k_start + ceil_div(k.nbytes, ALIGNMENT) * ALIGNMENT
        v = _carve(memory, v_start, v_pieces[0], tokens, by_token)
        with self._filling(slot):
            self._copy_pieces(k, k_pieces, by_token)
            self._copy_pieces(v, v_pieces, by_token)
        return Staged(_identify(chunk), slot, k, v)

    def _copy_pieces(self, target: Tensor, pieces: Sequence[Tensor], by_token: bool) -> None:
        if target.numel() == 0:
            return
        token_axis = 1
        if by_token:
            token_axis = 0
            target = target.transpose(0, 1)
            pieces = [piece.transpose(0, 1) for piece in pieces]
        places = target.split_with_sizes([piece.shape[token_axis] for piece in pieces], token_axis)
        if self.stream is not None and places[0].is_contiguous() and is_direct(pieces[0]):
            private.copy_each(places, pieces, non_blocking=True)
        else:
            for place, piece in zip(places, pieces, strict=True):
                self._copy(place, piece)

    @contextlib.contextmanager
    def _filling(self, slot: int) -> Iterator[None]:
        if self.stream is None:
            yield
            return
        self.stream.wait_event(self.read[slot])
        with torch.cuda.stream(self.stream):
            yield
        self.filled[slot].record(self.stream)

    def _copy(self, target: Tensor, source: Tensor) -> None:
        if self.stream is None:
            target.copy_(source)
            return
        pinned = source.is_pinned()
        if target.is_contiguous() and is_direct(source):
            target.copy_(source, non_blocking=True)
        elif not target.is_contiguous() or source[0].nbytes > BOUNCE_BYTES or (pinned and _has_long_rows(source)):
            for row in range(len(source)):
                self._copy(target[row], source[row])
        else:
            if pinned:
                self.started.synchronize()
            step = BOUNCE_BYTES // source[0].nbytes
            for place, piece in zip(target.split(step), source.split(step), strict=True):
                self._bounce(place, piece)

    def _bounce(self, target: Tensor, source: Tensor) -> None:
        if len(self.bounce) < BOUNCE_BUFFERS:
            memory = torch.empty(BOUNCE_BYTES, dtype=torch.uint8, device="cpu", pin_memory=True)
            self.bounce.append((memory, torch.cuda.Event()))
        memory, sent = self.bounce[self.bounces % BOUNCE_BUFFERS]
        self.bounces = self.bounces + 1
        sent.synchronize()
        pinned = memory[: source.nbytes].view(source.dtype).view(source.shape)
        pinned.copy_(source)
        target.copy_(pinned, non_blocking=True)
        sent.record(self.stream)


def key_bytes(k: Tensor, v: Tensor) -> int:
    """Of one token's key and value."""
    return k.shape[-2] * (k.shape[-1] + v.shape[-1]) * k.element_size()


def is_direct(*sources: Tensor) -> bool:
    """The link runs at full rate, and without holding up the host, only from pinned and dense memory."""
    return all(source.is_contiguous() and source.is_pinned() for source in sources)


def _identify(chunk: Chunk) -> list[tuple[int, Any]]:
    return [(k.data_ptr(), k.shape) for k, _ in chunk]


def _is_token_major(tensor: Tensor) -> bool:
    return tensor.shape[0] > 1 and 0 < tensor.stride(0) < tensor.stride(1)


def _has_long_rows(tensor: Tensor) -> bool:
    """Whether a copy for each row is quicker than gathering them on the host."""
    return tensor[0].is_contiguous() and (len(tensor) == 1 or tensor[0].nbytes >= 2**17)


def _carve(memory: Tensor, first_byte: int, like: Tensor, tokens: int, by_token: bool) -> Tensor:
    """A dense `[B, tokens, H, D]` in `memory`, with the tokens outermost if `by_token`."""
    rows, _, heads, dim = like.shape
    if by_token:
        strides = (heads * dim, rows * heads * dim, dim, 1)
    else:
        strides = (tokens * heads * dim, heads * dim, dim, 1)
    return memory.as_strided((rows, tokens, heads, dim), strides, first_byte // like.element_size())
