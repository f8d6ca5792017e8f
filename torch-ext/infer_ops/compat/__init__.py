"""Drop-ins: other libraries' signatures and conventions over this package's kernels."""

from . import flash_attn, flash_attn_3, flashinfer, sgl_kernel, sglang, vllm_flash_attn
from ._stand_in import stand_in

__all__ = ["flash_attn", "flash_attn_3", "flashinfer", "sgl_kernel", "sglang", "stand_in", "vllm_flash_attn"]
