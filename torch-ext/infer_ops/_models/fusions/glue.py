"""What the recognisers ask of a traced call."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from .trace import Call, Place, passes_through

# Glue of these alone is analytic, so what it does to noise it does to all values. A clamp, say, is not.
ANALYTIC = frozenset(
    """add add_ __add__ __radd__ __iadd__ sub __sub__ mul mul_ __mul__ __rmul__ __imul__ neg __neg__ sigmoid
    __getitem__ cat chunk clone contiguous expand flatten permute repeat_interleave reshape split squeeze stack
    transpose unbind unflatten unsqueeze view view_as float to type_as""".split()
)

# Of the result's length. TF32 is as fp16.
TOLERANCES = {torch.bfloat16: 0.04, torch.float16: 0.005, torch.float32: 0.005}

Extras = dict[str, Any]  # what a block needs beside the hidden states: "angles", "shared" and "layer_input"
Places = dict[str, Place]  # where those are among its arguments


class Form(NamedTuple):
    """Where a module takes its hidden states, and how it returns them."""

    place: Place
    nones: int | None  # how many follow the result in a tuple. None if the result comes alone

    def wrap(self, result: Tensor) -> Any:
        if self.nones is None:
            return result
        return (result, *[None] * self.nones)


def pick(place: Place, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    return args[place] if isinstance(place, int) else kwargs[place]


def arguments_of(call: Call) -> list[tuple[Place, Any]]:
    return [*enumerate(call.args), *call.kwargs.items()]


def form_of(call: Call) -> Form | None:
    """None unless the first argument is a tensor, and the result is one tensor of its dtype."""
    if first_tensor(call) is None:
        return None
    place, _ = arguments_of(call)[0]
    if type(call.result) is not tuple:
        return Form(place, None)
    _, *rest = call.result
    return Form(place, len(rest)) if all(each is None for each in rest) else None


def first_tensor(call: Call) -> Tensor | None:
    """Its result, or the first of several. None unless that and its first argument are tensors of one dtype."""
    arguments = arguments_of(call)
    first = call.result[0] if type(call.result) is tuple and call.result else call.result
    if not arguments or not isinstance(arguments[0][1], Tensor) or not isinstance(first, Tensor):
        return None
    return first if first.dtype == arguments[0][1].dtype else None


def result_of(call: Call) -> Tensor:
    """Of a call that has a form."""
    result: Tensor = call.result[0] if type(call.result) is tuple else call.result
    return result


def steps_of(call: Call) -> list[Call]:
    """The calls that it makes, but for those that change nothing."""
    return [child for child in call.children if not passes_through(child.module)]


def is_plain(call: Call, *may_read: Tensor) -> bool:
    """Whether its glue is an analytic function of its first argument, `may_read` and its children's results."""
    _, x = arguments_of(call)[0]
    return call.functions <= ANALYTIC and reads_only(call, x, *may_read)


def reads_only(call: Call, *allowed: Tensor) -> bool:
    """Whether its glue reads no tensor from outside but these."""
    identities = {id(each) for each in allowed}
    return all(id(tensor) in identities for tensor in call.reads)


def same(a: Any, b: Tensor) -> bool:
    return isinstance(a, Tensor) and a.dtype == b.dtype and torch.equal(a, b)


def same_rows(a: Any, b: Tensor) -> bool:
    """`same`, however their rows are grouped."""
    return isinstance(a, Tensor) and same(a.flatten(0, -2), b.flatten(0, -2))


def is_near(result: Tensor, expected: Tensor) -> bool:
    """Within what the result's dtype allows."""
    if result.shape != expected.shape:
        return False
    return bool((result.float() - expected.float()).norm() <= TOLERANCES[result.dtype] * expected.float().norm())
