"""Runs a model's recurrent and convolutional blocks, its *mixers*, on state that a store keeps.

A mixer's own code does the arithmetic. In place of transformers' cache, it is given the states of just those rows.
"""

import inspect
import weakref
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module

from .._engine.stores.base import MixerSpec, StateSpec
from .._engine.stores.pieces import join_tokens
from . import interface, private
from .errors import refuse
from .layer_kinds import Kind
from .private_state import CACHE_ARGUMENTS, KNOWN_ARGUMENTS, MASK_ARGUMENTS, CarriedState
from .tree import own_forward

STATEFUL_KINDS = Kind.RECURRENT, Kind.HYBRID


def install(modules: Iterable[Module], kinds: list[Kind]) -> None:
    """In a layer that has a state, the mixer is the innermost module that takes the cache and does not attend."""
    stateful = [index for index, kind in enumerate(kinds) if kind in STATEFUL_KINDS]
    for module in modules:
        if getattr(module, "layer_idx", None) not in stateful or private.uses_attention_interface(type(module)):
            continue
        if [each for each in module.modules() if _takes_cache(each)] == [module]:
            module.forward = Mixer(module)


def _takes_cache(module: Module) -> bool:
    return not set(CACHE_ARGUMENTS).isdisjoint(_argument_names(module))


def _argument_names(module: Module) -> list[str]:
    _, *parameters = inspect.signature(type(module).forward).parameters.values()
    return [each.name for each in parameters if each.kind == each.POSITIONAL_OR_KEYWORD]


class Mixer:
    """Takes the place of such a module's `forward`."""

    index: int  # in the order in which a pass meets them. `examine` sets this and the next
    spec: MixerSpec

    def __init__(self, module: Module) -> None:
        self.module = weakref.ref(module)  # it holds this object in turn
        self._forward = own_forward(module)
        self.is_patched = "forward" in vars(module)  # before this object took its place
        self._input_name, *self._other_names = _argument_names(module)
        self._is_output: list[bool] | None = None  # for each item of its result, if that is a tuple
        self._continues_runs = True

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        """Only the hidden states count. The pass knows the padding, and a mixer has no use for positions."""
        x = args[0] if args else kwargs[self._input_name]
        given = dict(zip(self._other_names, args[1:], strict=False)) | kwargs
        for name in self._other_names:
            if given.get(name) is not None and name not in KNOWN_ARGUMENTS:
                refuse(f"recurrent layers that need more than hidden states, as {name} is")
        outputs = interface.current.get().mix(self, x)
        if self._is_output is None:
            return outputs[0]
        remaining = iter(outputs)
        return tuple(next(remaining) if is_output else None for is_output in self._is_output)

    def run(self, x: Tensor, states: list[Tensor] | None, real: Tensor | None) -> tuple[list[Tensor], list[Tensor]]:
        """See `Mix`."""
        if states is not None and not self._continues_runs and x.shape[1] > 1:
            by_token = []
            for column in range(x.shape[1]):
                outputs, states = self.run(x[:, column : column + 1], states, None)
                by_token.append(outputs)
            return join_tokens(by_token), states

        names = [state.name for state in self.spec.states]
        carried = CarriedState({} if states is None else dict(zip(names, states, strict=True)))
        outputs = self._outputs(x, carried, real)
        after = carried.by_name()
        return outputs, [after[state.name].to(state.dtype).contiguous() for state in self.spec.states]

    def examine(self, index: int, x: Tensor) -> None:
        """Learns its states from a few tokens `[B, T, hidden]`, and how it may be run. This syncs."""
        self.index = index
        after_padding = CarriedState({})
        self._outputs(x, after_padding, torch.zeros(x.shape[:2], dtype=torch.bool, device=x.device))
        states = after_padding.by_name()
        specs = tuple(StateSpec(name, tuple(state.shape[1:]), state.dtype) for name, state in states.items())
        self.spec = MixerSpec(specs, may_pad=not any(bool(state.any()) for state in states.values()))

        # Mamba 1 starts from nothing whenever it is given several tokens. Then not even a state of NaN shows.
        for poisoned in states:
            given = {name: torch.zeros_like(state).contiguous() for name, state in states.items()}
            given[poisoned].fill_(torch.nan)
            outputs = self._outputs(x, CarriedState(given), None)
            self._continues_runs &= any(bool(output.isnan().any()) for output in outputs)

    def _outputs(self, x: Tensor, carried: CarriedState, real: Tensor | None) -> list[Tensor]:
        known = dict.fromkeys(CACHE_ARGUMENTS, carried) | dict.fromkeys(MASK_ARGUMENTS, real)
        arguments = {name: known.get(name) for name in self._other_names}
        result = self._forward(x, **arguments)
        if isinstance(result, Tensor):
            return [result]
        states = carried.by_name().values()
        self._is_output = [isinstance(each, Tensor) and all(each is not state for state in states) for each in result]
        return [each for each, is_output in zip(result, self._is_output, strict=True) if is_output]
