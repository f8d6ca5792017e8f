"""The description of a call of `offloaded_attention`, and its checks."""

from dataclasses import dataclass
from typing import Any

from torch import Tensor

from .._attention import AttentionCall
from .._runtime import checks as check

NO_LIMIT = 2**30


@dataclass(slots=True)
class OffloadCall:
    attention: AttentionCall  # from `detached`: its own keys and values have no tokens
    k: Tensor  # on the host: [B, S, Hkv, D], or [S, Hkv, D] for one sequence
    v: Tensor
    k_tail: Tensor | None  # on the queries' device
    v_tail: Tensor | None
    most_queries: int  # of a sequence, in a block
    most_keys: int  # of a sequence, in a chunk
    budget: int


def check_chunk_size(name: str, size: Any) -> int:
    return NO_LIMIT if size is None else check.integer(name, size, minimum=1)


def check_tail(q: Tensor, k: Tensor, v: Tensor, k_tail: Tensor | None, v_tail: Tensor | None) -> None:
    if (k_tail is None) != (v_tail is None):
        raise ValueError(f"k_tail and v_tail go together, but {'k_tail' if k_tail is None else 'v_tail'} is None")
    if k_tail is not None and v_tail is not None:
        for name, tail, like in ("k", k_tail, k), ("v", v_tail, v):
            check.tensor(f"{name}_tail", tail, (q.dtype,), q.device, (like.dim(),))
            shape = *like.shape[:-3], k_tail.shape[-3], *like.shape[-2:]
            check.shape(f"{name}_tail", tail, shape, f"that of {name}, with k_tail's tokens")
