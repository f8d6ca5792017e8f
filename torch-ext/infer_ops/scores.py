"""Scores for `compress_kv`: fp32 `[B, Hkv, S]`, higher for keys that are worth more.

`k` is `[B, S, Hkv, D]`, or a paged cache with `page_table`; S is then all that the table addresses. `kv_starts` and
`kv_lens` are as for `compress_kv`. fp8 keys are scored as they are stored, without their scale.
"""

import torch
from torch import Tensor

from . import _attention
from ._attention.call import Reach
from ._compress.call import DIFFERENCE, MASS, NORM, KeyScoring, check_keys
from ._compress.op import SCORE
from ._runtime import checks as check

__all__ = ["attention_mass", "key_difference", "key_norm"]

_MAX_MASS_DIM = 256


def key_norm(
    k: Tensor, *, kv_starts: Tensor | None = None, kv_lens: Tensor | None = None, page_table: Tensor | None = None
) -> Tensor:
    """Each key's Euclidean norm, negated. Keys outside the lengths get -inf."""
    return _run(_start(NORM, k, page_table, kv_starts, kv_lens))


def key_difference(
    k: Tensor, *, kv_starts: Tensor | None = None, kv_lens: Tensor | None = None, page_table: Tensor | None = None
) -> Tensor:
    """Each key's cosine to the mean of its head's unit-length keys, negated. Keys outside the lengths get -inf."""
    return _run(_start(DIFFERENCE, k, page_table, kv_starts, kv_lens))


def attention_mass(
    q: Tensor,
    k: Tensor,
    lse: Tensor,
    *,
    causal: bool = False,
    kv_starts: Tensor | None = None,
    kv_lens: Tensor | None = None,
    page_table: Tensor | None = None,
    scale: float | None = None,
    window: int | None = None,
    softcap: float | None = None,
) -> Tensor:
    """The attention weight that each key receives, summed over the queries and the heads of its group.

    Args:
        q: `[B, T, H, D]`, with D at most 256.
        lse: `[B, T, H]`, from `attention` or `paged_attention` with the same options. A query whose LSE is -inf
            adds nothing, which is how to leave out padding.
    """
    call = _start(MASS, k, page_table, kv_starts, kv_lens)
    check.tensor("q", q, check.FLOATS, k.device, (4,))
    check.shape("q", q, (call.out.shape[0], *q.shape[1:]), "one row for each sequence of k")
    if q.shape[3] > _MAX_MASS_DIM:
        raise ValueError(f"attention_mass takes a head dim of at most {_MAX_MASS_DIM}, got {q.shape[3]}")
    check.tensor("lse", lse, (torch.float32,), k.device)
    check.shape("lse", lse, q.shape[:3], "that of q without its dim")

    # An attention call on no sequences checks the heads and the options.
    no_rows = k.new_empty(0, 0, *k.shape[-2:])
    attention = _attention.dense(q[:0], no_rows, no_rows, scale=scale)
    _attention.set_window(attention, check.flag("causal", causal), window)
    _attention.set_biases(attention, softcap)

    call.q = check.unit_stride(q.detach())
    call.lse = lse.detach().contiguous()
    call.reach = Reach(attention.visibility.left, attention.visibility.right)
    call.scale = attention.scoring.scale
    call.softcap = attention.scoring.softcap
    return _run(call)


def _start(kind: str, k: Tensor, table: Tensor | None, kv_starts: Tensor | None, kv_lens: Tensor | None) -> KeyScoring:
    keys = check_keys(k, table, kv_starts, kv_lens)
    out = k.new_empty(keys.batch, k.shape[-2], keys.capacity, dtype=torch.float32)
    return KeyScoring(out, keys, kind, Reach())


def _run(call: KeyScoring) -> Tensor:
    SCORE(call)
    return call.out
