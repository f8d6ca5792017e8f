"""Argument checks that all ops share. Each names the argument, what came and what is needed."""

import math
import numbers
import warnings
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

FLOATS = (torch.float16, torch.bfloat16, torch.float32)
FP8 = (torch.float8_e4m3fn, torch.float8_e5m2, torch.float8_e4m3fnuz)
STORED = FLOATS + FP8  # of keys and values
INDICES = (torch.int32, torch.int64)
WORDS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}  # the integer dtype of each size in bytes


def tensor(
    name: str,
    value: Any,
    dtypes: Sequence[torch.dtype],
    device: torch.device | None = None,
    dims: Sequence[int] | None = None,
) -> Tensor:
    """A dense tensor with one of these dtypes, and, where they are given, on that device and of one of those ranks."""
    if not isinstance(value, Tensor):
        raise TypeError(f"{name} must be a tensor, got {type(value).__name__}")
    if value.layout != torch.strided:
        raise TypeError(f"{name} must be a dense tensor, got layout {value.layout}")
    if value.dtype not in dtypes:
        raise TypeError(f"{name} must have dtype {_one_of(dtypes)}, got {value.dtype}")
    if device is not None and value.device != device:
        raise ValueError(f"{name} must be on {device} like the other tensors, got {value.device}")
    if dims is not None and value.dim() not in dims:
        raise ValueError(f"{name} must have {_one_of(dims)} dimensions, got shape {list(value.shape)}")
    return value


def shape(name: str, value: Tensor, expected: Sequence[int], meaning: str) -> None:
    if value.shape != tuple(expected):
        raise ValueError(f"{name} must have shape {list(expected)} ({meaning}), got {list(value.shape)}")


def vector(
    name: str,
    value: Any,
    device: torch.device,
    length: int | None = None,
    meaning: str = "one for each sequence",
    dtypes: Sequence[torch.dtype] = INDICES,
) -> Tensor:
    """`[n]` or `[n, 1]`, as a contiguous `[n]`."""
    result = tensor(name, value, dtypes, device)
    if result.dim() != 1:
        if result.dim() != 2 or result.shape[1] != 1:
            raise ValueError(f"{name} must have shape [n] or [n, 1], got {list(result.shape)}")
        result = result[:, 0]
    if length is not None and result.shape[0] != length:
        raise ValueError(f"{name} must have {length} entries ({meaning}), got {result.shape[0]}")
    return result.contiguous()


def running_sum(name: str, value: Any, device: torch.device, batch: int | None = None) -> Tensor:
    """The bounds of packed sequences, such as `cu_seqlens`."""
    length = None if batch is None else batch + 1
    result = vector(name, value, device, length, "the number of sequences plus one")
    if result.shape[0] == 0:
        raise ValueError(f"{name} must have at least one entry (the number of sequences plus one), got none")
    return result


def output_dtype(value: Any) -> None:
    if value is not None and not (isinstance(value, torch.dtype) and value in FLOATS):
        raise TypeError(f"out_dtype must be {_one_of(FLOATS)}, got {value}")


def writable(name: str, value: Tensor) -> None:
    for size, stride in zip(value.shape, value.stride(), strict=True):
        if size > 1 and stride == 0 and value.numel() > 0:
            raise ValueError(f"{name} is written to, so it cannot be an expanded view; got strides {value.stride()}")


def number(name: str, value: Any, positive: bool = False) -> float:
    if isinstance(value, bool) or not isinstance(value, (float, int, numbers.Real)):
        raise TypeError(f"{name} must be a number, got {type(value).__name__}")
    try:
        result = value if isinstance(value, float) else float(value)
    except OverflowError:
        result = math.inf
    if positive and not 0 < result < math.inf:
        raise ValueError(f"{name} must be positive and finite, got {value}")
    if not -math.inf < result < math.inf:
        raise ValueError(f"{name} must be finite, got {value}")
    return result


def number_unless_off(name: str, value: Any) -> float | None:
    """None where the value is None or zero."""
    if _is_single(value) and not value:
        return None
    return number(name, value)


def integer(name: str, value: Any, minimum: int | None = None, maximum: int | None = None) -> int:
    if isinstance(value, bool) or not isinstance(value, (int, numbers.Integral)):
        raise TypeError(f"{name} must be an integer, got {type(value).__name__}")
    result = value if isinstance(value, int) else int(value)
    if minimum is not None and result < minimum:
        raise ValueError(f"{name} must be at least {minimum}, got {value}")
    if maximum is not None and result > maximum:
        raise ValueError(f"{name} must be at most {maximum}, got {value}")
    return result


def flag(name: str, value: Any) -> bool:
    """By Python's truth, with a warning where that can mislead: "False" is true."""
    if isinstance(value, bool):
        return value
    if isinstance(value, (str, tuple, list)):
        warnings.warn(f"{name} should be True or False, got {value!r}, which counts as {bool(value)}", stacklevel=3)
    elif not _is_single(value):
        raise TypeError(f"{name} must be True or False, got shape {list(value.shape)}")
    return bool(value)


def choice(name: str, value: Any, choices: Sequence[str]) -> None:
    if not isinstance(value, str) or value not in choices:
        raise ValueError(f"{name} must be one of {choices}, got {value!r}")


def head_scale(name: str, value: Any, device: torch.device, heads: int) -> tuple[float, Tensor | None]:
    """A dequantisation scale, as a number and a tensor of 1 or `heads` entries whose product it is."""
    if value is None:
        return 1.0, None
    if not isinstance(value, Tensor):
        return number(name, value, positive=True), None
    scales = tensor(name, value, FLOATS, device).reshape(-1)
    if scales.shape[0] != 1 and scales.shape[0] != heads:
        raise ValueError(f"{name} must have 1 or {heads} entries (one for each head), got shape {list(value.shape)}")
    return 1.0, scales.contiguous()


def unit_stride(value: Tensor) -> Tensor:
    """The tensor, copied only if its last dimension is not dense."""
    if value.stride(-1) == 1:
        return value
    return value.clone(memory_format=torch.contiguous_format)


def as_dtype(value: Tensor, dtype: torch.dtype) -> Tensor:
    """As `value.to(dtype)`, which takes microseconds even when it has nothing to do."""
    return value if value.dtype == dtype else value.to(dtype)


def as_words(value: Tensor) -> Tensor:
    """A view as integers of the same size, for ops that only move data."""
    return value.view(WORDS[value.element_size()])


def _is_single(value: Any) -> bool:
    """Whether it is anything but an array or tensor of several elements, or of none: those have no truth value."""
    return math.prod(getattr(value, "shape", ())) == 1


def _one_of(choices: Sequence[object]) -> str:
    names = [str(choice) for choice in dict.fromkeys(choices)]
    if len(names) == 1:
        return names[0]
    return f"{', '.join(names[:-1])} or {names[-1]}"
