"""Turns the recorded launches of a call into a script, and plays that script on other tensors."""

import operator
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from . import driver, private
from .kernels.specs import View
from .sizes import ceil_div

SCRATCH_ALIGNMENT = 256
# A script holds all its launches' scratch memory at once. A call that needs more takes the GPU longer than the host.
MOST_SCRATCH_BYTES = 2**28

_STREAM = object()  # stands for the stream among a launch's arguments


class Script(NamedTuple):
    """Each step picks its arguments from one table, which `play` fills in this order.

    First come the constants, then the stream, then the addresses of the inputs, the results and the scratch tensors,
    and last the views. A TMA descriptor takes the place of a constant.
    """

    constants: list[Any]
    result_layouts: list[tuple[tuple[int, ...], tuple[int, ...], torch.dtype]]  # shape, strides and dtype
    scratch_offsets: list[int]
    scratch_bytes: int
    views: list[tuple[int, int, int, int]]  # the table's entry for the address, and three strides
    descriptors: list[tuple[int, int, Any]]  # its entry in the table, the number of its tensor, and one of no memory
    steps: list[tuple[Callable[..., None], Callable[[list[Any]], tuple[Any, ...]]]]  # what to start, and its pick
    pick_returned: Callable[[list[Tensor]], Any] | None  # from the inputs and the results
    written: list[int]  # the inputs that the kernels write to
    overlaps: list[int]  # see `overlaps`


def play(script: Script, tensors: list[Tensor], addresses: list[int], stream: int) -> Any:
    table = [*script.constants, stream, *addresses]
    if script.written:
        driver.mark_written(*[tensors[index] for index in script.written])
    for layout in script.result_layouts:
        result = driver.allocate(*layout)
        tensors.append(result)
        table.append(result.data_ptr())
    if script.scratch_bytes:
        scratch = driver.allocate((script.scratch_bytes,), (1,), torch.uint8)
        table += map(scratch.data_ptr().__add__, script.scratch_offsets)
    for entry, outer, token, head in script.views:
        table.append((table[entry], outer, token, head))
    if script.descriptors:
        driver.bind_context(tensors[0].get_device())
        for entry, number, template in script.descriptors:
            table[entry] = driver.rebased(template, tensors[number])
    for start, pick in script.steps:
        start(*pick(table))
    if script.pick_returned is None:
        return None
    return script.pick_returned(tensors)


def write(tape: driver.Tape, inputs: list[Tensor], result: Any) -> Script | None:
    """None if a kernel was given memory that a repeat would not have."""
    returned = _as_list(result)
    results = [tensor for tensor in returned if _index_of(tensor, inputs) is None]
    scratch = [tensor for tensor in tape.scratch if tensor.numel()]
    if not tape.launches or not all(tensor.is_contiguous() and tensor.numel() for tensor in results):
        return None
    scratch_offsets, scratch_bytes = _pack_scratch(scratch)
    if scratch_bytes > MOST_SCRATCH_BYTES:
        return None

    starters = [private.starter(launch.compiled) for launch in tape.launches]
    calls = []
    for launch, starter in zip(tape.launches, starters, strict=True):
        own_arguments = [launch.arguments[name] for name in launch.kernel.arg_names]
        calls.append((launch.programs, 1, 1, _STREAM, *starter.leading, *own_arguments))

    tensors = [*inputs, *results, *scratch]
    table = _Table(sum(map(len, calls)), tensors, len(scratch))
    steps: list[Any] = []
    for starter, arguments in zip(starters, calls, strict=True):
        entries = [table.add(argument) for argument in arguments]
        if None in entries:
            return None
        steps.append((starter.start, operator.itemgetter(*entries)))

    returned_indices = [_index_of(tensor, tensors) for tensor in returned]
    written_addresses = {tensor.data_ptr() for tensor in tape.written}
    return Script(
        constants=table.constants,
        result_layouts=[(tuple(tensor.shape), tensor.stride(), tensor.dtype) for tensor in results],
        scratch_offsets=scratch_offsets,
        scratch_bytes=scratch_bytes,
        views=table.views,
        descriptors=table.descriptors,
        steps=steps,
        pick_returned=operator.itemgetter(*returned_indices) if returned else None,
        written=[index for index, tensor in enumerate(inputs) if tensor.data_ptr() in written_addresses],
        overlaps=overlaps(inputs),
    )


def overlaps(tensors: list[Tensor]) -> list[int]:
    """For each tensor, the first that shares its storage."""
    storages = [tensor.untyped_storage().data_ptr() for tensor in tensors]
    return list(map(storages.index, storages))


class _Table:
    """Lays out the table of a script. Every argument has an entry among the constants, whether it uses it or not."""

    def __init__(self, arguments: int, tensors: list[Tensor], scratch_count: int) -> None:
        self.constants: list[Any] = [0]  # the address of empty tensors
        self.views: list[tuple[int, int, int, int]] = []
        self.descriptors: list[tuple[int, int, Any]] = []
        self._stream_entry = 1 + arguments
        first_address = self._stream_entry + 1
        self._address_entries = {tensor.data_ptr(): first_address + index for index, tensor in enumerate(tensors)}
        self._address_entries[0] = 0
        self._first_view = first_address + len(tensors)
        # `play` has only addresses for the scratch memory, and a descriptor needs a tensor.
        real_tensors = tensors[: len(tensors) - scratch_count]
        self._tensor_numbers = {tensor.data_ptr(): number for number, tensor in enumerate(real_tensors)}

    def add(self, argument: Any) -> int | None:
        """The entry that will hold the argument, or None if a script cannot supply it."""
        constant_entry = len(self.constants)
        self.constants.append(None)
        if argument is _STREAM:
            return self._stream_entry
        if isinstance(argument, Tensor):
            return self._address_entries.get(argument.data_ptr())
        if type(argument) is View:
            return self._add_view(argument)
        if hasattr(argument, "block_shape"):
            return self._add_descriptor(argument, constant_entry)
        if hasattr(argument, "base"):  # another record of a tensor
            return None
        self.constants[constant_entry] = argument
        return constant_entry

    def _add_view(self, view: View) -> int | None:
        address_entry = self._address_entries.get(view.base.data_ptr())
        if address_entry is None:
            return None
        self.views.append((address_entry, view.outer, view.token, view.head))
        return self._first_view + len(self.views) - 1

    def _add_descriptor(self, descriptor: Any, entry: int) -> int | None:
        number = self._tensor_numbers.get(descriptor.base.data_ptr())
        if number is None:
            return None
        self.descriptors.append((entry, number, driver.rebased(descriptor, None)))
        return entry


def _pack_scratch(scratch: list[Tensor]) -> tuple[list[int], int]:
    """Each tensor's offset in one allocation, and that allocation's bytes."""
    offsets = []
    end = 0
    for tensor in scratch:
        offsets.append(end)
        end += ceil_div(tensor.nbytes, SCRATCH_ALIGNMENT) * SCRATCH_ALIGNMENT
    return offsets, end


def _as_list(result: Any) -> list[Tensor]:
    if result is None:
        return []
    if isinstance(result, tuple):
        return list(result)
    return [result]


def _index_of(tensor: Tensor, tensors: list[Tensor]) -> Any:
    """By identity, or None."""
    return next((index for index, other in enumerate(tensors) if other is tensor), None)
