"""Repeats the launches of an earlier call that differed only in its tensors' addresses.

Checking arguments, choosing tiles and finding Triton's variant take far longer than starting a kernel, and depend only
on what `run` compares. A function may come here if all that it does to a GPU is to allocate its results, to copy
inputs, and to call `runtime`. Calls that did copy are never repeated. Repeats skip Triton's launch hooks.
"""

import functools
import itertools
import operator
import os
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, ParamSpec, TypeVar

import torch
from torch import Tensor
from torch.nn import Parameter

from . import driver
from .kernels.specs import View
from .sizes import ceil_div

MAX_SCRIPTS = 4096
ALIGNMENT = 256
PLAIN = frozenset((type(None), bool, int, float, torch.dtype))

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")


class Script(NamedTuple):
    """Each step picks its arguments from one table: the constants, the stream, the addresses, and the views.

    The addresses are those of the inputs, the new results and the scratch tensors.
    """

    constants: list[Any]
    new: list[tuple[tuple[int, ...], tuple[int, ...], torch.dtype]]  # each result's shape, strides and dtype
    scratch_offsets: list[int]
    scratch_bytes: int
    views: list[tuple[int, int, int, int]]  # the place of an address, and strides
    steps: list[tuple[Callable[..., None], Callable[[list[Any]], tuple[Any, ...]]]]
    returned: Callable[[list[Tensor]], Any] | None
    written: list[int]
    overlaps: list[int]  # of the inputs' storages


# `os.environ` takes a microsecond to miss a name, and the dict behind it next to nothing.
_ENVIRONMENT = getattr(os.environ, "_data", os.environ)
_DEBUG = getattr(os.environ, "encodekey", str)("INFER_OPS_DEBUG")
_STREAM = object()
_UNSEEN = Script([], [], [], 0, [], [], None, [], [])
scripts: dict[tuple[Any, ...], Script | None] = {}


def entry(function: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
    """For a public function whose first argument is a tensor."""

    @functools.wraps(function)
    def call(*args: Arguments.args, **kwargs: Arguments.kwargs) -> Result:
        if torch.compiler.is_compiling() or torch._C._len_torch_dispatch_stack() or _DEBUG in _ENVIRONMENT:
            return function(*args, **kwargs)
        return run((function, *kwargs), (*args, *kwargs.values()), lambda: function(*args, **kwargs))

    return call


def run(name: Any, values: Sequence[Any], function: Callable[[], Result]) -> Result:
    """`function()`, which depends on nothing but `name` and `values`."""
    first: Any = values[0] if values else None
    stream = driver.current_stream(first) if type(first) is Tensor and driver.recorder.tape is None else None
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
        with driver.record() as tape:
            result = function()
        if len(scripts) >= MAX_SCRIPTS:
            scripts.clear()
        scripts[key] = _write_script(tape, tensors, result)
        return result
    if script is None or (script.written and script.overlaps != _overlaps(tensors)):
        return function()
    return _play(script, tensors, addresses, stream)


def _play(script: Script, tensors: list[Tensor], addresses: list[int], stream: int) -> Any:
    constants, new, scratch_offsets, scratch_bytes, views, steps, returned, written, _ = script
    table = [*constants, stream, *addresses]
    if written:
        driver.mark_written(*[tensors[index] for index in written])
    for layout in new:
        result = driver.allocate(*layout)
        tensors.append(result)
        table.append(result.data_ptr())
    if scratch_bytes:
        scratch = driver.allocate((scratch_bytes,), (1,), torch.uint8)
        table += map(scratch.data_ptr().__add__, scratch_offsets)
    for place, outer, token, head in views:
        table.append((table[place], outer, token, head))
    for start, pick in steps:
        start(*pick(table))
    return returned and returned(tensors)


def _write_script(tape: driver.Tape, inputs: list[Tensor], result: Any) -> Script | None:
    """None if a kernel was given memory that a repeat would not have, or a TMA descriptor."""
    results = [] if result is None else list(result) if isinstance(result, tuple) else [result]
    new = [x for x in results if not any(x is given for given in inputs)]
    scratch = [x for x in tape.scratch if x.numel()]
    if not tape.launches or not all(x.is_contiguous() and x.numel() for x in new):
        return None
    starters = [driver.starter(launch.compiled) for launch in tape.launches]
    calls: list[tuple[Any, ...]] = [
        (launch.programs, 1, 1, _STREAM, *leading, *launch.arguments)
        for launch, (_, leading) in zip(tape.launches, starters, strict=True)
    ]
    # A constant 0 comes first, as the address of empty tensors.
    known, first = [*inputs, *new, *scratch], 2 + sum(map(len, calls))
    places = {x.data_ptr(): first + index for index, x in enumerate(known)} | {0: 0}
    constants: list[Any] = [0]
    views: list[Any] = []
    steps: list[Any] = []
    for (start, _), arguments in zip(starters, calls, strict=True):
        picks = []
        for argument in arguments:
            tensor = argument.base if type(argument) is View else argument
            if not isinstance(tensor, Tensor):
                if hasattr(argument, "base"):
                    return None
                picks.append(first - 1 if argument is _STREAM else len(constants))
            elif tensor.data_ptr() not in places:
                return None
            elif tensor is argument:
                picks.append(places[tensor.data_ptr()])
            else:
                picks.append(first + len(known) + len(views))
                views.append((places[tensor.data_ptr()], *argument[1:]))
            constants.append(None if isinstance(tensor, Tensor) else argument)
        steps.append((start, operator.itemgetter(*picks)))
    *offsets, size = itertools.accumulate((ceil_div(x.nbytes, ALIGNMENT) * ALIGNMENT for x in scratch), initial=0)
    returned = [next(index for index, x in enumerate(known) if x is each) for each in results]
    targets = {x.data_ptr() for x in tape.written}
    return Script(
        constants, [(tuple(x.shape), x.stride(), x.dtype) for x in new], offsets, size, views, steps,
        operator.itemgetter(*returned) if returned else None,
        [index for index, x in enumerate(inputs) if x.data_ptr() in targets], _overlaps(inputs),
    )  # fmt: skip


def _overlaps(tensors: list[Tensor]) -> list[int]:
    storages = [x.untyped_storage().data_ptr() for x in tensors]
    return list(map(storages.index, storages))
