"""The staging buffers that the layers of a cache share."""

import weakref
from typing import Any

import torch

from .staging import Stager, copy_stream


class Link:
    """A device's buffers are made when it first needs them."""

    def __init__(self, workspace: int) -> None:
        self.workspace = workspace
        self.is_decoding = False
        self.stagers: dict[torch.device, Stager] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy of the cache starts without buffers. The pages are copied after this, so writes must have ended."""
        self.settle()
        return Link, (self.workspace,)

    def switch(self, is_decoding: bool) -> None:
        """Decoding has longer chunks, whose buffers take the room of a prompt's partial results."""
        if is_decoding != self.is_decoding:
            self.settle()
            self.stagers = {}
            self.is_decoding = is_decoding

    def stager(self, device: torch.device, chunk_bytes: int) -> Stager:
        if device not in self.stagers or self.stagers[device].chunk_bytes < chunk_bytes:
            self.stagers.pop(device, None)  # frees the smaller buffers first
            stager = Stager(device, chunk_bytes)
            self.stagers[device] = stager
            if stager.stream is not None:
                # A prefetch may outlive the cache, and must end before the buffers' memory is reused.
                weakref.finalize(stager, stager.stream.synchronize).atexit = False
        return self.stagers[device]

    def settle(self) -> None:
        """Ends all copies, and drops what was prefetched."""
        for device, stager in self.stagers.items():
            stager.forget()
            if device.type == "cuda":
                copy_stream(device).synchronize()
