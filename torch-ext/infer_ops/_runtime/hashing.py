"""Gives a kernel the same key in Triton's disk cache, whichever kernels the process has used before it.

Triton 3.6 hashes a function with the constants of its callees, but only of those that it has hashed earlier. So a
process that starts with a prefill would miss the kernels compiled by one that started with a decode. Here each function
is hashed with its own constants, which never change, and with the hashes of its callees.
"""

import threading
from collections.abc import Iterator
from types import CodeType, ModuleType
from typing import Any

from . import private

_PACKAGE = __name__.removesuffix("_runtime.hashing")

_lock = threading.Lock()


def settle(kernel: Any) -> None:
    """Call it before Triton first sees the kernel."""
    if private.awaits_hash(kernel):
        with _lock:
            _hash_callees_first(kernel, visited=set())


def _hash_callees_first(function: Any, visited: set[int]) -> None:
    visited.add(id(function))
    for value in _named_values(function.fn):
        if private.awaits_hash(value) and _is_ours(value) and id(value) not in visited:
            _hash_callees_first(value, visited)
    private.hash_and_forget_constants(function)


def _is_ours(function: Any) -> bool:
    """Triton's own functions also serve the kernels of other packages."""
    return bool(function.fn.__module__.startswith(_PACKAGE))


def _named_values(function: Any) -> Iterator[Any]:
    """The globals that a Python function names, and the members that it may name of those that are modules."""
    names = list(_names(function.__code__))
    for name in names:
        value = function.__globals__.get(name)
        if isinstance(value, ModuleType):
            yield from (vars(value).get(member) for member in names)
        else:
            yield value


def _names(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, CodeType):  # a comprehension
            yield from _names(constant)
