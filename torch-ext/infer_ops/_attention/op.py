"""Declares the attention op."""

import dataclasses
from collections.abc import Callable

import torch
from torch import Tensor

from .._runtime.op import Op
from . import debug, routing
from .call import AttentionCall
from .eager import attention as eager

WRITES = ("outputs.out", "outputs.lse")
GRADIENT_SOURCES = (
    "queries.q",
    "kv.k",
    "kv.v",
    "kv.fresh_k",
    "kv.fresh_v",
    "kv.k_scale",
    "kv.v_scale",
    "visibility.mask",
    "scoring.sinks",
    "scoring.alibi_slopes",
)


def attend(call: AttentionCall, return_lse: bool = False) -> None:
    """Fills `call.outputs.out`, and its `lse` if that is set or asked for."""
    if return_lse and call.outputs.lse is None:
        q = call.queries.q
        call.outputs.lse = q.new_empty(q.shape[:3], dtype=torch.float32)
    ATTEND(call)


def shares_memory(a: Tensor, b: Tensor | None) -> bool:
    return b is not None and a.untyped_storage().data_ptr() == b.untyped_storage().data_ptr()


def _into_safe_output(call: AttentionCall, back_end: Callable[[AttentionCall], None]) -> None:
    outputs = call.outputs
    if outputs.out.numel() == 0:
        return
    if outputs.own_out or not _needs_a_copy(call):
        back_end(call)
        return
    copy = outputs.out.detach().clone(memory_format=torch.contiguous_format)
    back_end(dataclasses.replace(call, outputs=dataclasses.replace(outputs, out=copy)))
    outputs.out.detach().copy_(copy)


def _needs_a_copy(call: AttentionCall) -> bool:
    """Kernels write dense rows, and no result may replace an input that is still to be read."""
    out = call.outputs.out
    if out.stride(3) != 1:
        return True
    storage = out.untyped_storage().data_ptr()
    kv = call.kv
    for tensor in call.queries.q, kv.k, kv.v, kv.fresh_k, kv.fresh_v:
        if tensor is not None and tensor.untyped_storage().data_ptr() == storage:
            return True
    return False


ATTEND = Op(
    "attend",
    AttentionCall,
    writes=WRITES,
    launch=routing.attend,
    eager=eager.attend,
    replay=True,
    gradient_sources=GRADIENT_SOURCES,
    check_values=debug.check_attention,
    around=_into_safe_output,
)
