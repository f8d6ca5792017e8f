"""Merges attention results over disjoint sets of keys into the result over their union."""

from collections.abc import Sequence

import torch
from torch import Tensor

from ._attention.merge.call import check_state
from ._attention.merge.op import merge_pair, merge_stack
from ._runtime import checks as check


def merge_attention(
    outs: Sequence[Tensor] | Tensor, lses: Sequence[Tensor] | Tensor, *, out_dtype: torch.dtype | None = None
) -> tuple[Tensor, Tensor]:
    """Merges `(out, lse)` pairs, in fp32. A state whose `lse` is -inf is ignored, whatever its `out` holds.

    Args:
        outs: tensors of one shape `[..., H, Dv]`, in a list or stacked along a first dimension.
        lses: their natural log-sum-exps, `[..., H]`, in the same form. At most one should include a sink.
        out_dtype: the result's dtype. Default: that of the first of `outs`.

    Returns:
        `(out, lse)`, with `lse` in fp32.
    """
    check.output_dtype(out_dtype)
    if isinstance(outs, Tensor):
        lses = check_state("outs", outs, "lses", lses)
        if outs.dim() < 3:
            raise ValueError(f"stacked outs must be [states, ..., heads, dim], got {list(outs.shape)}")
        return merge_stack(outs, lses, out_dtype or outs.dtype)
    if not isinstance(outs, (list, tuple)) or not isinstance(lses, (list, tuple)):
        raise TypeError(
            f"outs and lses must be two lists or two tensors, got {type(outs).__name__} and {type(lses).__name__}"
        )
    if len(outs) != len(lses) or not outs:
        raise ValueError(f"outs and lses must be equally long and not empty, got {len(outs)} and {len(lses)}")
    for index in range(len(outs)):
        check_state(f"outs[{index}]", outs[index], f"lses[{index}]", lses[index], like=outs[0])
    if len(outs) != 2:
        return merge_stack(torch.stack(list(outs)), torch.stack(list(lses)), out_dtype or outs[0].dtype)
    return merge_pair(outs[0], lses[0], outs[1], lses[1], out_dtype or outs[0].dtype)
