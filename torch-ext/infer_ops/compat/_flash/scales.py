"""FlashAttention-3's descales: a factor for each sequence and KV head, by which an fp8 tensor is multiplied."""

from typing import NamedTuple

import torch
from torch import Tensor

from ..._attention import AttentionCall
from ..._runtime import checks as check
from .. import _places
from .options import Options


class Scales(NamedTuple):
    """Each is `[sequences or 1, KV heads or 1]`."""

    logits: Tensor | None
    values: Tensor | None


def read(call: AttentionCall, q: Tensor, options: Options) -> Scales:
    """As in the original, the descale of a tensor that is not fp8 is not read: engines pass them for every dtype."""
    logits = None
    values = None
    if call.kv.k.dtype in check.FP8:
        logits = _compact(call, "k_descale", options.k_descale)
        values = _compact(call, "v_descale", options.v_descale)
    of_queries = _compact(call, "q_descale", options.q_descale) if q.dtype in check.FP8 else None
    if of_queries is not None:
        logits = of_queries if logits is None else logits * of_queries
    return Scales(logits, values)


def apply(call: AttentionCall, scales: Scales) -> Tensor | None:
    """The kernels take the scales that all sequences share. Returns what the result must still be multiplied by."""
    queries = call.queries
    if scales.logits is not None and scales.logits.shape[0] == 1:
        call.kv.k_scale = scales.logits[0].contiguous()
    elif scales.logits is not None:
        queries.q = (queries.q * _for_rows(call, scales.logits)).to(queries.q.dtype)
    if scales.values is None:
        return None
    if scales.values.shape[0] != 1:
        return _for_rows(call, scales.values)
    call.kv.v_scale = scales.values[0].contiguous()
    return None


def _compact(call: AttentionCall, name: str, descale: Tensor | None) -> Tensor | None:
    """Without the dimensions along which it is only expanded."""
    if descale is None:
        return None
    check.tensor(name, descale, check.FLOATS, call.queries.q.device)
    if descale.numel() == 1:
        return descale.reshape(1, 1)
    check.shape(name, descale, (call.queries.batch, call.kv.heads), "sequences by KV heads")
    if descale.stride(0) == 0:
        descale = descale[:1]
    if descale.stride(1) == 0:
        descale = descale[:, :1]
    return descale


def _for_rows(call: AttentionCall, scales: Tensor) -> Tensor:
    """In fp32, to broadcast with the queries."""
    by_head = scales.to(torch.float32).repeat_interleave(call.queries.heads // scales.shape[1], 1)
    return by_head[_places.of_queries(call).sequence][..., None]
