"""Dependent launch: a kernel starts while the one before it still runs, and fetches its weights meanwhile."""

import triton
import triton.language as tl

_PREFETCH = tl.constexpr("""{
    .reg .b32 thread;
    .reg .pred is_first;
    mov.u32 thread, %tid.x;
    setp.eq.u32 is_first, thread, 0;
    @is_first cp.async.bulk.prefetch.L2.global [$1], $2;
    mov.u32 $0, 0;
}""")


@triton.jit
def wait(DEPENDENT: tl.constexpr) -> None:
    """Lets the next kernel start, and waits for the last one to end. Nothing may be read or written before this."""
    if DEPENDENT:
        tl.extra.cuda.gdc_launch_dependents()
        tl.extra.cuda.gdc_wait()


@triton.jit
def prefetch(start: tl.tensor, elements: tl.tensor) -> None:
    """Brings memory into the L2 cache. All writes pass through that, so this is safe before `wait`.

    The address and the size must be multiples of 16 bytes.
    """
    size = tl.cast(elements * (start.dtype.element_ty.primitive_bitwidth // 8), tl.int32)
    address = start.to(tl.int64, bitcast=True)
    tl.inline_asm_elementwise(_PREFETCH, "=r,l,r", [address, size], tl.int32, is_pure=False, pack=1)
