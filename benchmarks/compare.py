"""Times two builds of infer-ops on the same inputs, interleaved in one process, with no peers."""

from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

from . import timing
from .timing import OURS, Call, Workload

HOST_ROUNDS = 101


class Builds(NamedTuple):
    """Two packages, as `get_local_kernel` returns them."""

    new: Any
    old: Any


class Row(NamedTuple):
    name: str
    new: float  # microseconds
    old: float | None = None  # None if that build lacks what the workload calls

    def __str__(self) -> str:
        if self.old is None:
            return f"| {self.name} | {self.new:,.1f} | Not in that build | |"
        return f"| {self.name} | {self.new:,.1f} | {self.old:,.1f} | {self.new / self.old:.3f} |"


HEADING = "| Workload | --build (µs) | --against (µs) | Ratio |\n| --- | --: | --: | --: |"


def on_gpu(builds: Builds, workloads: Iterable[Workload]) -> Iterator[Row]:
    """Replays of CUDA graphs, as on a suite's page."""
    for workload in workloads:
        for contender, prepare in workload.ours.items():
            if contender.startswith(OURS):
                times = timing.graph_times(_checked_calls(builds, prepare, workload.check), workload.cold)
                yield Row(workload.name + contender.removeprefix(OURS), **times)


def on_host(builds: Builds, workloads: Iterable[Workload]) -> Iterator[Row]:
    """The time until an eager call returns."""
    for workload in workloads:
        calls = _checked_calls(builds, workload.ours[OURS], workload.check)
        yield Row(workload.name, **timing.host_times(calls, HOST_ROUNDS))


def on_wall_clock(builds: Builds, workloads: Iterable[Workload], rounds: int) -> Iterator[Row]:
    """Whole eager calls, from an idle card to the end of their work."""
    for workload in workloads:
        for contender, prepare in workload.ours.items():
            times = timing.wall(_checked_calls(builds, prepare, workload.check), rounds)
            yield Row(f"{workload.name}: {contender}", **{build: 1000 * ms for build, ms in times.items()})


def _checked_calls(builds: Builds, prepare: Callable[[Any], Call], check: Callable[[Any], None]) -> dict[str, Call]:
    new = prepare(builds.new)
    check(new())
    try:
        old = prepare(builds.old)
        old_result = old()
    except (AttributeError, TypeError):  # an op or an argument that came later
        return {"new": new}
    check(old_result)
    return {"new": new, "old": old}
