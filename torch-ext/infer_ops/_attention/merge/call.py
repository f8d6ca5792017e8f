"""The records of merges, and their checks. A state is an attention output and its LSE."""

from dataclasses import dataclass
from typing import Any

from torch import Tensor

from ..._runtime import checks as check

MAX_DIM = 8192
MAX_ROWS = 2**30


@dataclass(slots=True)
class PairMerge:
    """Outputs are `[T, H, Dv]` with a last stride of 1. LSEs are `[T, H]` and contiguous."""

    out: Tensor
    lse: Tensor
    a: Tensor | None  # None: the first state is in `out` and `lse`
    a_lse: Tensor | None
    b: Tensor
    b_lse: Tensor
    keep: Tensor | None  # bool [T]: the tokens that are written
    base2: bool  # the LSEs, given and returned, are binary logarithms

    @property
    def first_state(self) -> tuple[Tensor, Tensor]:
        if self.a is None or self.a_lse is None:
            return self.out, self.lse
        return self.a, self.a_lse


@dataclass(slots=True)
class StackMerge:
    out: Tensor  # as in `PairMerge`
    lse: Tensor
    outs: Tensor  # [states, T, H, Dv], with a last stride of 1
    lses: Tensor  # [states, T, H], with any strides
    base2: bool


def check_state(out_name: str, out: Any, lse_name: str, lse: Any, like: Tensor | None = None) -> Tensor:
    """Returns the LSE."""
    check.tensor(out_name, out, check.FLOATS, None if like is None else like.device)
    if out.dim() < 2 or not 1 <= out.shape[-1] <= MAX_DIM:
        raise ValueError(f"{out_name} must be [..., heads, dim] with a dim of 1 to {MAX_DIM}, got {list(out.shape)}")
    if out.numel() >= MAX_ROWS * out.shape[-1]:
        raise ValueError(f"{out_name} must have fewer than {MAX_ROWS} rows, got shape {list(out.shape)}")
    if like is not None:
        check.shape(out_name, out, like.shape, "that of the first state")
    check.tensor(lse_name, lse, check.FLOATS, out.device)
    check.shape(lse_name, lse, out.shape[:-1], f"that of {out_name} without the last dimension")
    return lse
