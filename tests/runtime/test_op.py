"""What one `Op` declaration gives, and what a replayed one may do."""

import dataclasses
import importlib
import importlib.util
import uuid

import pytest
import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

from batches import filled, ints


def runtime(ops, name):
    return importlib.import_module(f"{ops.__name__}._runtime.{name}")


@dataclasses.dataclass
class Options:
    factor: float = 1.0
    rounding: str = "none"


@dataclasses.dataclass
class Scale:
    x: Tensor
    options: Options
    out: Tensor


def scale(call):
    result = call.x * call.options.factor
    call.out.copy_(result.floor() if call.options.rounding == "down" else result)


def declare(ops, **fields):
    fields = {"writes": ("out",), "launch": scale, "eager": scale} | fields
    return runtime(ops, "op").Op(f"scale_{uuid.uuid4().hex}", Scale, **fields)


def test_a_nested_record_compiles_as_one_op_and_refuses_gradients(ops):
    op = declare(ops, gradient_sources=("x",))

    def function(x):
        call = Scale(x, Options(2.5, "down"), torch.empty_like(x))
        op(call)
        return call.out

    for run in function, torch.compile(function, fullgraph=True, backend="aot_eager"):
        out = run(torch.ones(3, requires_grad=True))
        assert out.tolist() == [2, 2, 2]
        with pytest.raises(NotImplementedError, match="forward only"):
            out.sum().backward()
    assert function(torch.ones(3, device="meta")).shape == (3,)


def test_the_device_chooses_the_back_end(ops, device):
    ran = []
    op = declare(ops, launch=lambda call: ran.append("launch"), eager=lambda call: ran.append("eager"))
    x = torch.ones(1, device=device)
    op(Scale(x, Options(), x))
    assert ran == ["launch" if runtime(ops, "dispatch").uses_triton(x) else "eager"]


@pytest.mark.parametrize("device", ["interpreter"], indirect=True)
def test_the_interpreter_can_be_left_to_other_packages(ops, device, monkeypatch):
    uses_triton = runtime(ops, "dispatch").uses_triton
    assert uses_triton(torch.ones(1))
    monkeypatch.setenv("INFER_OPS_INTERPRET", "0")
    assert not uses_triton(torch.ones(1))


def test_a_misspelt_field_is_named(ops):
    with pytest.raises(ValueError, match="Scale has no field options.out"):
        declare(ops, writes=("options.out",))


def test_without_triton_the_kernels_say_what_to_install(ops, monkeypatch):
    runtime(ops, "dispatch")._require_triton.cache_clear()
    monkeypatch.setattr(importlib.util, "find_spec", lambda name: None)
    x = filled([1], "cpu")
    assert (ops.attention(x, x, x) == 1).all()
    monkeypatch.setenv("TRITON_INTERPRET", "1")
    monkeypatch.setattr("sys.platform", "win32")
    with pytest.raises(ModuleNotFoundError, match="pip install triton-windows"):
        ops.attention(x, x, x)


class Computations(TorchDispatchMode):
    """Notes the torch ops that do more than allocate or view. A replay would drop them."""

    def __init__(self):
        super().__init__()
        self.names = []

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        if not function.is_view and "empty" not in function.__name__:
            self.names.append(function.__name__)
        return function(*args, **kwargs or {})


def computations_of_replayed_ops(ops, monkeypatch, calls):
    """For each replayed op that `calls` reaches, the computations among its launches."""
    offline = pytest.importorskip("offline")
    found = {}

    def watch(op, launch):
        def watched(call):
            before = len(launches)
            with Computations() as computations:
                launch(call)
            if len(launches) > before:
                found.setdefault(op.name, set()).update(computations.names)

        return watched

    for op in runtime(ops, "op").DECLARED.values():
        if op.replay:
            monkeypatch.setattr(op, "launch", watch(op, op.launch))
    monkeypatch.setattr(offline, "Launch", lambda *arguments: None)
    with offline.pretend(ops, "sm_80") as launches:
        calls()
    return found


def test_replayed_launchers_only_allocate_view_and_launch(ops, monkeypatch):
    cases = pytest.importorskip("compile_cases")
    found = computations_of_replayed_ops(
        ops, monkeypatch, lambda: (cases.features(ops), cases.fused(ops), cases.int4(ops))
    )
    declared = runtime(ops, "op").DECLARED.values()
    assert found == {op.name: set() for op in declared if op.replay and not op.name.startswith("scale_")}


def test_that_check_notices_a_launcher_that_computes(ops, monkeypatch):
    x = filled([1], "cpu")

    def launch(call):
        ops.write_kv(x, None, x, None, slots)
        call.out.zero_()

    slots = ints([0], "cpu")
    monkeypatch.setattr(runtime(ops, "dispatch"), "is_traced", lambda tensor: False)
    op = declare(ops, launch=launch, replay=True)
    found = computations_of_replayed_ops(ops, monkeypatch, lambda: op(Scale(x, Options(), x)))
    assert found[op.name] == {"zero_.default"}
