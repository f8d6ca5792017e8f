"""Every private name of torch, Triton and Python that the package uses. A new release may change any of them.

Each is here because its public equivalent takes microseconds that a decode step cannot spare, or does not exist.
`tests/runtime/test_private.py` compares each with that equivalent.
"""

import os
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

import torch

_C: Any = torch._C

active_dispatch_modes: Callable[[], int] = _C._len_torch_dispatch_stack
copy_each: Callable[..., Any] = torch._foreach_copy_  # from one list of tensors into another

# A CPU build of torch lacks these four, and never calls them.
current_gpu: Any = getattr(_C, "_cuda_getDevice", None)
current_stream_handle: Any = getattr(_C, "_cuda_getCurrentRawStream", None)
end_allocating_to_pool: Any = getattr(_C, "_cuda_endAllocateToPool", None)
empty_strided_on_gpu: Any = getattr(_C._dynamo.guards, "_empty_strided_cuda", None)

# `os.environ` takes a microsecond to miss a name, and the dict behind it next to nothing.
environment: Any = getattr(os.environ, "_data", os.environ)
encode_for_environment: Callable[[str], Any] = getattr(os.environ, "encodekey", str)  # bytes, except on Windows


class Starter(NamedTuple):
    """Starts a compiled kernel as `start(programs, 1, 1, stream, *leading, *arguments)`, without Triton's hooks."""

    start: Callable[..., None]
    leading: tuple[Any, ...]


_started: dict[int, Any] = {}  # from 3.8 on, Triton unloads a compiled kernel that nothing refers to


def starter(compiled: Any) -> Starter:
    import triton

    _started[id(compiled)] = compiled
    launcher = compiled.run
    metadata_without_hooks = (compiled.packed_metadata, None, None, None)
    # On this release, the Python wrapper around the C function only adds scratch memory.
    has_thin_wrapper = triton.__version__.startswith("3.6.") and hasattr(launcher, "launch_pdl")
    if has_thin_wrapper and not (launcher.global_scratch_size or launcher.profile_scratch_size):
        leading = (compiled.function, False, launcher.launch_pdl, None, None, *metadata_without_hooks)
        return Starter(launcher.launch, leading)
    return Starter(launcher, (compiled.function, *metadata_without_hooks))


def load(compiled: Any) -> None:
    """Builds a compiled kernel's launcher, which may take a C compiler, and loads the kernel onto the current GPU."""
    _ = compiled.run


def variant(kernel: Any, arguments: dict[str, Any], gpu: int) -> Hashable:
    """Is equal for two launches if Triton compiles one kernel for both."""
    bind = kernel.device_caches[gpu][-1]
    _, specialisation, options = bind(**arguments)
    return kernel.fn, tuple(specialisation), str(options)


def awaits_hash(value: Any) -> bool:
    """Whether it is a function that Triton compiles, and has not yet hashed."""
    return hasattr(type(value), "cache_key") and getattr(value, "hash", "") is None


def hash_and_forget_constants(function: Any) -> None:
    """Triton then neither passes the function's global constants on to its callers, nor checks them at each launch."""
    _ = function.cache_key
    function.used_global_vals = {}


def interpreter_classes() -> tuple[Any, Any]:
    """The class whose methods interpret Triton's operations, and the class of their operands."""
    from triton.runtime.interpreter import InterpreterBuilder, TensorHandle

    return InterpreterBuilder, TensorHandle
