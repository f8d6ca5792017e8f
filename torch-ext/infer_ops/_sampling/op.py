"""The op behind every function that filters, samples or verifies."""

import dataclasses
from collections.abc import Callable

from .._runtime.op import Op
from . import debug, launch
from .call import Outputs, Sampling
from .eager import sampling as eager


def _unless_empty(call: Sampling, back_end: Callable[[Sampling], None]) -> None:
    if call.requests > 0:
        back_end(call)


SAMPLING = Op(
    "sampling",
    Sampling,
    writes=tuple(f"outputs.{output.name}" for output in dataclasses.fields(Outputs)),
    launch=launch.run,
    eager=eager.run,
    check_values=debug.check_values,
    around=_unless_empty,
)
