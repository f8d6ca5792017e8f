"""Decides how a call runs: on which back end, and whether through torch's dispatcher."""

import functools
import importlib.util
import os
import sys

import torch
from torch import Tensor

from . import private

_DEBUG_VARIABLE = private.encode_for_environment("INFER_OPS_DEBUG")
_ON = private.encode_for_environment("1")


def uses_triton(tensor: Tensor) -> bool:
    """Whether the kernels serve this tensor. The PyTorch back end serves all others."""
    if tensor.is_cuda or (tensor.is_cpu and _is_interpreting()):
        _require_triton()
        return True
    return False


def _is_interpreting() -> bool:
    """Triton's variable serves the whole process, which may want the interpreter only for another package's kernels."""
    return os.environ.get("TRITON_INTERPRET") == "1" and os.environ.get("INFER_OPS_INTERPRET") != "0"


def is_traced(tensor: Tensor) -> bool:
    """Whether the call must appear as a `torch.library` op. Other calls skip the dispatcher and its host time."""
    return (
        torch.compiler.is_compiling()
        or type(tensor) is not Tensor
        or tensor.is_meta
        or private.active_dispatch_modes() > 0
    )


def is_capturing(tensor: Tensor) -> bool:
    """Whether work on this tensor is being recorded in a CUDA graph, so that nothing can be read back."""
    return tensor.is_cuda and torch.cuda.is_current_stream_capturing()


def is_debugging(tensor: Tensor) -> bool:
    """Whether to read index tensors back and check them."""
    return private.environment.get(_DEBUG_VARIABLE) == _ON and not is_capturing(tensor)


@functools.cache
def _require_triton() -> None:
    if importlib.util.find_spec("triton") is None:
        package = "triton-windows" if sys.platform == "win32" else "triton"
        raise ModuleNotFoundError(
            f"infer-ops' kernels need Triton 3.6 or later, which is not installed: run `pip install {package}`. "
            "Tensors on the CPU work without it",
            name="triton",
        )
