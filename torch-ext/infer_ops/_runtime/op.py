"""`Op`: the one way in which an operation is declared and run."""

import operator
from collections.abc import Callable
from typing import Any, Generic, TypeVar

import torch

from .._ops import add_op_namespace_prefix
from . import dispatch, records
from . import replay as replayer
from .gradients import refuse_gradients

Call = TypeVar("Call")

DECLARED: dict[str, "Op[Any]"] = {}


class Op(Generic[Call]):
    """Runs a call on the back end that suits its device, and as a `torch.library` op while it is traced.

    A call is a dataclass, whose fields may be further dataclasses. Fields are named by dotted paths. The first is a
    tensor, whose device chooses the back end. The caller allocates the results, so the fake has nothing to do.

    Args:
        name: of the `torch.library` op.
        record: the class of the call.
        writes: the fields that the op fills or changes.
        launch: runs a call with Triton kernels.
        eager: its twin, which runs a call in plain PyTorch.
        replay: repeat the launches of an earlier call that differed only in its tensors' addresses. `launch` may then
            do nothing but take views, call `driver.scratch` and launch.
        gradient_sources: the fields that may require a gradient. A backward pass from the results to them raises.
        check_values: checks values on the device, and so syncs. It runs only under INFER_OPS_DEBUG=1.
        around: work that both back ends share. It is given the call and the chosen back end, and calls that itself.
    """

    def __init__(
        self,
        name: str,
        record: type[Call],
        *,
        writes: tuple[str, ...],
        launch: Callable[[Call], None],
        eager: Callable[[Call], None],
        replay: bool = False,
        gradient_sources: tuple[str, ...] = (),
        check_values: Callable[[Call], None] | None = None,
        around: Callable[[Call, Callable[[Call], None]], None] | None = None,
    ) -> None:
        paths = tuple(records.leaves(record))
        if unknown := set(writes + gradient_sources).difference(paths):
            raise ValueError(f"{record.__name__} has no field {', '.join(sorted(unknown))}")
        self.name = name
        self.launch = launch
        self.eager = eager
        self.replay = replay
        self.check_values = check_values
        self.around = around

        self._paths = _split(paths)
        self._written_paths = _split(writes)
        self._source_paths = _split(gradient_sources)
        self._read_first = operator.attrgetter(paths[0])
        self._read_all = operator.attrgetter(*paths)

        self._library_op = torch.library.custom_op(
            add_op_namespace_prefix(name),
            lambda *values: self._run(records.rebuild(record, iter(values))),
            mutates_args=[records.argument_name(path) for path in writes],
            schema=records.schema(record, writes),
        )
        self._library_op.register_fake(lambda *values: None)
        DECLARED[name] = self

    def __call__(self, call: Call) -> None:
        if torch.compiler.is_compiling() or dispatch.is_traced(self._read_first(call)):
            with torch.no_grad():
                self._library_op(*records.read(call, self._paths))
        else:
            self._run(call)
        if self._source_paths and torch.is_grad_enabled():
            refuse_gradients(records.read(call, self._written_paths), records.read(call, self._source_paths))

    def _run(self, call: Call) -> None:
        first = self._read_first(call)
        if self.check_values is not None and dispatch.is_debugging(first):
            self.check_values(call)

        back_end: Callable[[Call], None]
        if not dispatch.uses_triton(first):
            back_end = self._run_eager
        elif self.replay:
            back_end = self._replay_launch
        else:
            back_end = self.launch

        if self.around is None:
            back_end(call)
        else:
            self.around(call, back_end)

    def _run_eager(self, call: Call) -> None:
        with torch.no_grad():
            self.eager(call)

    def _replay_launch(self, call: Call) -> None:
        replayer.run(self, self._read_all(call), lambda: self.launch(call))


def _split(paths: tuple[str, ...]) -> tuple[tuple[str, ...], ...]:
    return tuple(tuple(path.split(".")) for path in paths)
