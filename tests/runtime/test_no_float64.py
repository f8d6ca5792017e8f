"""Apple's GPUs have no float64, so the PyTorch back end may use it only on the CPU."""

import importlib

import pytest
import torch
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves, tree_map_only

import calls

CPU = torch.device("cpu")
PRETENDED = torch.device("mps")


class OnDevice(torch.Tensor):
    """A tensor in host memory that `PretendedDevice` reports to be on MPS."""

    __torch_function__ = torch._C._disabled_torch_function_impl


class PretendedDevice(TorchFunctionMode):
    """Follows which tensors would be on MPS, and raises where one of them would hold or receive float64."""

    def __torch_function__(self, function, types, args=(), kwargs=None):
        leaves = tree_leaves((args, kwargs))
        is_on_device = any(isinstance(leaf, OnDevice) for leaf in leaves)
        if function == torch.Tensor.device.__get__:
            return PRETENDED if is_on_device else CPU
        if function == torch.Tensor.is_cpu.__get__:
            return not is_on_device

        named_devices = [leaf for leaf in leaves if isinstance(leaf, torch.device)]
        if named_devices:
            is_on_device = named_devices[0] == PRETENDED
        elif function is torch.Tensor.cpu or any(isinstance(leaf, str) and leaf == "cpu" for leaf in leaves):
            is_on_device = False
        args, kwargs = tree_map_only(torch.device, lambda _: CPU, (args, kwargs or {}))
        result = function(*args, **kwargs)

        if is_on_device:
            written = args[2] if function is torch.Tensor.__setitem__ else result
            if any(getattr(leaf, "dtype", None) == torch.float64 for leaf in tree_leaves(written)):
                raise TypeError(f"{function.__name__} puts float64 on the device")
        if isinstance(result, torch.Size):  # which `tree_map_only` would turn into a tuple
            return result
        kind = OnDevice if is_on_device else torch.Tensor
        return tree_map_only(torch.Tensor, lambda tensor: tensor.as_subclass(kind), result)


@pytest.fixture
def untraced(ops, monkeypatch):
    """A subclass would go through the dispatcher, inside which the mode sees nothing."""
    monkeypatch.setattr(importlib.import_module(f"{ops.__name__}._runtime.dispatch"), "is_traced", lambda _: False)


def run_on_device(ops, name):
    arguments = tree_map_only(torch.Tensor, lambda tensor: tensor.as_subclass(OnDevice), calls.arguments(ops, name))
    with PretendedDevice():
        return calls.function(ops, name)(**arguments)


# The offloaded functions take some tensors on the host, and stream them with the device's own means.
@pytest.mark.parametrize("name", [name for name in calls.CALLS if calls.CALLS[name] is not calls.offloaded])
def test_no_float64_reaches_the_device(ops, untraced, name):
    results = tree_leaves(run_on_device(ops, name))
    expected = tree_leaves(calls.function(ops, name)(**calls.arguments(ops, name)))
    for result, on_cpu in zip(results, expected, strict=True):
        if on_cpu is not None:
            assert isinstance(result, OnDevice)
            assert torch.equal(result, on_cpu)


def test_a_back_end_that_stays_on_the_device_is_caught(ops, untraced, monkeypatch):
    distribution = importlib.import_module(f"{ops.__name__}._sampling.eager.distribution").Distribution
    monkeypatch.setattr(distribution, "_read_logits", lambda self: self.call.logits[self.request, self.step].float())
    with pytest.raises(TypeError, match="double puts float64 on the device"):
        run_on_device(ops, "sample")
