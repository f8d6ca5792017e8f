"""Repeats the launches of an earlier call that differed only in its tensors' addresses.

Checking arguments, choosing tiles and finding Triton's variant take far longer than starting a kernel, and depend only
on what `run` compares. A function may come here if all that it does to a GPU is to allocate its results, to copy
inputs, and to call `runtime`. Calls that did copy are never repeated. Repeats skip Triton's launch hooks.
"""

import functools
import os
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, ParamSpec, TypeVar

import torch
from torch import Tensor
from torch.nn import Parameter

from .._device.specs import View
from .._tuning import ceil_div
from . import runtime

MAX_SCRIPTS = 4096
ALIGNMENT = 256
PLAIN = frozenset((type(None), bool, int, float, torch.dtype))

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")
Hole = tuple[int, int, tuple[int, ...] | None]  # an argument, the address that it takes, and a view's strides


class Step(NamedTuple):
    start: Callable[..., None]
    programs: int
    arguments: list[Any]
    holes: list[Hole]


class Script(NamedTuple):
    """Addresses are numbered through the inputs, the new results, the scratch tensors, and null."""

    steps: list[Step]
    new: list[tuple[torch.Size, torch.dtype]]
    scratch_offsets: list[int]
    scratch_bytes: int
    returned: int | list[int] | None
    written: list[int]
    overlaps: list[int]  # of the inputs' storages, if any is written


_UNSEEN = Script([], [], [], 0, None, [], [])
scripts: dict[tuple[Any, ...], Script | None] = {}


def entry(function: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
    """For a public function whose first argument is a tensor."""

    @functools.wraps(function)
    def call(*args: Arguments.args, **kwargs: Arguments.kwargs) -> Result:
        if torch.compiler.is_compiling() or torch._C._len_torch_dispatch_stack() or "INFER_OPS_DEBUG" in os.environ:
            return function(*args, **kwargs)
        return run((function, *kwargs), (*args, *kwargs.values()), lambda: function(*args, **kwargs))

    return call


def run(name: Any, values: Sequence[Any], function: Callable[[], Result]) -> Result:
    """`function()`, which depends on nothing but `name` and `values`."""
    first: Any = values[0] if values else None
    stream = runtime.current_stream(first) if type(first) is Tensor and runtime.recorder.tape is None else None
    if stream is None:
        return function()
    traits, tensors, addresses, has_gradients = [name], [], [], torch.is_grad_enabled()
    for value in values:
        kind = type(value)
        if kind in PLAIN:
            traits += kind, value
        elif (kind is Tensor or kind is Parameter) and not (has_gradients and value.requires_grad):
            try:
                address = value.data_ptr()
            except RuntimeError:  # it has no storage
                return function()
            traits += value.shape, value.stride(), value.dtype, value.get_device(), address & 15
            tensors.append(value)
            addresses.append(address)
        else:
            return function()
    key = (*traits, *map(addresses.index, addresses))
    script = scripts.get(key, _UNSEEN)
    if script is _UNSEEN:
        with runtime.record() as tape:
            result = function()
        if len(scripts) >= MAX_SCRIPTS:
            scripts.clear()
        scripts[key] = _write_script(tape, tensors, result)
        return result
    if script is None or (script.written and script.overlaps != _overlaps(tensors)):
        return function()
    return _play(script, tensors, addresses, stream)


def _play(script: Script, tensors: list[Tensor], addresses: list[int], stream: int) -> Any:
    steps, new, scratch_offsets, scratch_bytes, returned, written, _ = script
    if written:
        runtime.mark_written(*[tensors[index] for index in written])
    for shape, dtype in new:
        tensors.append(tensors[0].new_empty(shape, dtype=dtype))
        addresses.append(tensors[-1].data_ptr())
    if scratch_bytes:
        scratch = tensors[0].new_empty(scratch_bytes, dtype=torch.uint8)
        base = scratch.data_ptr()
        addresses += [base + offset for offset in scratch_offsets]
    addresses.append(0)
    for start, programs, template, holes in steps:
        arguments = template.copy()
        for at, index, strides in holes:
            arguments[at] = addresses[index] if strides is None else (addresses[index], *strides)
        start(programs, 1, 1, stream, *arguments)
    if isinstance(returned, list):
        return tuple(tensors[index] for index in returned)
    return None if returned is None else tensors[returned]


def _write_script(tape: runtime.Tape, inputs: list[Tensor], result: Any) -> Script | None:
    results = [] if result is None else list(result) if isinstance(result, tuple) else [result]
    new = [x for x in results if not any(x is given for given in inputs)]
    scratch = [x for x in tape.scratch if x.numel()]
    if not tape.launches or not all(x.is_contiguous() and x.numel() for x in new):
        return None
    known = [*inputs, *new, *scratch]
    numbers = {x.data_ptr(): index for index, x in enumerate(known)} | {0: len(known)}
    steps = [_write_step(launch, numbers) for launch in tape.launches]
    if None in steps:
        return None
    offsets = [0]
    for x in scratch:
        offsets.append(offsets[-1] + ceil_div(x.nbytes, ALIGNMENT) * ALIGNMENT)
    places = [next(index for index, x in enumerate(known) if x is each) for each in results]
    targets = {x.data_ptr() for x in tape.written}
    written = [index for index, x in enumerate(inputs) if x.data_ptr() in targets]
    return Script(
        [step for step in steps if step], [(x.shape, x.dtype) for x in new], offsets[:-1], offsets[-1],
        places if isinstance(result, tuple) else places[0] if places else None, written, _overlaps(inputs),
    )  # fmt: skip


def _write_step(launch: runtime.Launch, numbers: dict[int, int]) -> Step | None:
    """None if the kernel was given memory that a repeat would not have, or a TMA descriptor."""
    compiled = launch.compiled
    arguments = [compiled.function, compiled.packed_metadata, None, None, None]
    holes: list[Hole] = []
    for argument in launch.arguments:
        tensor, strides = (argument.base, argument[1:]) if type(argument) is View else (argument, None)
        if isinstance(tensor, Tensor) and tensor.data_ptr() in numbers:
            holes.append((len(arguments), numbers[tensor.data_ptr()], strides))
            argument = None
        elif isinstance(tensor, Tensor) or hasattr(argument, "base"):
            return None
        arguments.append(argument)
    return Step(compiled.run, launch.programs, arguments, holes)


def _overlaps(tensors: list[Tensor]) -> list[int]:
    storages = [x.untyped_storage().data_ptr() for x in tensors]
    return list(map(storages.index, storages))
