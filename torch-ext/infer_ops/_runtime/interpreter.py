"""Mends Triton's interpreter where it differs from the compiler. Nothing here is used on a GPU."""

import functools
from typing import Any


@functools.cache
def mend() -> None:
    import triton.language as tl
    from triton.runtime.interpreter import InterpreterBuilder, TensorHandle

    splat, dot = InterpreterBuilder.create_splat, InterpreterBuilder.create_dot

    def splat_booleans_as_such(builder: Any, block: Any, scalar: Any) -> Any:
        """The interpreter broadcasts a scalar comparison in its operands' dtype, which 3.9 refuses as a mask."""
        return splat(builder, block, TensorHandle(scalar.data, tl.int1) if scalar.data.dtype == bool else scalar)

    def dot_by_rows(builder: Any, a: Any, b: Any, start: Any, *options: Any) -> Any:
        """On some CPUs, NumPy's BLAS rounds a row by its place in the tile. So each row is a product of its own."""
        a, start = (TensorHandle(x.data[..., None, :], x.dtype) for x in (a, start))
        rows = dot(builder, a, TensorHandle(b.data[..., None, :, :], b.dtype), start, *options)
        return TensorHandle(rows.data[..., 0, :], rows.dtype)

    InterpreterBuilder.create_splat, InterpreterBuilder.create_dot = splat_booleans_as_such, dot_by_rows
