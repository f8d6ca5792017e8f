"""Repeats the launches of an earlier call that differed only in its tensors' addresses.

Checking arguments, choosing tiles and finding Triton's variant take far longer than starting a kernel, and depend only
on what `run` compares. A function may come here if all that it does to a GPU is to allocate its results, to copy
inputs, and to call `driver`. Calls that did copy are never repeated.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any, ParamSpec, TypeVar

import torch
from torch import Tensor
from torch.nn import Parameter

from . import driver, launch_cache, private, scripts

PLAIN_TYPES = frozenset((type(None), bool, int, float, str, torch.dtype))
_UNSEEN = object()

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")


def entry(function: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
    """Replays a whole public function, its checks included. Its first argument is a tensor."""

    @functools.wraps(function)
    def call(*args: Arguments.args, **kwargs: Arguments.kwargs) -> Result:
        if torch.compiler.is_compiling() or private.active_dispatch_modes():
            return function(*args, **kwargs)
        return run((function, *kwargs), (*args, *kwargs.values()), lambda: function(*args, **kwargs))

    return call


def run(name: Any, values: Sequence[Any], function: Callable[[], Result]) -> Result:
    """`function()`, which depends on nothing but `name` and `values`."""
    if not values or type(values[0]) is not Tensor or driver.this_thread.tape is not None or not launch_cache.is_on():
        return function()
    stream = driver.current_stream(values[0])
    if stream is None:
        return function()

    traits = [name]
    tensors = []
    addresses = []
    is_grad_enabled = torch.is_grad_enabled()
    for value in values:
        kind = type(value)
        if kind in PLAIN_TYPES:
            traits += kind, value
        elif (kind is Tensor or kind is Parameter) and not (is_grad_enabled and value.requires_grad):
            try:
                address = value.data_ptr()
            except RuntimeError:  # it has no storage
                return function()
            traits += value.shape, value.stride(), value.dtype, value.get_device(), address % 16
            tensors.append(value)
            addresses.append(address)
        else:
            return function()
    first_with_same_address = map(addresses.index, addresses)
    key = (*traits, *first_with_same_address)

    script: Any = launch_cache.entries.get(key, _UNSEEN)
    if script is _UNSEEN:
        with driver.record() as tape:
            result = function()
        launch_cache.remember(key, scripts.write(tape, tensors, result))
        return result
    if script is None or (script.written and script.overlaps != scripts.overlaps(tensors)):
        return function()
    return scripts.play(script, tensors, addresses, stream)
