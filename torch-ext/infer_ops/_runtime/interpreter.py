"""Mends Triton's interpreter where it differs from the compiler. Nothing here is used on a GPU."""

import functools
from typing import Any

import torch

from . import private


@functools.cache
def mend() -> None:
    import triton.language as tl

    builder_class, handle_class = private.interpreter_classes()
    splat = builder_class.create_splat
    dot = builder_class.create_dot
    narrow = builder_class.create_fp_trunc

    def splat_booleans_as_such(builder: Any, block: Any, scalar: Any) -> Any:
        """The interpreter broadcasts a scalar comparison in its operands' dtype, which 3.9 refuses as a mask."""
        if scalar.data.dtype == bool:
            scalar = handle_class(scalar.data, tl.int1)
        return splat(builder, block, scalar)

    def dot_by_rows(builder: Any, a: Any, b: Any, start: Any, *options: Any) -> Any:
        """On some CPUs, NumPy's BLAS rounds a row by its place in the tile. So each row is a product of its own."""
        a_rows = handle_class(a.data[..., None, :], a.dtype)
        b_for_each_row = handle_class(b.data[..., None, :, :], b.dtype)
        start_rows = handle_class(start.data[..., None, :], start.dtype)
        rows = dot(builder, a_rows, b_for_each_row, start_rows, *options)
        return handle_class(rows.data[..., 0, :], rows.dtype)

    def narrow_to_nearest(builder: Any, source: Any, dtype: Any) -> Any:
        """The interpreter rounds to bf16 towards zero."""
        if source.dtype.scalar != tl.float32 or dtype.scalar != tl.bfloat16:
            return narrow(builder, source, dtype)
        rounded = torch.from_numpy(source.data.copy()).bfloat16()
        return handle_class(rounded.view(torch.uint16).numpy(), tl.bfloat16)

    builder_class.create_fp_trunc = narrow_to_nearest
    builder_class.create_splat = splat_booleans_as_such
    builder_class.create_dot = dot_by_rows
