"""In FlashInfer, where its sources and compiled modules are. Here there are no such folders."""

from ..utils import has_flashinfer_jit_cache

__all__ = ["has_flashinfer_jit_cache"]
