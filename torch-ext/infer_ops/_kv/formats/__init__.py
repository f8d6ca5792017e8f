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


def for_layer(kv_format: KVFormat, is_latent: bool) -> KVFormat:
    """Sealing would store a latent twice, as key and as value, and save nothing over fp8."""
    return FP8 if is_latent and kv_format.seals else kv_format


__all__ = ["FP8", "INT4", "PLAIN", "Heads", "KVFormat", "Scales", "for_layer", "named"]
