"""Declares the fused ops."""

from collections.abc import Callable

import torch

from .._kv.call import check_slots
from .._runtime import debug, dispatch
from .._runtime.op import Op
from . import eager, unfused
from .call import ActivationCall, DeltaNetCall, ExpertsCall, LinearCall, NormCall, RopeCall, RoutingCall
from .launch import delta_net, elementwise, experts, products

RMS_NORM = Op(
    "rms_norm",
    NormCall,
    writes=("out", "total"),
    launch=elementwise.rms_norm,
    eager=eager.rms_norm,
    replay=True,
    gradient_sources=("x", "norm.weight", "addend", "residual", "scale"),
)

ACTIVATION = Op(
    "activation",
    ActivationCall,
    writes=("out",),
    launch=elementwise.activation,
    eager=eager.activation,
    replay=True,
    gradient_sources=("x", "up"),
)


def _check_slots(call: RopeCall) -> None:
    write = call.write
    if write.slots is not None and write.k_cache is not None:
        check_slots(write.slots, write.k_cache)


ROPE = Op(
    "rope",
    RopeCall,
    writes=("q_out", "k_out", "write.k_cache", "write.v_cache"),
    launch=elementwise.rope,
    eager=eager.rope,
    replay=True,
    gradient_sources=("q", "k", "cos", "sin", "q_norm.weight", "k_norm.weight"),
    check_values=_check_slots,
)


def _linear_in_steps(call: LinearCall) -> None:
    with torch.no_grad():
        unfused.linear(call, RMS_NORM, ACTIVATION)


def _by_the_faster(call: LinearCall, back_end: Callable[[LinearCall], None]) -> None:
    if dispatch.uses_triton(call.x) and not products.is_faster(call):
        _linear_in_steps(call)
    else:
        back_end(call)


_PARAMETERS = [f"{each}.{name}" for each in ("first", "second", "third", "fourth") for name in ("weight", "bias")]

LINEAR = Op(
    "linear",
    LinearCall,
    writes=("out",),
    launch=products.linear,
    eager=_linear_in_steps,
    replay=True,
    gradient_sources=("x", "norm.weight", "residual", "gate", *_PARAMETERS),
    around=_by_the_faster,
)

ROUTE = Op(
    "top_k_routing",
    RoutingCall,
    writes=("weights", "indices"),
    launch=experts.route,
    eager=eager.route,
    replay=True,
    gradient_sources=("logits", "expert_scales"),
)

EXPERTS = Op(
    "experts",
    ExpertsCall,
    writes=("out",),
    launch=experts.experts,
    eager=eager.experts,
    gradient_sources=("x", "gate_up", "down", "weights", "norm.weight", "residual", "gate_up_bias", "down_bias"),
)


def _check_state_slots(call: DeltaNetCall) -> None:
    for name, slots in ("state_slots", call.state_slots), ("next_slots", call.next_slots):
        if slots is not None:
            debug.check_range(name, slots, -1, len(call.state_cache) - 1)


DELTA_NET = Op(
    "gated_delta_net",
    DeltaNetCall,
    writes=("out", "conv_cache", "state_cache"),
    launch=delta_net.delta_net,
    eager=eager.delta_net,
    check_values=_check_state_slots,
)
