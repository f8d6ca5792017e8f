"""The one cache of earlier launches, and its one switch.

It holds the scripts of `replay`, and the compiled kernels that `driver.launch` finds by their `variant`.
"""

from typing import Any

import torch

from . import private

MAX_ENTRIES = 4096

# On ROCm, Triton also compiles a kernel for whether each tensor's storage is under 2 GiB, which no key here records.
_IS_ROCM = torch.version.hip is not None
_DEBUG_VARIABLE = private.encode_for_environment("INFER_OPS_DEBUG")
_ON = private.encode_for_environment("1")

entries: dict[tuple[Any, ...], Any] = {}


def is_on() -> bool:
    """While it is off, every call checks its arguments and goes through Triton's own launch."""
    return not _IS_ROCM and private.environment.get(_DEBUG_VARIABLE) != _ON


def remember(key: tuple[Any, ...], value: Any) -> None:
    if len(entries) >= MAX_ENTRIES:
        entries.clear()
    entries[key] = value
