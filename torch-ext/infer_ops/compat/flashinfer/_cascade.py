"""Merges of `(v, s)` states: an attention output and its base-2 LSE. A state whose `s` is -inf is ignored."""

import torch
from torch import Tensor

from ..._attention.merge import op as merge
from ..._attention.merge.call import check_state
from ..._runtime import checks as check


def merge_state(v_a: Tensor, s_a: Tensor, v_b: Tensor, s_b: Tensor) -> tuple[Tensor, Tensor]:
    """Merges two states of `[L, H, D]` and `[L, H]`. Returns `v` in v_a's dtype and `s` in fp32."""
    check_state("v_a", v_a, "s_a", s_a)
    check_state("v_b", v_b, "s_b", s_b, like=v_a)
    return merge.merge_pair(v_a, s_a, v_b, s_b, v_a.dtype, base2=True)


def merge_state_in_place(v: Tensor, s: Tensor, v_other: Tensor, s_other: Tensor, mask: Tensor | None = None) -> None:
    """Merges the other state into `v [L, H, D]` and fp32 `s [L, H]`, in the rows where `mask [L]` is True."""
    check.tensor("v", v, check.FLOATS, dims=(3,))
    check.writable("v", v)
    check.tensor("s", s, (torch.float32,))
    check.writable("s", s)
    check_state("v", v, "s", s)
    check_state("v_other", v_other, "s_other", s_other, like=v)
    if mask is not None:
        mask = check.vector("mask", mask, v.device, v.shape[0], "one for each row of v", (torch.bool,))
    merge.merge_into(v, s, v_other, s_other, mask, base2=True)


def merge_states(v: Tensor, s: Tensor) -> tuple[Tensor, Tensor]:
    """Merges the N states of `v [L, N, H, D]` and `s [L, N, H]`. No states give `(0, -inf)`."""
    check.tensor("v", v, check.FLOATS, dims=(4,))
    check_state("v", v, "s", s)
    return merge.merge_stack(v.transpose(0, 1), s.transpose(0, 1), v.dtype, base2=True)
