"""The only code that asks a card about itself or starts a kernel on it."""

import contextlib
import functools
import threading
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor

from . import interpreter
from .card import Card
from .kernels.specs import Fp8, View

INTERPRETER = Card(arch=0, cores=4, shared_bytes=101_376, interpreted=True)

FP8_FORMATS = {
    torch.float8_e4m3fn: Fp8(mantissa_bits=3, bias=7, largest=448.0),
    torch.float8_e5m2: Fp8(mantissa_bits=2, bias=15, largest=57344.0),
    torch.float8_e4m3fnuz: Fp8(mantissa_bits=3, bias=8, largest=240.0, unsigned_zero=True),
}


class Launch(NamedTuple):
    kernel: Any
    programs: int
    arguments: tuple[Any, ...]
    options: dict[str, Any]
    compiled: Any  # None on a dry tape


@dataclass
class Tape:
    """What a thread did to the card while it was recorded."""

    dry: bool  # nothing was compiled or started
    launches: list[Launch] = field(default_factory=list)
    scratch: list[Tensor] = field(default_factory=list)
    written: list[Tensor] = field(default_factory=list)


class _Recorder(threading.local):
    tape: Tape | None = None


recorder = _Recorder()
_variants: dict[Any, Any] = {}
_loaded: dict[int, Any] = {}  # from 3.8 on, Triton unloads a compiled kernel that nothing refers to


@contextlib.contextmanager
def record(dry: bool = False) -> Iterator[Tape]:
    earlier, recorder.tape = recorder.tape, (tape := Tape(dry))
    try:
        yield tape
    finally:
        recorder.tape = earlier


@functools.cache
def card(device: torch.device) -> Card:
    if device.type == "cpu":
        return INTERPRETER
    properties: Any = torch.cuda.get_device_properties(device)
    if torch.version.hip:
        return Card(0, properties.multi_processor_count, properties.shared_memory_per_block)
    arch = 10 * properties.major + properties.minor
    return Card(arch, properties.multi_processor_count, properties.shared_memory_per_block_optin)


def launch(
    kernel: Any, programs: int, device: torch.device, *arguments: Any, variant: Any = None, **options: Any
) -> None:
    """Starts `programs` programs on the current stream of `device`. One grid axis, since the others end at 65,535.

    A `variant` names everything that Triton would specialise on, and spares later calls the time of working that out.
    Those also skip Triton's launch hooks.
    """
    if programs == 0:
        return
    index = device.index
    if index is None:  # the CPU
        interpreter.mend()
    elif index != torch._C._cuda_getDevice():
        with torch.cuda.device(device):
            return launch(kernel, programs, device, *arguments, variant=variant, **options)
    tape = recorder.tape
    key = None if variant is None or index is None or tape is not None else (kernel.fn, index, variant)
    if (known := _variants.get(key)) is not None:
        known[0](programs, 1, 1, torch._C._cuda_getCurrentRawStream(index), *known[1], *arguments)
        return
    options.setdefault("enable_fp_fusion", True)
    compiled = None if tape is not None and tape.dry else kernel[(programs,)](*arguments, **options)
    if tape is not None:
        tape.launches.append(Launch(kernel, programs, arguments, options, compiled))
    if key is not None:
        _variants[key] = starter(compiled)


def starter(compiled: Any) -> tuple[Callable[..., None], tuple[Any, ...]]:
    """What starts a compiled kernel, and what that takes between the stream and the kernel's own arguments."""
    import triton

    _loaded[id(compiled)] = compiled
    launcher, rest = compiled.run, (compiled.packed_metadata, None, None, None)
    # On this release, the C function's wrapper only adds scratch memory.
    is_known = triton.__version__.startswith("3.6.") and hasattr(launcher, "launch_pdl")
    if is_known and not (launcher.global_scratch_size or launcher.profile_scratch_size):
        return launcher.launch, (compiled.function, False, launcher.launch_pdl, None, None, *rest)
    return launcher, (compiled.function, *rest)


def allocate(shape: tuple[int, ...], strides: tuple[int, ...], dtype: torch.dtype) -> Tensor:
    """`torch.empty_strided` on the current GPU, without the dispatcher, as in the code that torch.compile writes."""
    return torch._C._dynamo.guards._empty_strided_cuda(shape, strides, dtype)  # type: ignore[attr-defined]


def current_stream(tensor: Tensor) -> int | None:
    """Its handle, if the tensor is on the current GPU."""
    index = tensor.get_device()
    return torch._C._cuda_getCurrentRawStream(index) if tensor.is_cuda and index == torch._C._cuda_getDevice() else None


def scratch(like: Tensor, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
    """Memory that only the launches of one call use."""
    tensor = like.new_empty(shape, dtype=dtype)
    if recorder.tape is not None:
        recorder.tape.scratch.append(tensor)
    return tensor


def mark_written(*tensors: Tensor) -> None:
    """Tells autograd of a write that it cannot see, so that it refuses to use the tensor's old value."""
    torch.autograd.graph.increment_version(tensors)
    if recorder.tape is not None:
        recorder.tape.written += tensors


def view(tensor: Tensor) -> View:
    """A 3-D or 4-D tensor. Dimensions of size 1 get stride 0: they broadcast, and fork no kernel variant."""
    shape, strides = tensor.shape, tensor.stride()
    outer = strides[0] if len(shape) == 4 and shape[0] > 1 else 0
    return View(tensor, outer, strides[-3] if shape[-3] > 1 else 0, strides[-2] if shape[-2] > 1 else 0)


def stride(tensor: Tensor | None, dim: int) -> int:
    return 0 if tensor is None or tensor.shape[dim] == 1 else tensor.stride(dim)
