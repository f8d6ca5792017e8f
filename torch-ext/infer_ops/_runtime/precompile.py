"""Compiles the kernels that some calls would launch, on all cores, without running them."""

import concurrent.futures
import contextlib
import os
from collections.abc import Callable, Iterable
from typing import Any

import torch

from . import driver

MAX_THREADS = 16


def precompile(calls: Iterable[Callable[[], object]], device: torch.device) -> None:
    if device.type != "cuda":  # the interpreter has nothing to compile, but the calls still check their arguments
        with driver.record(dry=True):
            for call in calls:
                call()
        return
    from triton import AsyncCompileMode

    kernels: dict[int, Any] = {}
    threads = min(os.cpu_count() or 1, MAX_THREADS)
    with torch.cuda.device(device), concurrent.futures.ThreadPoolExecutor(threads) as pool:
        with AsyncCompileMode(pool):
            for call in calls:
                with driver.record(dry=True) as tape:
                    call()
                for kernel, _, arguments, options, _ in tape.launches:
                    compiled = kernel.run(*arguments, grid=(1,), warmup=True, **options)
                    kernels[id(compiled)] = compiled
        done = [x.result() if hasattr(x, "result") else x for x in kernels.values()]
        list(pool.map(lambda compiled: _load(compiled, device), {id(x): x for x in done}.values()))


def _load(compiled: Any, device: torch.device) -> None:
    """Triton builds a kernel's launcher, which may take a C compiler, when it is first asked for it."""
    from triton import OutOfResources

    with torch.cuda.device(device), contextlib.suppress(OutOfResources):  # a real call then takes smaller tiles
        _ = compiled.run
