"""Fixtures for the tests of the engine."""

import functools
from unittest import mock

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from generation import engine

aten = torch.ops.aten


class Tape(TorchDispatchMode):
    """Stands in for a CUDA graph: it records ops with their very tensors, and replays them without the Python."""

    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        masked = op is aten.index.Tensor and any(index is not None and index.dtype == torch.bool for index in args[1])
        if masked or op.overloadpacket in (aten._local_scalar_dense, aten.nonzero, aten.lift_fresh, aten.isin):
            raise RuntimeError("operation not permitted when stream is capturing")
        call = functools.partial(op, *args, **kwargs or {})
        self.calls.append((call, result := call()))
        return result

    def replay(self):
        for call, result in self.calls:
            for old, new in zip(tree_leaves(result), tree_leaves(call()), strict=True):
                if isinstance(old, torch.Tensor) and old.data_ptr() != new.data_ptr():
                    old.copy_(new)


def record(function, device, pool):
    with mock.patch.object(torch.cuda, "is_current_stream_capturing", lambda: True), Tape() as tape:
        function()
    return tape


@pytest.fixture(params=["stand-in", pytest.param("gpu", marks=pytest.mark.gpu)])
def place(request, ops, monkeypatch):
    """A device on which steps are captured."""
    if request.param == "gpu":
        return "cuda"
    graphs = engine(ops, "graphs")
    monkeypatch.setattr(graphs, "can_capture", lambda device: True)
    monkeypatch.setattr(graphs, "new_pool", object)
    monkeypatch.setattr(graphs, "capture", record)
    return "cpu"


@pytest.fixture
def small_pages(ops, monkeypatch):
    """Pages of four tokens, for models that have no engine yet. Even one shared page is then read only once."""
    monkeypatch.setattr(engine(ops, "stores.memory"), "PAGE_SIZE", 4)
    monkeypatch.setattr(engine(ops, "stores.tables"), "WORTH_GROUPING", 1)
    monkeypatch.setattr(engine(ops, "stores.paged"), "QUESTION_TOKENS", 8)


@pytest.fixture
def poisoned_pages(ops, monkeypatch):
    """A page is full of NaN when a request gets it."""
    allocator = engine(ops, "stores.allocator").PageAllocator
    take = allocator.take

    def poisoned(self, number):
        page = take(self, number)
        for tensor in tree_leaves(self.groups[number].tensors):
            tensor[page] = torch.nan
        return page

    monkeypatch.setattr(allocator, "take", poisoned)


@pytest.fixture
def passes(ops, monkeypatch):
    """For each step of any engine, the real tokens that each of its rows read. Unlike a hook, it changes nothing."""
    runner = engine(ops, "runner").Runner
    run, seen = runner.run, []

    def counted(self, plan, *rest):
        seen.append([work.end - work.start for work in plan.works])
        return run(self, plan, *rest)

    monkeypatch.setattr(runner, "run", counted)
    return seen
