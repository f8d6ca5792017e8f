"""Everything that the kernel takes from Gluon, whose names change between Triton releases.

Importing this module raises ImportError on a release that the kernel is not known to compile with.
"""

from typing import TypeAlias

import triton

OLDEST = (3, 6)
NEWEST = (3, 9)
RELEASE = tuple(int(part) for part in triton.__version__.split(".")[:2])
if not OLDEST <= RELEASE <= NEWEST:
    raise ImportError("it needs Triton {}.{} to {}.{}".format(*OLDEST, *NEWEST) + f", not {triton.__version__}")

from triton.experimental.gluon import constexpr_function, jit  # noqa: E402
from triton.experimental.gluon import language as gl  # noqa: E402
from triton.experimental.gluon.language.nvidia import hopper  # noqa: E402
from triton.experimental.gluon.nvidia.hopper import TensorDescriptor  # noqa: E402

if RELEASE >= (3, 8):
    tma_load = hopper.tma.async_load
    tma_store = hopper.tma.async_store
else:
    tma_load = hopper.tma.async_copy_global_to_shared
    tma_store = hopper.tma.async_copy_shared_to_global
async_copy = hopper.async_copy
async_load = getattr(async_copy, "async_load", None) or async_copy.async_copy_global_to_shared
barrier = gl.barrier if RELEASE >= (3, 7) else gl.thread_barrier
HAS_PUBLIC_REINTERPRET = gl.constexpr(hasattr(gl.shared_memory_descriptor, "reinterpret"))
tma_store_wait = hopper.tma.store_wait
Descriptor: TypeAlias = hopper.tma.tensor_descriptor
Buffer: TypeAlias = gl.shared_memory_descriptor
mbarrier = hopper.mbarrier
fence_async_shared = hopper.fence_async_shared
mma = hopper.warpgroup_mma
mma_wait = hopper.warpgroup_mma_wait


@jit
def as_block(descriptor: Descriptor, buffer: Buffer) -> Buffer:
    """The buffer, with the rank and layout that the descriptor's copies take."""
    if HAS_PUBLIC_REINTERPRET:
        block = buffer.reinterpret(descriptor.dtype, descriptor.block_shape, descriptor.layout)
    else:
        block = buffer._reinterpret(descriptor.dtype, descriptor.block_shape, descriptor.layout)
    return block


__all__ = [
    "Buffer",
    "Descriptor",
    "TensorDescriptor",
    "as_block",
    "async_copy",
    "async_load",
    "barrier",
    "constexpr_function",
    "fence_async_shared",
    "gl",
    "jit",
    "mbarrier",
    "mma",
    "mma_wait",
    "tma_load",
    "tma_store",
    "tma_store_wait",
]
