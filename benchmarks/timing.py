"""Times the contenders of a workload fairly: checked first, replayed as CUDA graphs, in shuffled rounds."""

import functools
import random
import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch

OURS = "infer-ops"
COLD_ROUNDS, WARM_ROUNDS = 101, 21  # at the power limit, a median of 21 single calls is off by up to 2%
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
    ceiling: float  # FLOPs, or without them bytes, a microsecond; 0 if the data stay in L2
    times: dict[str, float] = field(default_factory=dict)  # microseconds
    absent: dict[str, str] = field(default_factory=dict)  # why a peer has no time


@functools.cache
def ceilings() -> tuple[float, float]:
    """The FLOPs of a large bf16 product and the bytes of a large sum, in a microsecond."""
    a, data = torch.randn(8192, 8192, dtype=torch.bfloat16, device="cuda"), torch.randn(2**30, device="cuda")
    times = race({"product": capture(lambda: a @ a.T, 1), "sum": capture(data.sum, 1)}, cold=True)
    return 2 * len(a) ** 3 / times["product"], data.nbytes / times["sum"]


def measure(workload: Workload) -> Result:
    result = Result(workload.name, workload.flops, workload.nbytes, ceilings()[not workload.flops] * workload.cold)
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
    result.times = {name: total / calls for name, total in race(graphs, workload.cold).items()}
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
    for _ in range(COLD_ROUNDS if cold else WARM_ROUNDS):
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


def wall(calls: dict[str, Call], rounds: int) -> dict[str, float]:
    """Median milliseconds from each call's start on an idle card to the end of its work, in shuffled rounds."""
    samples: dict[str, list[float]] = {name: [] for name in calls}
    order = random.Random(0)
    for _ in range(rounds):
        for name in order.sample(list(calls), len(calls)):
            torch.cuda.synchronize()
            start = time.perf_counter()
            calls[name]()
            torch.cuda.synchronize()
            samples[name].append(1000 * (time.perf_counter() - start))
    return {name: statistics.median(times) for name, times in samples.items()}


def peak_bytes(call: Call) -> tuple[Any, int]:
    """The call's result, and the most GPU memory that it had allocated at once."""
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    return call(), torch.cuda.max_memory_allocated() - before
