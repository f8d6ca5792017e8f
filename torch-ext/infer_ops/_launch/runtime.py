"""The only code that asks a card about itself or starts a kernel on it."""

import functools
from typing import Any

import torch
from torch import Tensor

from .._device.specs import Fp8, View
from .._tuning import Card

INTERPRETER = Card(arch=0, cores=4, shared_bytes=101_376, interpreted=True)

FP8_FORMATS = {
    torch.float8_e4m3fn: Fp8(mantissa_bits=3, bias=7, largest=448.0),
    torch.float8_e5m2: Fp8(mantissa_bits=2, bias=15, largest=57344.0),
    torch.float8_e4m3fnuz: Fp8(mantissa_bits=3, bias=8, largest=240.0, unsigned_zero=True),
}

_variants: dict[Any, Any] = {}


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
    index = device.index  # None for the interpreter's CPU
    if index is not None and index != torch._C._cuda_getDevice():
        with torch.cuda.device(device):
            return launch(kernel, programs, device, *arguments, variant=variant, **options)
    key = None if variant is None or index is None else (kernel.fn, index, variant)
    if (known := _variants.get(key)) is not None:
        stream = torch._C._cuda_getCurrentRawStream(index)
        known.run(programs, 1, 1, stream, known.function, known.packed_metadata, None, None, None, *arguments)
        return
    compiled = kernel[(programs,)](*arguments, enable_fp_fusion=True, **options)
    if key is not None:
        _variants[key] = compiled


def mark_written(*tensors: Tensor) -> None:
    """Tells autograd of a write that it cannot see, so that it refuses to use the tensor's old value."""
    torch.autograd.graph.increment_version(tensors)


def view(tensor: Tensor) -> View:
    """A 3-D or 4-D tensor. Dimensions of size 1 get stride 0: they broadcast, and fork no kernel variant."""
    shape, strides = tensor.shape, tensor.stride()
    outer = strides[0] if len(shape) == 4 and shape[0] > 1 else 0
    return View(tensor, outer, strides[-3] if shape[-3] > 1 else 0, strides[-2] if shape[-2] > 1 else 0)


def stride(tensor: Tensor | None, dim: int) -> int:
    return 0 if tensor is None or tensor.shape[dim] == 1 else tensor.stride(dim)
