"""Adapters for transformers, which is imported on first use."""

import importlib
from typing import TYPE_CHECKING, Any

from ._attention import register
from ._sampling import SamplingProcessor

if TYPE_CHECKING:
    from ._compressed import CompressedCache
    from ._generate import generate
    from ._offloaded import OffloadedCache

__all__ = ["CompressedCache", "OffloadedCache", "SamplingProcessor", "generate", "register"]

# Their modules subclass transformers' classes.
_LAZY = {"CompressedCache": "._compressed", "OffloadedCache": "._offloaded", "generate": "._generate"}


def __getattr__(name: str) -> Any:
    if name not in _LAZY:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(_LAZY[name], __name__), name)


def __dir__() -> list[str]:
    return __all__
