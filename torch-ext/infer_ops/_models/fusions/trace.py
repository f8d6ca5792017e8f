"""Runs a model once, and records which module calls which, with what, and what it does between those calls.

Each innermost module's result is replaced by noise. So a caller's own code, its *glue*, shows in the recorded tensors
whatever the weights are, and two tensors are equal only if one came from the other.
"""

import contextlib
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import Module
from torch.overrides import TorchFunctionMode

from .. import private, rotary
from ..interface import Pass

QUERIES_OF_LAYOUT = {"__get__", "size", "dim"}  # they read no values, unless they return a tensor


@dataclass(eq=False)
class Call:
    """Of a module, or of attention, whose arguments are the queries, keys, values and mask."""

    module: Module | None
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    inputs: list[Tensor]  # copies of the tensors among the arguments, as they were at the start
    result: Any = None  # a copy of what the caller got
    children: list["Call"] = field(default_factory=list)
    functions: set[str] = field(default_factory=set)  # those of torch that its glue called
    reads: list[Tensor] = field(default_factory=list)  # the tensors that its glue read but did not make
    has_ended: bool = False
    leaks: bool = False  # a tensor that it made and did not return was used later

    def walk(self) -> Iterator["Call"]:
        yield self
        for child in self.children:
            yield from child.walk()


def tensors_in(value: Any) -> list[Tensor]:
    if isinstance(value, Tensor):
        return [value]
    if isinstance(value, dict):
        value = list(value.values())
    if isinstance(value, (tuple, list)):
        return [tensor for each in value for tensor in tensors_in(each)]
    return []


def passes_through(module: Module | None) -> bool:
    if type(module) is nn.Dropout:
        return not module.training or module.p == 0
    return type(module) is nn.Identity


class Tracer(TorchFunctionMode, Pass):
    def __init__(self) -> None:
        Pass.__init__(self)
        self._stack = [Call(None, (), {}, [])]
        self._makers: dict[int, tuple[Tensor, Call]] = {}  # by id. Holding the tensor keeps that unique
        self._is_paused = False
        self._generator = torch.Generator().manual_seed(0)

    def run(self, modules: Iterable[Module], forward: Callable[[Pass], Any]) -> Call:
        """Returns the call of the outermost module."""
        with contextlib.ExitStack() as hooks:
            for module in modules:
                if not isinstance(module, torch.jit.ScriptModule):
                    hooks.enter_context(module.register_forward_pre_hook(self._begin, with_kwargs=True))
                    hooks.enter_context(module.register_forward_hook(self._end))
            with self:
                forward(self)
        return self._stack[0].children[0]

    def attend(self, module: Module, q: Tensor, k: Tensor, v: Tensor, mask: Any, arguments: dict[str, Any]) -> Tensor:
        self._begin(None, (q, k, v, mask), arguments)
        with self._paused():
            batch, heads, tokens, _ = q.shape
            out = v.new_empty(batch, tokens, heads, v.shape[3])
        result: Tensor = self._end(None, (), out)
        return result

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        made = tensors_in(result)
        name = getattr(func, "__name__", "")
        if self._is_paused or (name in QUERIES_OF_LAYOUT and not made):
            return result
        call = self._stack[-1]
        call.functions.add(name)
        given = tensors_in((args, kwargs))
        call.reads += [tensor for tensor in given if self._use(tensor) is not call]
        for tensor in made:
            if all(tensor is not each for each in given):
                self._makers[id(tensor)] = tensor, call
        return result

    def _use(self, tensor: Tensor) -> Call | None:
        """Returns the call that made it."""
        _, maker = self._makers.get(id(tensor), (None, None))
        if maker is not None and maker.has_ended:
            maker.leaks = True
        return maker

    def _begin(self, module: Module | None, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        given = tensors_in((args, kwargs))
        for tensor in given:
            self._use(tensor)
        with self._paused():
            call = Call(module, args, kwargs, [tensor.clone() for tensor in given])
        self._stack[-1].children.append(call)
        self._stack.append(call)

    def _end(self, module: Module | None, _: Any, result: Any) -> Any:
        call = self._stack.pop()
        call.has_ended = True
        with self._paused():
            is_innermost = not call.children and not passes_through(module)
            is_rotary = module is not None and rotary.is_rotary(module)
            if is_innermost and (isinstance(result, Tensor) or is_rotary):
                result = private.tree_map_only(Tensor, self._noise, result)
            if isinstance(result, (Tensor, tuple)):
                call.result = private.tree_map_only(Tensor, torch.clone, result)
        given = tensors_in((call.args, call.kwargs))
        for tensor in tensors_in(result):
            if all(tensor is not each for each in given):
                self._makers[id(tensor)] = tensor, self._stack[-1]
        return result

    def _noise(self, like: Tensor) -> Tensor:
        if not like.is_floating_point():
            return like
        return torch.randn(like.shape, generator=self._generator, device="cpu").to(like)

    @contextlib.contextmanager
    def _paused(self) -> Iterator[None]:
        self._is_paused = True
        try:
            yield
        finally:
            self._is_paused = False
