"""Runs a plan's forward pass: eagerly the first time that its shape comes up, and as a graph from then on."""

import weakref
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from . import graphs
from .request import Request
from .step import Buffers, Plan, Step, layout_of, upload
from .stores.base import Store

MAX_GRAPHS = 64
MAX_FAILED_CAPTURES = 3  # one may be another thread's doing. After this many, the model is taken to sync

Model = Callable[[Step, Store], Tensor]  # gives the logits [B, kept, V]


class InFlight(NamedTuple):
    """The tokens of the previous step, which the host has not read yet."""

    tokens: Tensor  # [rows, 1]
    rows: dict[Request, int]


class Result(NamedTuple):
    logits: Tensor  # they hold until the next step
    step: Step
    was_replayed: bool


class Graph(NamedTuple):
    graph: Any
    buffers: Buffers
    logits: Tensor


@dataclass
class Graphs:
    """Those of one store, while its tensors stay where they are."""

    pool: Any = field(default_factory=lambda: graphs.new_pool())
    by_shape: dict[Any, Graph] = field(default_factory=dict)  # least recently used first
    logits: Tensor | None = None  # the graphs write theirs into one buffer


class Runner:
    def __init__(self, model: Model, device: torch.device) -> None:
        self.model = model
        self.device = device
        self._graphs: weakref.WeakKeyDictionary[object, Graphs] = weakref.WeakKeyDictionary()
        self._logits_like: dict[Any, tuple[torch.Size, torch.dtype]] = {}  # for each shape that has run
        self._failed_captures = 0

    @property
    def can_capture(self) -> bool:
        return graphs.can_capture(self.device) and self._failed_captures < MAX_FAILED_CAPTURES

    def drop_graphs(self) -> None:
        self._graphs.clear()

    def run(self, plan: Plan, store: Store, in_flight: InFlight | None) -> Result:
        shape = layout_of(plan.arrays), plan.variant
        graph = self._graph(plan, store, shape) if plan.may_capture and self.can_capture else None
        buffers = Buffers(plan.arrays, self.device) if graph is None else graph.buffers
        buffers.fill(plan.arrays)
        step = Step(buffers.tensors, plan.variant, plan.embeds, plan.media)
        if plan.pending:
            assert in_flight is not None
            self._feed(plan, step, in_flight)
        if graph is not None:
            graph.graph.replay()
            return Result(graph.logits, step, was_replayed=True)

        logits = self.model(step, store)
        if plan.may_capture:
            self._logits_like[shape] = logits.shape, logits.dtype
        return Result(logits, step, was_replayed=False)

    def _feed(self, plan: Plan, step: Step, in_flight: InFlight) -> None:
        places = [place for place, _ in plan.pending]
        rows = [in_flight.rows[request] for _, request in plan.pending]
        tokens = step.tokens.view(-1, 1)
        if places == rows == list(range(len(rows))):
            tokens[: len(rows)] = in_flight.tokens[: len(rows)]
        else:
            indices = upload({"places": np.array(places, np.int64), "rows": np.array(rows, np.int64)}, self.device)
            tokens[indices["places"]] = in_flight.tokens[indices["rows"]]

    def _graph(self, plan: Plan, store: Store, shape: Any) -> Graph | None:
        if shape not in self._logits_like or store.addresses is None:
            return None
        if store.addresses not in self._graphs:
            self._graphs[store.addresses] = Graphs()
        own = self._graphs[store.addresses]
        graph = own.by_shape.pop(shape, None) or self._capture(plan, store, own, shape)
        if graph is not None:
            own.by_shape[shape] = graph
        if len(own.by_shape) > MAX_GRAPHS:
            del own.by_shape[next(iter(own.by_shape))]
        return graph

    def _capture(self, plan: Plan, store: Store, own: Graphs, shape: Any) -> Graph | None:
        size, dtype = self._logits_like[shape]
        if own.logits is None or own.logits.numel() < size.numel():
            own.logits = torch.empty(size.numel(), dtype=dtype, device=self.device)
        logits = own.logits[: size.numel()].view(size)
        buffers = Buffers(plan.arrays, self.device)
        buffers.fill(plan.arrays)
        step = Step(buffers.tensors, plan.variant)

        def forward() -> None:
            logits.copy_(self.model(step, store))

        try:
            graph = graphs.capture(forward, self.device, own.pool)
        except RuntimeError:
            own.pool = graphs.new_pool()  # torch may not capture into the same one again
            self._failed_captures += 1
            return None
        self._failed_captures = 0
        return Graph(graph, buffers, logits)
