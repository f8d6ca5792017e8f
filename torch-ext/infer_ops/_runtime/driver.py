"""The only code that asks a card about itself or starts a kernel on it."""

import contextlib
import functools
import operator
import threading
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor

from . import hashing, interpreter, launch_cache, private
from .card import Card
from .kernels.specs import View

INTERPRETER = Card(arch=0, cores=4, shared_bytes=101_376, interpreted=True)


class Launch(NamedTuple):
    kernel: Any
    programs: int
    arguments: dict[str, Any]  # the kernel's own and Triton's options, by name
    compiled: Any  # None on a dry tape


@dataclass
class Tape:
    """What a thread did to the card while it was recorded."""

    dry: bool  # nothing was compiled or started
    launches: list[Launch] = field(default_factory=list)
    scratch: list[Tensor] = field(default_factory=list)
    written: list[Tensor] = field(default_factory=list)


class _ThreadState(threading.local):
    tape: Tape | None = None
    has_context = False
    on_launch: Callable[[Any], None] | None = None  # is shown each compiled kernel that Triton itself starts


this_thread = _ThreadState()


@contextlib.contextmanager
def record(dry: bool = False) -> Iterator[Tape]:
    earlier = this_thread.tape
    this_thread.tape = tape = Tape(dry)
    try:
        yield tape
    finally:
        this_thread.tape = earlier


@functools.cache
def card(device: torch.device) -> Card:
    if device.type == "cpu":
        return INTERPRETER
    properties: Any = torch.cuda.get_device_properties(device)
    if torch.version.hip:
        return Card(0, properties.multi_processor_count, properties.shared_memory_per_block)
    arch = 10 * properties.major + properties.minor
    return Card(arch, properties.multi_processor_count, properties.shared_memory_per_block_optin)


def launch(kernel: Any, programs: int, device: torch.device, /, variant: Any = None, **arguments: Any) -> None:
    """Starts `programs` programs on the current stream of `device`. One grid axis, since the others end at 65,535.

    `arguments` are the kernel's own, and Triton's options such as `num_warps`.

    `variant` is for a call that `replay` cannot serve, because one of its numbers changes every time. It must differ
    wherever Triton would compile another kernel, and then spares later calls the time of working that out.
    """
    if programs == 0:
        return
    gpu = device.index
    if gpu is None:
        interpreter.mend()
        _launch_through_triton(kernel, programs, arguments)
    elif gpu != private.current_gpu():
        with torch.cuda.device(device):
            launch(kernel, programs, device, variant=variant, **arguments)
    elif variant is None or this_thread.tape is not None or not launch_cache.is_on():
        bind_context(gpu)
        _launch_through_triton(kernel, programs, arguments)
    else:
        _launch_variant(kernel, programs, gpu, variant, arguments)


def _launch_through_triton(kernel: Any, programs: int, arguments: dict[str, Any]) -> Any:
    """Returns the compiled kernel."""
    arguments.setdefault("enable_fp_fusion", True)
    hashing.settle(kernel)
    tape = this_thread.tape
    compiled = None
    if tape is None or not tape.dry:
        compiled = kernel[(programs,)](**arguments)
        if this_thread.on_launch is not None:
            this_thread.on_launch(compiled)
    if tape is not None:
        tape.launches.append(Launch(kernel, programs, arguments, compiled))
    return compiled


def _launch_variant(kernel: Any, programs: int, gpu: int, variant: Any, arguments: dict[str, Any]) -> None:
    key = (kernel.fn, gpu, variant)
    known = launch_cache.entries.get(key)
    if known is None:
        bind_context(gpu)
        compiled = _launch_through_triton(kernel, programs, arguments)
        in_order = operator.itemgetter(*kernel.arg_names)
        tensor_names = [name for name, value in arguments.items() if isinstance(value, Tensor)]
        launch_cache.remember(key, (*private.starter(compiled), in_order, tensor_names))
        return
    start, leading, in_order, tensor_names = known
    for name in tensor_names:  # given a tensor, Triton asks the driver where its memory is
        arguments[name] = arguments[name].data_ptr()
    start(programs, 1, 1, private.current_stream_handle(gpu), *leading, *in_order(arguments))


def bind_context(gpu: int) -> None:
    """Triton fills TMA descriptors through the driver, which fails in a thread that has not yet used CUDA."""
    if not this_thread.has_context:
        torch.cuda.set_device(gpu)
        this_thread.has_context = True


def chained(card: Card) -> dict[str, bool]:
    """The arguments of a kernel that may start before the one that it follows has ended, and waits for it itself."""
    if card.dependent_launch:
        return {"DEPENDENT": True, "launch_pdl": True}
    return {"DEPENDENT": False}


def allocate(shape: tuple[int, ...], strides: tuple[int, ...], dtype: torch.dtype) -> Tensor:
    """`torch.empty_strided` on the current GPU, without the dispatcher, as in the code that torch.compile writes."""
    return private.empty_strided_on_gpu(shape, strides, dtype)


def current_stream(tensor: Tensor) -> int | None:
    """The current stream's handle, if the tensor is on the current GPU."""
    gpu = tensor.get_device()
    if tensor.is_cuda and gpu == private.current_gpu():
        return private.current_stream_handle(gpu)
    return None


def scratch(like: Tensor, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
    """Memory that only the launches of one call use."""
    tensor = like.new_empty(shape, dtype=dtype)
    if this_thread.tape is not None:
        this_thread.tape.scratch.append(tensor)
    return tensor


def mark_written(*tensors: Tensor) -> None:
    """Tells autograd of a write that it cannot see, so that it refuses to use the tensor's old value."""
    torch.autograd.graph.increment_version(tensors)
    if this_thread.tape is not None:
        this_thread.tape.written += tensors


def view(tensor: Tensor) -> View:
    """A 3-D or 4-D tensor. Dimensions of size 1 get stride 0: they broadcast, and fork no kernel variant."""
    shape = tensor.shape
    strides = tensor.stride()
    outer = strides[0] if len(shape) == 4 and shape[0] > 1 else 0
    token = strides[-3] if shape[-3] > 1 else 0
    head = strides[-2] if shape[-2] > 1 else 0
    return View(tensor, outer, token, head)


def rebased(descriptor: Any, base: Tensor | None) -> Any:
    """A copy of a TMA descriptor, for memory with the same alignment. It skips Triton's slow checks."""
    copy = object.__new__(type(descriptor))
    vars(copy).update(vars(descriptor), base=base)
    return copy


def optional_view(tensor: Tensor | None) -> View | None:
    return None if tensor is None else view(tensor)


def stride(tensor: Tensor | None, dim: int) -> int:
    """0 for a missing tensor, and for a dimension of size 1."""
    if tensor is None or tensor.shape[dim] == 1:
        return 0
    return tensor.stride(dim)
