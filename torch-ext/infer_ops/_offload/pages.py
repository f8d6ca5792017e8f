"""Tensors `[B, tokens, H, D]` that grow in host memory, and those that grow on the device."""

import contextlib
import copy
import itertools
import math
import mmap
from collections.abc import Sequence

import torch
from torch import Tensor

from .._runtime.sizes import ceil_div
from .pinned import PinnedMemory
from .staging import copy_stream

HOST_GROWTH = 1.125
DEVICE_GROWTH = 1.25
LEAST_GROWTH_BYTES = 2**16
# Addresses are set aside for so many times the first tokens. They cost nothing, but the system limits one request.
RESERVED_TIMES = 64
MOST_RESERVED_BYTES = 2**33


class HostTensors:
    """Each has its tokens outermost, so that a run of them is one dense copy. A *region* is a run pinned at once."""

    def __init__(self, like: Sequence[Tensor]) -> None:
        self.device = like[0].device
        self._dtype = like[0].dtype
        self._shapes = [(len(tensor), *tensor.shape[2:]) for tensor in like]
        self._sizes = [math.prod(shape) * self._dtype.itemsize for shape in self._shapes]  # of a token, in bytes
        self.token_bytes = max(sum(self._sizes), 1)
        self._region_multiple = mmap.PAGESIZE // math.gcd(mmap.PAGESIZE, *self._sizes)
        self._memory: list[PinnedMemory] = []
        self._bounds = [0]  # of the regions
        self._reserved = 0

    def __deepcopy__(self, memo: dict[int, object]) -> "HostTensors":
        """A plain copy would not be pinned."""
        twin = copy.copy(self)
        if self.capacity:
            twin._move(self.capacity)
        return twin

    @property
    def capacity(self) -> int:
        return self._bounds[-1]

    def reserve(self, tokens: int) -> None:
        if tokens <= self.capacity:
            return
        least = self.capacity + LEAST_GROWTH_BYTES // self.token_bytes
        wanted = max(tokens, least, int(self.capacity * HOST_GROWTH))
        capacity = ceil_div(wanted, self._region_multiple) * self._region_multiple
        if capacity > self._reserved:
            self._move(capacity)
            return
        for memory, size in zip(self._memory, self._sizes, strict=True):
            memory.pin(capacity * size)
        self._bounds = [*self._bounds, capacity]

    def write(self, first: int, tensors: Sequence[Tensor]) -> None:
        """On the copy stream, so that it comes before every staged read and holds up no other work."""
        end = first + tensors[0].shape[1]
        self.reserve(end)
        sources = [tensor.transpose(0, 1).contiguous() for tensor in tensors]
        with self._after_compute(sources):
            for span in self._spans(first, end):
                for target, source in zip(self._views(span), sources, strict=True):
                    own = source[span.start - first : span.stop - first]
                    target.transpose(0, 1).copy_(own, non_blocking=self.device.type == "cuda")

    def pieces(self, tokens: int) -> list[list[Tensor]]:
        """The first tokens as tensors of the host, one region at a time."""
        return [self._views(span) for span in self._spans(0, tokens)]

    def mapped(self) -> list[Tensor]:
        """The whole capacity, as tensors of a device that passes `can_map`."""
        return self._shaped([memory.mapped() if memory.pinned else None for memory in self._memory], self.capacity)

    def order_reads(self) -> None:
        """Later work on the current stream sees what has been written."""
        if self.device.type == "cuda":
            torch.cuda.current_stream(self.device).wait_stream(copy_stream(self.device))

    def wait(self) -> None:
        """The host sees what has been written."""
        if self.device.type == "cuda":
            copy_stream(self.device).synchronize()

    def _spans(self, first: int, end: int) -> list[slice]:
        cuts = [first, *(bound for bound in self._bounds if first < bound < end), end]
        return [slice(start, stop) for start, stop in itertools.pairwise(cuts) if start < stop]

    def _views(self, span: slice) -> list[Tensor]:
        pairs = zip(self._memory, self._sizes, strict=True)
        flat = [memory.bytes[span.start * size : span.stop * size] for memory, size in pairs]
        return self._shaped(flat, span.stop - span.start)

    def _shaped(self, flat: Sequence[Tensor | None], tokens: int) -> list[Tensor]:
        """None stands for a tensor without columns."""
        tensors = []
        for own, shape in zip(flat, self._shapes, strict=True):
            if own is None:
                own = torch.empty(0, dtype=torch.int64, device=self.device)
            tensors.append(own.view(self._dtype).view(tokens, *shape).transpose(0, 1))
        return tensors

    def _move(self, capacity: int) -> None:
        """To new addresses, with room to grow."""
        reserved = max(min(RESERVED_TIMES * capacity, MOST_RESERVED_BYTES // self.token_bytes), 2 * capacity)
        moved = [PinnedMemory(max(reserved * size, 1), self.device) for size in self._sizes]
        for memory, size in zip(moved, self._sizes, strict=True):
            memory.pin(capacity * size)
        self.wait()
        for new, old, size in zip(moved, self._memory, self._sizes, strict=False):
            new.bytes[: self.capacity * size] = old.bytes[: self.capacity * size]
        vars(self).update(_memory=moved, _bounds=[0, capacity], _reserved=reserved)  # at once, in case of an interrupt

    def _after_compute(self, sources: list[Tensor]) -> contextlib.AbstractContextManager[None]:
        if self.device.type != "cuda":
            return contextlib.nullcontext()
        stream = copy_stream(self.device)
        stream.wait_stream(torch.cuda.current_stream(self.device))
        for source in sources:
            source.record_stream(stream)
        return torch.cuda.stream(stream)


class TieredTensors:
    """The first tokens stay on the device, as far as `budget` bytes allow, and the rest go to the host."""

    def __init__(self, like: Sequence[Tensor], budget: int) -> None:
        self.host = HostTensors(like)
        self.resident = [tensor.new_empty(len(tensor), 0, *tensor.shape[2:]) for tensor in like]
        self.room = budget // self.host.token_bytes

    @property
    def device_bytes(self) -> int:
        return sum(tensor.nbytes for tensor in self.resident)

    @property
    def host_bytes(self) -> int:
        return self.host.capacity * self.host.token_bytes

    def split(self, tokens: int) -> tuple[int, int]:
        """How many of the first tokens are on the device, and how many on the host."""
        return min(tokens, self.room), max(tokens - self.room, 0)

    def write(self, first: int, tensors: Sequence[Tensor]) -> None:
        count = tensors[0].shape[1]
        staying = max(min(self.room - first, count), 0)
        if staying:
            for index, tensor in enumerate(tensors):
                self._keep(index, first, tensor[:, :staying])
        if staying < count:
            self.host.write(first + staying - self.room, [tensor[:, staying:] for tensor in tensors])

    def read(self, tokens: int) -> list[Tensor]:
        """A copy of the first tokens, on the host."""
        on_device, on_host = self.split(tokens)
        self.host.wait()
        pieces = [[tensor[:, :on_device].cpu() for tensor in self.resident], *self.host.pieces(on_host)]
        return [torch.cat(parts, 1) for parts in zip(*pieces, strict=True)]

    def fill(self, tensors: Sequence[Tensor]) -> None:
        """From tensors on the host, which may be larger than the device's memory. It must be empty."""
        on_device, on_host = self.split(tensors[0].shape[1])
        self.resident = [tensor[:, :on_device].to(self.host.device, copy=True).contiguous() for tensor in tensors]
        self.host.reserve(on_host)
        for piece in self.host.pieces(on_host):
            for target, tensor in zip(piece, tensors, strict=True):
                target.copy_(tensor[:, on_device:])

    def _keep(self, index: int, first: int, new: Tensor) -> None:
        old = self.resident[index]
        end = first + new.shape[1]
        if old.shape[1] < end:
            wanted = int(end * DEVICE_GROWTH) + LEAST_GROWTH_BYTES // self.host.token_bytes
            grown = old.new_empty(len(old), min(wanted, self.room), *old.shape[2:])
            grown[:, :first] = old[:, :first]
            self.resident[index] = grown
        self.resident[index][:, first:end] = new
