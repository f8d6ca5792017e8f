"""Adapters for transformers, which is imported on first use."""

import importlib
from typing import TYPE_CHECKING, Any

from ._attention import register
from ._sampling import SamplingProcessor

if TYPE_CHECKING:
    from ._compressed import CompressedCache
    from ._generate import Completion, generate, generate_many, release
    from ._load import load_cache
    from ._offloaded import OffloadedCache
    from ._paged import PagedCache
    from ._pipeline import KVPressTextGenerationPipeline, register_pipeline

__all__ = [
    "Completion",
    "CompressedCache",
    "KVPressTextGenerationPipeline",
    "OffloadedCache",
    "PagedCache",
    "SamplingProcessor",
    "generate",
    "generate_many",
    "load_cache",
    "register",
    "register_pipeline",
    "release",
]

# Their modules subclass transformers' classes.
_LAZY = {
    "Completion": "._generate",
    "CompressedCache": "._compressed",
    "KVPressTextGenerationPipeline": "._pipeline",
    "OffloadedCache": "._offloaded",
    "PagedCache": "._paged",
    "generate": "._generate",
    "generate_many": "._generate",
    "load_cache": "._load",
    "register_pipeline": "._pipeline",
    "release": "._generate",
}


def __getattr__(name: str) -> Any:
    if name not in _LAZY:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(_LAZY[name], __name__), name)


def __dir__() -> list[str]:
    return __all__
