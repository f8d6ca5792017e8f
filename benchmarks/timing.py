"""Times the contenders of a workload fairly: checked first, replayed as CUDA graphs, in shuffled rounds."""

import random
import statistics
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch

OURS = "infer-ops"
ROUNDS = 21
WARM_CALLS = 10

Call = Callable[[], Any]


@dataclass
class Workload:
    name: str
    contenders: dict[str, Callable[[], Call]]  # each does its planning, untimed, and returns the call to time
    check: Callable[[Any], None]  # raises AssertionError on a wrong result
    flops: float = 0
    nbytes: float = 0
    cold: bool = True  # whether L2 is emptied before each call


@dataclass
class Result:
    name: str
    flops: float
    nbytes: float
    times: dict[str, float] = field(default_factory=dict)  # microseconds
    absent: dict[str, str] = field(default_factory=dict)  # why a peer has no time


def measure(workload: Workload) -> Result:
    result = Result(workload.name, workload.flops, workload.nbytes)
    calls = 1 if workload.cold else WARM_CALLS
    graphs, alive = {}, []
    for name, prepare in workload.contenders.items():
        try:
            call = prepare()
            workload.check(call())
            graphs[name] = capture(call, calls)
            alive.append(call)  # a graph reads the buffers that its call owns
        except Exception as error:
            if name == OURS:
                raise
            result.absent[name] = f"{type(error).__name__}: {str(error).strip().partition(chr(10))[0][:100]}"
    result.times = {name: time / calls for name, time in race(graphs, workload.cold).items()}
    return result


def capture(call: Call, calls: int) -> torch.cuda.CUDAGraph:
    call()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        for _ in range(calls):
            call()
    return graph


def race(graphs: dict[str, torch.cuda.CUDAGraph], cold: bool) -> dict[str, float]:
    """Median microseconds. Long kernels drift with the card's power limit, so no contender keeps its place."""
    samples: dict[str, list[float]] = {name: [] for name in graphs}
    ballast, order = torch.zeros(2**26, device="cuda"), random.Random(0)
    for _ in range(ROUNDS):
        for name in order.sample(list(graphs), len(graphs)):
            start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
            # Either keeps the card busy while the host queues the timed replay. A read leaves no dirty lines in L2.
            if cold:
                ballast.sum()
            else:
                graphs[name].replay()
            start.record()
            graphs[name].replay()
            end.record()
            end.synchronize()
            samples[name].append(1000 * start.elapsed_time(end))
    return {name: statistics.median(times) for name, times in samples.items()}
