"""Replays a step as a CUDA graph."""

import functools
import warnings
from collections.abc import Callable

import torch
from torch import Tensor

from .forward import TURN

SYNC_WARNING = "called a synchronizing CUDA operation"


class Replayer:
    """Each call takes one step: the first runs eagerly, the second is captured, and all from then on are replayed.

    The step must keep its shapes and change its state in place. One that waits for the host stays eager.
    """

    def __init__(self, step: Callable[[], Tensor], device: torch.device, may_capture: bool) -> None:
        self.step, self.device, self.may_capture = step, device, may_capture and device.type == "cuda"
        self.is_warm = False
        self.graph: torch.cuda.CUDAGraph | None = None

    def __call__(self) -> Tensor:
        """The result holds until the next call."""
        if not self.may_capture:
            return self.step()
        with TURN, torch.cuda.device(self.device):
            if not self.is_warm:
                return self._warm_up()
            if self.graph is None:
                self.graph = torch.cuda.CUDAGraph()
                with torch.cuda.graph(self.graph, stream=_side_stream(self.device), capture_error_mode="thread_local"):
                    self.result = self.step()  # recorded, not run
            self.graph.replay()
        return self.result

    def _warm_up(self) -> Tensor:
        """Compiles the kernels, and watches for a sync: a capture that fails on one cannot be cleanly undone."""
        current, side, mode = torch.cuda.current_stream(), _side_stream(self.device), torch.cuda.get_sync_debug_mode()
        side.wait_stream(current)
        with warnings.catch_warnings(record=True) as caught, torch.cuda.stream(side):
            warnings.simplefilter("always")
            torch.cuda.set_sync_debug_mode("warn")
            try:
                result = self.step()
            finally:
                torch.cuda.set_sync_debug_mode(mode)
                current.wait_stream(side)
        self.is_warm, self.may_capture = True, not any(SYNC_WARNING in str(each.message) for each in caught)
        return result


@functools.cache
def _side_stream(device: torch.device) -> torch.cuda.Stream:
    """One for all calls, since cuBLAS keeps a workspace for each stream that it has seen."""
    return torch.cuda.Stream(device)
