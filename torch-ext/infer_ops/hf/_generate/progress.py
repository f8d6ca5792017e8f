"""Shows that kernels are being compiled, so that a first call does not seem to hang."""

import contextlib
import time
import weakref
from collections.abc import Iterator
from typing import Any

from tqdm.auto import tqdm

from ..._runtime import driver

QUIET_SECONDS = 3.0  # loading kernels from Triton's cache takes less

_seen: weakref.WeakSet[Any] = weakref.WeakSet()


class CompileCounter:
    def __init__(self) -> None:
        self._count = 0
        self._start = 0.0
        self._bar: Any = None

    def note(self, kernel: Any) -> None:
        if kernel is None or kernel in _seen:  # the interpreter compiles nothing
            return
        _seen.add(kernel)
        self._count += 1
        if self._count == 1:
            self._start = time.monotonic()
        if self._bar is not None:
            self._bar.update()
        elif time.monotonic() - self._start >= QUIET_SECONDS:
            self._bar = tqdm(desc="Compiling GPU kernels", initial=self._count, unit=" kernels", leave=False)

    def close(self) -> None:
        if self._bar is not None:
            self._bar.close()


@contextlib.contextmanager
def compiling_shown() -> Iterator[None]:
    """Follows transformers' switch for progress bars."""
    from transformers.utils.logging import is_progress_bar_enabled

    counter = CompileCounter()
    earlier = driver.this_thread.on_launch
    try:
        if is_progress_bar_enabled():
            driver.this_thread.on_launch = counter.note
        yield
    finally:
        driver.this_thread.on_launch = earlier
        counter.close()
