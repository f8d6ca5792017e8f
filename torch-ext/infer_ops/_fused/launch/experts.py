"""Launches the routing, and the products of the chosen experts."""

from typing import Any

import torch
from torch import Tensor

from ..._runtime import driver
from ..._runtime.sizes import ceil_div
from ..call import ExpertsCall, Normalization, RoutingCall
from ..kernels.specs import Gating
from . import arguments, elementwise, tuning

SUM_BLOCK = 64


def route(call: RoutingCall) -> None:
    from ..kernels.experts import route

    tokens, experts = call.logits.shape
    driver.launch(
        route,
        tokens,
        call.logits.device,
        logits=call.logits,
        weights=call.weights,
        indices=call.indices,
        scale=call.scale,
        expert_scales=call.expert_scales,
        EXPERTS=experts,
        K=call.indices.shape[1],
        RENORMALIZE=call.renormalize,
        **driver.chained(driver.card(call.logits.device)),
        num_warps=1 if experts <= 1024 else 4,
    )


def experts(call: ExpertsCall) -> None:
    tokens, k = call.indices.shape
    if not tuning.has_few_pairs(tokens, k, call.down.shape[0]):
        _in_groups(call)
    elif call.down.is_contiguous():
        _sum_pairs(call, _gate_pairs(call))
    else:
        _sum_transposed_pairs(call, _gate_pairs(call))


def _gating(call: ExpertsCall) -> Gating:
    return Gating(call.activation, call.limit, call.up_offset, call.interleaved)


def _gate_pairs(call: ExpertsCall) -> Tensor:
    """Returns each pair's input to its second product."""
    from ..kernels.experts import gate_pairs

    card = driver.card(call.x.device)
    tokens, k = call.indices.shape
    experts, hidden, width = call.down.shape
    inner = driver.scratch(call.x, (tokens * k, width), call.x.dtype)
    x = call.x
    norm = call.norm
    is_transposed = not call.gate_up.is_contiguous()
    if is_transposed:
        x = elementwise.normalized(x, norm)
        norm = Normalization()
        tiles = tuning.strip_tiles(card, hidden, x.element_size(), call.interleaved)
    else:
        tiles = tuning.one_row_tiles(card, tuning.Product(1, hidden, k * width, True, x.element_size()))
    driver.launch(
        gate_pairs,
        tokens * k * ceil_div(width, tiles.outputs),
        x.device,
        x=x,
        gate_up=call.gate_up,
        bias=call.gate_up_bias,
        indices=call.indices,
        inner=inner,
        EXPERTS=experts,
        K=k,
        HIDDEN=hidden,
        INNER=width,
        GATING=_gating(call),
        TRANSPOSED=is_transposed,
        **arguments.norm(norm),
        **arguments.tiled(tiles),
        **driver.chained(card),
    )
    return inner


def _second_product(call: ExpertsCall, inner: Tensor) -> dict[str, Any]:
    """The arguments that its two kernels share."""
    experts, hidden, width = call.down.shape
    tensors = {
        "inner": inner,
        "down": call.down,
        "bias": call.down_bias,
        "indices": call.indices,
        "weights": call.weights,
    }
    return {**tensors, "EXPERTS": experts, "HIDDEN": hidden, "INNER": width}


def _sum_pairs(call: ExpertsCall, inner: Tensor) -> None:
    from ..kernels.experts import sum_pairs

    card = driver.card(call.x.device)
    tokens, k = call.indices.shape
    _, hidden, width = call.down.shape
    tiles = tuning.pair_sum_tiles(card, k, width)
    driver.launch(
        sum_pairs,
        tokens * ceil_div(hidden, tiles.outputs),
        call.x.device,
        residual=call.residual,
        out=call.out,
        K=k,
        **_second_product(call, inner),
        **arguments.tiled(tiles),
        **driver.chained(card),
    )


def _sum_transposed_pairs(call: ExpertsCall, inner: Tensor) -> None:
    from ..kernels.experts import project_parts, sum_parts

    card = driver.card(call.x.device)
    tokens, k = call.indices.shape
    _, hidden, width = call.down.shape
    tiles = tuning.strip_tiles(card, width, inner.element_size(), is_interleaved=False)
    strips = k * ceil_div(hidden, tiles.outputs)
    splits = tuning.strip_splits(card, strips, ceil_div(width, tiles.inputs))
    parts = driver.scratch(inner, (tokens, k * splits, hidden), torch.float32)
    driver.launch(
        project_parts,
        tokens * strips * splits,
        call.x.device,
        parts=parts,
        SPLITS=splits,
        **_second_product(call, inner),
        **arguments.tiled(tiles),
        **driver.chained(card),
    )
    driver.launch(
        sum_parts,
        tokens * ceil_div(hidden, SUM_BLOCK),
        call.x.device,
        parts=parts,
        residual=call.residual,
        out=call.out,
        PARTS=k * splits,
        HIDDEN=hidden,
        BLOCK=SUM_BLOCK,
        **driver.chained(card),
    )


def _in_groups(call: ExpertsCall) -> None:
    tokens, k = call.indices.shape
    experts, hidden, width = call.down.shape
    sorted_experts, order = call.indices.view(-1).sort()
    each_expert = torch.arange(experts + 1, dtype=call.indices.dtype, device=call.x.device)
    bounds = torch.searchsorted(sorted_experts, each_expert, out_int32=True)

    x = elementwise.normalized(call.x, call.norm)
    inner = x.new_empty(tokens * k, width)
    _project_groups(x, call.gate_up, call.gate_up_bias, order, bounds, inner, gating=_gating(call))
    results = x.new_zeros(tokens * k, hidden)  # no program writes those of pairs without an expert
    _project_groups(inner, call.down, call.down_bias, order, bounds, results, shares=call.weights)
    torch.sum(results.view(tokens, k, hidden), dim=1, out=call.out)
    if call.residual is not None:
        call.out.add_(call.residual.detach())


def _project_groups(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    order: Tensor,
    bounds: Tensor,
    out: Tensor,
    gating: Gating | None = None,
    shares: Tensor | None = None,
) -> None:
    from ..kernels.experts import project_groups

    card = driver.card(x.device)
    pairs, outputs = out.shape
    experts, _, inputs = weight.shape
    product = tuning.Product(ceil_div(pairs, experts), inputs, outputs, gating is not None, x.element_size())
    tiles = tuning.group_tiles(card, product)
    most_tiles = min(pairs // tiles.rows + experts, pairs)
    driver.launch(
        project_groups,
        most_tiles * ceil_div(outputs, tiles.outputs),
        x.device,
        x=x,
        weight=weight,
        bias=bias,
        order=order,
        bounds=bounds,
        shares=shares,
        out=out,
        PAIRS_PER_ROW=pairs // x.shape[0],
        EXPERTS=experts,
        INPUTS=inputs,
        OUTPUTS=outputs,
        GATING=gating,
        TRANSPOSED=not weight.is_contiguous(),
        UPCAST=card.interpreted,
        **arguments.tiled(tiles),
    )
