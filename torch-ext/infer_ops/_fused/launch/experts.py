"""Launches the routing, and the products of the chosen experts."""

import torch
from torch import Tensor

from ..._runtime import driver
from ..._runtime.sizes import ceil_div
from ..call import ExpertsCall, RoutingCall
from . import arguments, elementwise, tuning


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
        EXPERTS=experts,
        K=call.indices.shape[1],
        RENORMALIZE=call.renormalize,
        **driver.chained(driver.card(call.logits.device)),
        num_warps=1 if experts <= 1024 else 4,
    )


def experts(call: ExpertsCall) -> None:
    tokens, k = call.indices.shape
    if tuning.has_few_pairs(tokens, k, call.down.shape[0]):
        _pair_by_pair(call)
    else:
        _in_groups(call)


def _pair_by_pair(call: ExpertsCall) -> None:
    from ..kernels.experts import gate_pairs, sum_pairs

    device = call.x.device
    card = driver.card(device)
    tokens, k = call.indices.shape
    experts, hidden, width = call.down.shape
    inner = driver.scratch(call.x, (tokens * k, width), call.x.dtype)
    shared = {"indices": call.indices, "inner": inner, "EXPERTS": experts, "K": k, "HIDDEN": hidden, "INNER": width}
    shared |= driver.chained(card)

    tiles = tuning.one_row_tiles(card, tuning.Product(1, hidden, k * width, True, call.x.element_size()))
    driver.launch(
        gate_pairs,
        tokens * k * ceil_div(width, tiles.outputs),
        device,
        x=call.x,
        gate_up=call.gate_up,
        ACTIVATION=call.activation,
        **arguments.norm(call.norm),
        **arguments.tiled(tiles),
        **shared,
    )
    tiles = tuning.pair_sum_tiles(card, k, width)
    driver.launch(
        sum_pairs,
        tokens * ceil_div(hidden, tiles.outputs),
        device,
        down=call.down,
        weights=call.weights,
        residual=call.residual,
        out=call.out,
        **arguments.tiled(tiles),
        **shared,
    )


def _in_groups(call: ExpertsCall) -> None:
    tokens, k = call.indices.shape
    experts, hidden, width = call.down.shape
    sorted_experts, order = call.indices.view(-1).sort()
    each_expert = torch.arange(experts + 1, dtype=call.indices.dtype, device=call.x.device)
    bounds = torch.searchsorted(sorted_experts, each_expert, out_int32=True)

    x = elementwise.normalized(call.x, call.norm)
    inner = x.new_empty(tokens * k, width)
    _project_groups(x, call.gate_up, order, bounds, inner, activation=call.activation)
    results = x.new_zeros(tokens * k, hidden)  # no program writes those of pairs without an expert
    _project_groups(inner, call.down, order, bounds, results, shares=call.weights)
    torch.sum(results.view(tokens, k, hidden), dim=1, out=call.out)
    if call.residual is not None:
        call.out.add_(call.residual.detach())


def _project_groups(
    x: Tensor,
    weight: Tensor,
    order: Tensor,
    bounds: Tensor,
    out: Tensor,
    activation: str | None = None,
    shares: Tensor | None = None,
) -> None:
    from ..kernels.experts import project_groups

    card = driver.card(x.device)
    pairs, outputs = out.shape
    experts, _, inputs = weight.shape
    product = tuning.Product(ceil_div(pairs, experts), inputs, outputs, activation is not None, x.element_size())
    tiles = tuning.group_tiles(card, product)
    most_tiles = min(pairs // tiles.rows + experts, pairs)
    driver.launch(
        project_groups,
        most_tiles * ceil_div(outputs, tiles.outputs),
        x.device,
        x=x,
        weight=weight,
        order=order,
        bounds=bounds,
        shares=shares,
        out=out,
        PAIRS_PER_ROW=pairs // x.shape[0],
        EXPERTS=experts,
        INPUTS=inputs,
        OUTPUTS=outputs,
        ACTIVATION=activation,
        UPCAST=card.interpreted,
        **arguments.tiled(tiles),
    )
