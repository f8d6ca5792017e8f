"""Products of some rows with up to four weights, which stay where they are."""

import triton
import triton.language as tl

from . import activation, chain, dots


@triton.jit
def _with_bias(result: tl.tensor, bias: tl.tensor | None, output: tl.tensor) -> tl.tensor:
    if bias is not None:
        result += tl.load(bias + output).to(tl.float32)[:, None]
    return result


@triton.jit(do_not_specialize=["rows", "prefetching_programs"], do_not_specialize_on_alignment=["gate"])
def linear(
    x: tl.tensor,
    x_stride: tl.tensor,
    rows: tl.tensor,
    first_weight: tl.tensor,
    first_bias: tl.tensor | None,
    second_weight: tl.tensor | None,
    second_bias: tl.tensor | None,
    third_weight: tl.tensor | None,
    third_bias: tl.tensor | None,
    fourth_weight: tl.tensor | None,
    fourth_bias: tl.tensor | None,
    up_weight: tl.tensor | None,  # the first weight's result gates this one's
    up_bias: tl.tensor | None,
    gate: tl.tensor | None,  # one for each row
    gate_stride: tl.tensor,
    residual: tl.tensor | None,
    out: tl.tensor,
    norm_weight: tl.tensor | None,  # only with tiles of one row
    eps: tl.tensor,
    prefetching_programs: tl.tensor,
    ZERO_CENTERED: tl.constexpr,
    INPUTS: tl.constexpr,
    FIRST: tl.constexpr,  # the outputs of each weight
    SECOND: tl.constexpr,
    THIRD: tl.constexpr,
    FOURTH: tl.constexpr,
    ACTIVATION: tl.constexpr,
    TILES: tl.constexpr,
    UPCAST: tl.constexpr,
    DEPENDENT: tl.constexpr,
) -> None:
    """One program for each block of rows and block of one weight's outputs. Neighbours share the weight's block."""
    FIRST_BLOCKS: tl.constexpr = (FIRST + TILES.outputs - 1) // TILES.outputs
    SECOND_BLOCKS: tl.constexpr = (SECOND + TILES.outputs - 1) // TILES.outputs
    THIRD_BLOCKS: tl.constexpr = (THIRD + TILES.outputs - 1) // TILES.outputs
    row_blocks = 1 if TILES.rows == 1 else tl.cdiv(rows, TILES.rows)
    row = tl.program_id(0) % row_blocks * TILES.rows + tl.arange(0, TILES.rows)
    block = tl.program_id(0) // row_blocks

    part = tl.cast(block >= FIRST_BLOCKS, tl.int32) + tl.cast(block >= FIRST_BLOCKS + SECOND_BLOCKS, tl.int32)
    if fourth_weight is not None:
        part += tl.cast(block >= FIRST_BLOCKS + SECOND_BLOCKS + THIRD_BLOCKS, tl.int32)
    weight = first_weight
    outputs = FIRST
    out_start = 0
    if second_weight is not None:
        if part == 1:
            weight = second_weight
            outputs = SECOND
            out_start = FIRST
            block -= FIRST_BLOCKS
    if third_weight is not None:
        if part == 2:
            weight = third_weight
            outputs = THIRD
            out_start = FIRST + SECOND
            block -= FIRST_BLOCKS + SECOND_BLOCKS
    if fourth_weight is not None:
        if part == 3:
            weight = fourth_weight
            outputs = FOURTH
            out_start = FIRST + SECOND + THIRD
            block -= FIRST_BLOCKS + SECOND_BLOCKS + THIRD_BLOCKS
    first_output = block * TILES.outputs
    output = first_output + tl.arange(0, TILES.outputs)

    if DEPENDENT:
        if tl.program_id(0) < prefetching_programs:
            elements = tl.minimum(outputs - first_output, TILES.outputs) * INPUTS
            chain.prefetch(weight + first_output.to(tl.int64) * INPUTS, elements)
            if up_weight is not None:
                chain.prefetch(up_weight + first_output.to(tl.int64) * INPUTS, elements)
    chain.wait(DEPENDENT, RELEASE=TILES.rows == 1)

    # Outputs past the end repeat the last one, and are not stored.
    read = tl.minimum(output, outputs - 1)
    place = row.to(tl.int64)[None, :] * (FIRST + SECOND + THIRD + FOURTH) + (out_start + output)[:, None]
    is_inside = (row < rows)[None, :] & (output < outputs)[:, None]
    if residual is not None:
        addend = tl.load(residual + place, is_inside, 0.0)
    if TILES.rows == 1:
        result, up = dots.of_one_row(x, weight, up_weight, read, norm_weight, eps, ZERO_CENTERED, INPUTS, TILES)
    else:
        starts = x + row.to(tl.int64) * x_stride
        result, up = dots.of_many_rows(starts, row < rows, weight, up_weight, read, INPUTS, TILES, UPCAST)
        # These programs are few and large. Released earlier, the next kernel's would crowd onto the first free cores.
        chain.release(DEPENDENT)

    if part == 0:
        result = _with_bias(result, first_bias, read)
    elif part == 1:
        result = _with_bias(result, second_bias, read)
    elif part == 2:
        result = _with_bias(result, third_bias, read)
    else:
        result = _with_bias(result, fourth_bias, read)
    if up_weight is not None:
        result = activation.apply(result, ACTIVATION) * _with_bias(up, up_bias, read)
    if gate is not None:
        result *= tl.sigmoid(tl.load(gate + row.to(tl.int64) * gate_stride, row < rows, 0.0).to(tl.float32))[None, :]
    if residual is not None:
        result += addend.to(tl.float32)
    tl.store(out + place, result, is_inside)
