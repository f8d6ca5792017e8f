"""Launches the product of some rows with up to four weights."""

from ..._runtime import driver
from ..._runtime.sizes import ceil_div
from ..call import NOT_GATED, LinearCall, Normalization, Projection
from ..kernels.specs import Tiles
from . import arguments, elementwise, tuning


def is_faster(call: LinearCall) -> bool:
    """Whether `linear` takes this call, and beats PyTorch's products on it."""
    if not tuning.beats_library(_product(call)):
        return False
    return all(weight.is_contiguous() and weight.numel() for weight, _ in call.projections())


def linear(call: LinearCall) -> None:
    from ..kernels.linear import linear

    card = driver.card(call.x.device)
    product = _product(call)
    tiles = tuning.linear_tiles(card, product)
    x = call.x
    norm = call.norm
    if tiles.rows > 1:
        x = elementwise.normalized(x, norm)
        norm = Normalization()
    if product.is_gated:
        second = Projection()
        up = call.second
    else:
        second = call.second
        up = Projection()

    side_by_side = call.first, second, call.third, call.fourth
    widths = [0 if each.weight is None else each.weight.shape[0] for each in side_by_side]
    blocks = sum(ceil_div(width, tiles.outputs) for width in widths)
    driver.launch(
        linear,
        blocks * ceil_div(product.rows, tiles.rows),
        x.device,
        x=x,
        x_stride=arguments.row_stride(x),
        rows=product.rows,
        first_weight=call.first.weight,
        first_bias=call.first.bias,
        second_weight=second.weight,
        second_bias=second.bias,
        third_weight=call.third.weight,
        third_bias=call.third.bias,
        fourth_weight=call.fourth.weight,
        fourth_bias=call.fourth.bias,
        up_weight=up.weight,
        up_bias=up.bias,
        gate=call.gate,
        gate_stride=driver.stride(call.gate, 0),
        residual=call.residual,
        out=call.out,
        **arguments.norm(norm),
        prefetching_programs=_prefetching_programs(call, product, tiles),
        INPUTS=product.inputs,
        FIRST=widths[0],
        SECOND=widths[1],
        THIRD=widths[2],
        FOURTH=widths[3],
        ACTIVATION=call.activation,
        UPCAST=card.interpreted,
        **arguments.tiled(tiles),
        **driver.chained(card),
    )


def _product(call: LinearCall) -> tuning.Product:
    rows, inputs = call.x.shape
    return tuning.Product(rows, inputs, call.out.shape[1], call.activation != NOT_GATED, call.x.element_size())


def _prefetching_programs(call: LinearCall, product: tuning.Product, tiles: Tiles) -> int:
    """The first programs start early, and fetch their weights into the L2 cache while they wait."""
    row_bytes = product.inputs * product.itemsize
    if row_bytes % 16 or any(weight.data_ptr() % 16 for weight, _ in call.projections()):
        return 0
    program_bytes = tiles.outputs * row_bytes * (2 if product.is_gated else 1)
    return tuning.PREFETCH_BYTES // program_bytes
