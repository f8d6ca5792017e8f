"""The staging buffers that the layers of a cache share."""

import weakref
from typing import Any

import torch

from .staging import Stager


class Link:
    """The buffers are made when a prompt first needs them, and go when it has been read."""

    def __init__(self, workspace: int) -> None:
        self.workspace = workspace
        self.stager: Stager | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy of the cache starts without buffers."""
        return Link, (self.workspace,)

    def stager_for(self, device: torch.device, chunk_bytes: int) -> Stager:
        if self.stager is not None and (self.stager.device != device or self.stager.chunk_bytes < chunk_bytes):
            self.release()  # frees the smaller buffers first
        if self.stager is None:
            stager = Stager(device, chunk_bytes)
            if stager.stream is not None:
                # A prefetch may outlive the cache, and must end before the buffers' memory is reused.
                weakref.finalize(stager, stager.stream.synchronize).atexit = False
            self.stager = stager
        return self.stager

    def release(self) -> None:
        """Also drops what was prefetched."""
        self.stager = None
