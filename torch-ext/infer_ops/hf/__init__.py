"""Adapters for transformers, which is imported on first use."""

from ._attention import register

__all__ = ["register"]
