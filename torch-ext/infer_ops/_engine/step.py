"""One forward pass: as the scheduler plans it on the host, and as the model meets it on the device."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from .._runtime.sizes import ceil_div
from .media import Inputs
from .request import Request, Variant

ALIGNMENT = 16  # kernels are compiled for whether an address is a multiple of this

Arrays = dict[str, np.ndarray]
Layout = tuple[tuple[str, tuple[int, ...], Any], ...]  # each array's name, shape and dtype

_DTYPES = {np.dtype(np.int64): torch.int64, np.dtype(np.int32): torch.int32, np.dtype(np.float32): torch.float32}


class Work(NamedTuple):
    """The model reads a request's tokens from `start` to `end`, and then its `drafts`."""

    request: Request
    start: int
    end: int
    drafts: tuple[int, ...] = ()


@dataclass
class Plan:
    works: list[Work]
    variant: Variant
    is_decode: bool
    # `tokens` and `positions` are `[rows, width]` when decoding, and else `[1, tokens]`, one request after another.
    # `positions` may have a first dimension more, for its axes. `columns`, if there, is each token's in a padded batch.
    # `keep` lists the columns whose logits are wanted, unless all are. The other arrays are the store's.
    arrays: Arrays
    sampled: list[Work]  # the works that get tokens. Their logits come in this order
    may_capture: bool = False
    logit_rows: list[int] | None = None  # those of the sampled works, unless they are the first
    embeds: Tensor | None = None
    media: Inputs | None = None  # their places count through the rows of `tokens`
    pending: list[tuple[int, Request]] = field(default_factory=list)  # places in `tokens` that the last step fills


class Step(NamedTuple):
    """The tensors are the plan's arrays. Under a CUDA graph, they stay at their addresses."""

    tensors: dict[str, Tensor]
    variant: Variant
    embeds: Tensor | None = None
    media: Inputs | None = None

    @property
    def tokens(self) -> Tensor:
        return self.tensors["tokens"]

    @property
    def positions(self) -> Tensor:
        return self.tensors["positions"]

    @property
    def keep(self) -> Tensor | None:
        return self.tensors.get("keep")


def layout_of(arrays: Arrays) -> Layout:
    return tuple((name, array.shape, array.dtype) for name, array in arrays.items())


class Buffers:
    """Device tensors for some arrays, in one allocation, so that a single copy fills them all."""

    def __init__(self, arrays: Arrays, device: torch.device) -> None:
        self._spans = []
        end = 0
        for array in arrays.values():
            self._spans.append(slice(end, end + array.nbytes))
            end += ceil_div(array.nbytes, ALIGNMENT) * ALIGNMENT
        self._memory = torch.empty(end, dtype=torch.uint8, device=device)
        self.tensors = {
            name: self._memory[span].view(_DTYPES[array.dtype]).view(array.shape)
            for (name, array), span in zip(arrays.items(), self._spans, strict=True)
        }

    def fill(self, arrays: Arrays) -> None:
        """Does not wait for the device. torch keeps the pinned memory until the copy has ended."""
        is_cuda = self._memory.is_cuda
        host = torch.empty(len(self._memory), dtype=torch.uint8, device="cpu", pin_memory=is_cuda)
        host_bytes = host.numpy()
        for array, span in zip(arrays.values(), self._spans, strict=True):
            host_bytes[span] = array.reshape(-1).view(np.uint8)
        self._memory.copy_(host, non_blocking=is_cuda)


def upload(arrays: Arrays, device: torch.device) -> dict[str, Tensor]:
    buffers = Buffers(arrays, device)
    buffers.fill(arrays)
    return buffers.tensors


class Download:
    """Brings tensors to the host. Reading them waits only for the work that was queued before them."""

    def __init__(self, *tensors: Tensor) -> None:
        self._copied = None
        self._tensors = tensors
        if tensors[0].is_cuda:
            self._tensors = tuple(tensor.to("cpu", non_blocking=True) for tensor in tensors)
            self._copied = torch.cuda.Event()
            self._copied.record()

    def read(self) -> list[Any]:
        if self._copied is not None:
            self._copied.synchronize()
        return [tensor.tolist() for tensor in self._tensors]
