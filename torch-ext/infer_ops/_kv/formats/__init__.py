"""The ways in which keys and values can be stored."""

from typing import Any

from .base import Heads, KVFormat, Scales
from .fp8 import FP8
from .int4 import INT4
from .plain import PLAIN

FORMATS = (PLAIN, FP8, INT4)


def named(kv_format: Any) -> KVFormat:
    for each in FORMATS:
        if type(each.name) is type(kv_format) and each.name == kv_format:
            return each
    raise ValueError(f"kv_format must be one of {tuple(each.name for each in FORMATS)}, got {kv_format!r}")


__all__ = ["FP8", "INT4", "PLAIN", "Heads", "KVFormat", "Scales", "named"]
