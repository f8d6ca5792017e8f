"""Times the contenders of a workload fairly: checked first, replayed as CUDA graphs, in shuffled rounds.

A contender is one implementation of the work. A peer is a contender from another project.
"""

import functools
import random
import statistics
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeVar

import torch

OURS = "infer-ops"
COLD_ROUNDS = 101  # at the power limit, a median of 21 single calls is off by up to 2%
WARM_ROUNDS = 21
WARM_CALLS = 10
HOST_CALLS = 100  # few enough that the card's queue never fills

Call = Callable[[], Any]
Name = TypeVar("Name")


@dataclass
class Workload:
    """One row of a table. A contender is a function that does its planning, untimed, and returns the call to time."""

    name: str
    ours: dict[str, Callable[[Any], Call]]  # these take the package, so that two builds can run on the same inputs
    peers: dict[str, Callable[[], Call]]
    check: Callable[[Any], None]  # raises AssertionError on a wrong result
    flops: float = 0
    nbytes: float = 0
    cold: bool = True  # whether L2 is emptied before each call


@dataclass
class Result:
    name: str
    flops: float
    nbytes: float
    ceiling: float  # FLOPs a microsecond, or bytes for a workload without FLOPs; 0 if the data stay in L2
    times: dict[str, float] = field(default_factory=dict)  # microseconds
    absent: dict[str, str] = field(default_factory=dict)  # why a peer has no time


class Ceilings(NamedTuple):
    """What this card does in a microsecond."""

    flops: float  # in a large bf16 product
    nbytes: float  # in a large sum


@functools.cache
def ceilings() -> Ceilings:
    matrix = torch.randn(8192, 8192, dtype=torch.bfloat16, device="cuda")
    data = torch.randn(2**30, device="cuda")
    times = graph_times({"product": lambda: matrix @ matrix.T, "sum": data.sum}, cold=True)
    return Ceilings(flops=2 * len(matrix) ** 3 / times["product"], nbytes=data.nbytes / times["sum"])


def measure(ops: Any, workload: Workload) -> Result:
    """A contender that fails is left out, with the reason. Only a failure of our main one is raised."""
    result = Result(workload.name, workload.flops, workload.nbytes, _ceiling(workload))
    contenders: dict[str, Callable[[], Call]] = {}
    for name, prepare_ours in workload.ours.items():
        contenders[name] = functools.partial(prepare_ours, ops)
    contenders.update(workload.peers)
    graphs = {}
    for name, prepare in contenders.items():
        try:
            call = prepare()
            workload.check(call())
            graphs[name] = Graph(call, workload.cold)
        except Exception as error:
            if name == OURS:
                raise
            first_line = str(error).strip().partition("\n")[0]
            result.absent[name] = f"{type(error).__name__}: {first_line[:100]}"
    result.times = _race(graphs, workload.cold)
    return result


def _ceiling(workload: Workload) -> float:
    if not workload.cold:
        return 0
    if workload.flops:
        return ceilings().flops
    return ceilings().nbytes


class Graph:
    """A CUDA graph of one call, or of several in a row if the data may stay in L2."""

    def __init__(self, call: Call, cold: bool) -> None:
        self.call = call  # the graph reads the buffers that the call owns
        self.repeats = 1 if cold else WARM_CALLS
        call()
        self.graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(self.graph):
            for _ in range(self.repeats):
                call()


def graph_times(calls: dict[Name, Call], cold: bool) -> dict[Name, float]:
    """Median microseconds on the GPU for each call, without the host's time."""
    return _race({name: Graph(call, cold) for name, call in calls.items()}, cold)


def _race(graphs: dict[Name, Graph], cold: bool) -> dict[Name, float]:
    samples: dict[Name, list[float]] = {name: [] for name in graphs}
    larger_than_l2 = torch.zeros(2**26, device="cuda")
    rounds = COLD_ROUNDS if cold else WARM_ROUNDS
    for name in _shuffled(list(graphs), rounds):
        graph = graphs[name].graph
        start = torch.cuda.Event(enable_timing=True)
        end = torch.cuda.Event(enable_timing=True)
        # Either keeps the card busy while the host queues the timed replay. A read leaves no dirty lines in L2.
        if cold:
            larger_than_l2.sum()
        else:
            graph.replay()
        start.record()
        graph.replay()
        end.record()
        end.synchronize()
        samples[name].append(1000 * start.elapsed_time(end) / graphs[name].repeats)
    return _medians(samples)


def wall(calls: dict[Name, Call], rounds: int) -> dict[Name, float]:
    """Median milliseconds from each call's start on an idle card to the end of its work, in shuffled rounds."""
    samples: dict[Name, list[float]] = {name: [] for name in calls}
    for name in _shuffled(list(calls), rounds):
        torch.cuda.synchronize()
        start = time.perf_counter()
        calls[name]()
        torch.cuda.synchronize()
        samples[name].append(1000 * (time.perf_counter() - start))
    return _medians(samples)


def host_times(calls: dict[Name, Call], rounds: int) -> dict[Name, float]:
    """Median microseconds until each call returns, without waiting for the card. The calls take turns."""
    samples: dict[Name, list[float]] = {name: [] for name in calls}
    for _ in range(rounds):
        for name, call in calls.items():
            torch.cuda.synchronize()
            start = time.perf_counter()
            for _ in range(HOST_CALLS):
                call()
            samples[name].append(1e6 * (time.perf_counter() - start) / HOST_CALLS)
    return _medians(samples)


def _shuffled(names: list[Name], rounds: int) -> Iterator[Name]:
    """Every name once a round. Long kernels drift with the card's power limit, so no contender keeps its place."""
    order = random.Random(0)
    for _ in range(rounds):
        yield from order.sample(names, len(names))


def _medians(samples: dict[Name, list[float]]) -> dict[Name, float]:
    return {name: statistics.median(times) for name, times in samples.items()}


def peak_bytes(call: Call) -> tuple[Any, int]:
    """The call's result, and the most GPU memory that it had allocated at once."""
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    result = call()
    return result, torch.cuda.max_memory_allocated() - before


def once(call: Call) -> tuple[Any, float, int]:
    """For work too long to repeat: its result, its milliseconds as in `wall`, and its bytes as in `peak_bytes`."""
    torch.cuda.synchronize()
    start = time.perf_counter()
    result, peak = peak_bytes(call)
    torch.cuda.synchronize()
    return result, 1000 * (time.perf_counter() - start), peak
