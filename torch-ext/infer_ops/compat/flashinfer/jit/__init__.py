"""FlashInfer's `jit` module, with which programs compile its CUDA ahead of time. Here there is none to compile.

Only the functions that we have get a `gen_*_module`. To compile our own kernels ahead of time, call `warmup`.
"""

from ..._aliases import serve_under_any_name
from . import attention, core, env
from .core import JitSpec, MissingJITCacheError, build_jit_specs

__all__ = ["JitSpec", "MissingJITCacheError", "attention", "build_jit_specs", "core", "env"]

serve_under_any_name(__name__)
