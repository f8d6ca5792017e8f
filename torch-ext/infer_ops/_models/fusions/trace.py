"""Runs a model once, and records which module calls which, with what, and what it does between those calls.

Each innermost module's result is replaced by noise. So a caller's own code, its *glue*, shows in the recorded tensors
whatever the weights are, and two tensors are equal only if one came from the other. For the same reason, glue
gets noise in place of its module's own vectors, which often start as ones.
"""

import contextlib
from collections.abc import Callable, Iterable, Iterator, MutableMapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import Module
from torch.overrides import TorchFunctionMode

from .. import private, rotary
from ..interface import Pass

QUERIES_OF_LAYOUT = {"__get__", "size", "dim"}  # they read no values, unless they return a tensor

CLAMPS = "clamp", "clip", "hardtanh", "minimum", "maximum"

Place = int | str  # of an argument: its position or its keyword
Entries = dict[tuple[Place, Any], Any]  # of the mappings among the arguments, by place and key


class StandIn(NamedTuple):
    real: Tensor
    noise: Tensor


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
    clamps: bool = False  # its glue limits a float. A test on values could not tell, if the limit is high
    bounds: set[float] = field(default_factory=set)  # the numbers that it limits them to
    stand_ins: dict[int, StandIn] = field(default_factory=dict)  # by the id of the real vector
    entries: Entries = field(default_factory=dict)  # at the start
    new_entries: Entries = field(default_factory=dict)
    has_ended: bool = False
    leaks: list[Tensor] = field(default_factory=list)  # it made them and did not return them, and they were used later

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


def _entries(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Entries:
    arguments: list[tuple[Place, Any]] = [*enumerate(args), *kwargs.items()]
    mappings = [(place, value) for place, value in arguments if isinstance(value, MutableMapping)]
    return {(place, key): value for place, mapping in mappings for key, value in mapping.items()}


def _own_vectors(module: Module | None) -> list[Tensor]:
    """Of a module that has others within it. It may also apply the filters of a convolution among those itself."""
    if module is None or next(module.children(), None) is None:
        return []
    tensors = [*module.parameters(recurse=False), *module.buffers(recurse=False)]
    filters = [child.weight for child in module.children() if type(child) is nn.Conv1d]
    return [tensor for tensor in tensors if tensor.dim() == 1 and tensor.is_floating_point()] + filters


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
        kwargs = kwargs or {}
        if self._is_paused:
            return func(*args, **kwargs)
        call = self._stack[-1]
        name = getattr(func, "__name__", "")
        result = func(*(args if name in QUERIES_OF_LAYOUT else self._with_stand_ins(call, args)), **kwargs)
        made = tensors_in(result)
        if name in QUERIES_OF_LAYOUT and not made:
            return result
        call.functions.add(name)
        if name.strip("_").startswith(CLAMPS) and any(tensor.is_floating_point() for tensor in made):
            call.clamps = True
            call.bounds |= {float(each) for each in (*args, *kwargs.values()) if type(each) in (int, float)}
        given = tensors_in((args, kwargs))
        call.reads += [tensor for tensor in given if self._use(tensor) is not call]
        for tensor in made:
            if all(tensor is not each for each in given):
                self._makers[id(tensor)] = tensor, call
        return result

    def _with_stand_ins(self, call: Call, args: tuple[Any, ...]) -> list[Any]:
        vectors = {id(vector) for vector in _own_vectors(call.module)}
        for each in args:
            if id(each) in vectors and id(each) not in call.stand_ins:
                call.stand_ins[id(each)] = StandIn(each, self._noise(each))
        return [call.stand_ins[id(each)].noise if id(each) in vectors else each for each in args]

    def _use(self, tensor: Tensor) -> Call | None:
        """Returns the call that made it."""
        _, maker = self._makers.get(id(tensor), (None, None))
        if maker is not None and maker.has_ended:
            maker.leaks.append(tensor)
        return maker

    def _begin(self, module: Module | None, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        given = tensors_in((args, kwargs))
        for tensor in given:
            self._use(tensor)
        with self._paused():
            call = Call(module, args, kwargs, [tensor.clone() for tensor in given], entries=_entries(args, kwargs))
        self._stack[-1].children.append(call)
        self._stack.append(call)

    def _end(self, module: Module | None, _: Any, result: Any) -> Any:
        call = self._stack.pop()
        call.has_ended = True
        entries = _entries(call.args, call.kwargs)
        call.new_entries = {key: value for key, value in entries.items() if value is not call.entries.get(key)}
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
