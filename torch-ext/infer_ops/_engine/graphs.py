"""Captures a function as a CUDA graph. A capture that fails is undone."""

import contextlib
import threading
from collections.abc import Callable, Iterator
from typing import Any

import torch

from .._runtime import private

_streams = threading.local()  # cuBLAS keeps a workspace for each stream that it has seen, so a thread keeps its own
_generator_swap = threading.Lock()


def can_capture(device: torch.device) -> bool:
    return device.type == "cuda"


def new_pool() -> Any:
    """Graphs that never run at the same time can share one pool of memory."""
    return torch.cuda.graph_pool_handle()


def capture(function: Callable[[], None], device: torch.device, pool: Any) -> Any:
    """Records the function's work without running it. Raises if it waits for the device, or another thread does."""
    graph = torch.cuda.CUDAGraph()
    # Autocast's copies of the weights end with its block, and a graph does not.
    autocast = torch.autocast(
        "cuda", torch.get_autocast_dtype("cuda"), torch.is_autocast_enabled("cuda"), cache_enabled=False
    )
    with torch.cuda.stream(_side_stream(device)), autocast:
        try:
            with _generator_left_out(device):
                graph.capture_begin(pool, capture_error_mode="thread_local")
            function()
            graph.capture_end()
        except BaseException:
            _abandon(graph, device, pool)
            raise
    return graph


def _abandon(graph: Any, device: torch.device, pool: Any) -> None:
    with contextlib.suppress(RuntimeError):
        graph.capture_end()
    with contextlib.suppress(RuntimeError):  # torch does this only where the capture was still valid
        private.end_allocating_to_pool(device.index, pool)


@contextlib.contextmanager
def _generator_left_out(device: torch.device) -> Iterator[None]:
    """A capture takes over the state of the default generator as it begins, and other threads then cannot draw from it.

    So it is given a copy. A step draws no random numbers.
    """
    generator = torch.cuda.default_generators[device.index]
    with _generator_swap:
        state = generator.graphsafe_get_state()
        try:
            generator.graphsafe_set_state(generator.clone_state())
            yield
        finally:
            generator.graphsafe_set_state(state)


def _side_stream(device: torch.device) -> torch.cuda.Stream:
    streams = vars(_streams)
    if str(device) not in streams:
        streams[str(device)] = torch.cuda.Stream(device)
    return streams[str(device)]
