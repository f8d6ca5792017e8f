"""Mends Triton's interpreter where it differs from the compiler. Nothing here is used on a GPU."""

import functools
from typing import Any


@functools.cache
def mend() -> None:
    """The interpreter broadcasts a scalar comparison in its operands' dtype, and from 3.9 on refuses that as a mask."""
    import triton.language as tl
    from triton.runtime.interpreter import InterpreterBuilder, TensorHandle

    splat = InterpreterBuilder.create_splat

    def splat_booleans_as_such(builder: Any, block: Any, scalar: Any) -> Any:
        return splat(builder, block, TensorHandle(scalar.data, tl.int1) if scalar.data.dtype == bool else scalar)

    InterpreterBuilder.create_splat = splat_booleans_as_such
