"""Adapters for transformers, which is imported on first use."""

from ._attention import register
from ._sampling import SamplingProcessor

__all__ = ["SamplingProcessor", "register"]
