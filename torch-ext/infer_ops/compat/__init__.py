"""Drop-ins: other libraries' signatures and conventions over this package's kernels."""

from . import flashinfer, sglang

__all__ = ["flashinfer", "sglang"]
