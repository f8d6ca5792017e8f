"""Compiles the kernels that some calls would launch, several at a time, without running them."""

import concurrent.futures
import contextlib
import os
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch

from . import driver, private

# About a sixth of a compilation holds the GIL. More threads would only compete for it, and delay the slowest kernels.
MAX_THREADS = 6


def precompile(calls: Iterable[Callable[[], object]], device: torch.device) -> None:
    """The calls whose kernels take longest to compile should come first."""
    if device.type != "cuda":  # the interpreter has nothing to compile, but the calls still check their arguments
        list(_dry_launches(calls))
        return
    from triton import AsyncCompileMode

    threads = min(os.cpu_count() or 1, MAX_THREADS)
    with torch.cuda.device(device), concurrent.futures.ThreadPoolExecutor(threads) as pool:
        with AsyncCompileMode(pool):
            launches = _one_of_each_variant(_dry_launches(calls), device.index)
            pending = [launch.kernel.run(grid=(1,), warmup=True, **launch.arguments) for launch in launches]
            # The last kernels are quick to compile, so they load while the first ones still compile.
            loads = [pool.submit(_load, _when_compiled(kernel), device) for kernel in reversed(pending)]
        for load in loads:
            load.result()


def _dry_launches(calls: Iterable[Callable[[], object]]) -> Iterator[driver.Launch]:
    for call in calls:
        with driver.record(dry=True) as tape:
            call()
        yield from tape.launches


def _one_of_each_variant(launches: Iterable[driver.Launch], gpu: int) -> Iterator[driver.Launch]:
    """Triton 3.6 is slow to recognise a kernel that it is still compiling."""
    seen = set()
    for launch in launches:
        variant = private.variant(launch.kernel, launch.arguments, gpu)
        if variant not in seen:
            seen.add(variant)
            yield launch


def _when_compiled(kernel: Any) -> Any:
    """Triton returns a future, unless it had compiled the kernel before."""
    return kernel.result() if hasattr(kernel, "result") else kernel


def _load(compiled: Any, device: torch.device) -> None:
    from triton import OutOfResources

    with torch.cuda.device(device), contextlib.suppress(OutOfResources):  # a real call then takes smaller tiles
        private.load(compiled)
