"""Cuts a part out of a batched call, for a host loop that meets the keys one run at a time."""

import dataclasses

from torch import Tensor

from .call import UNBOUNDED, Problem


def part(whole: Problem, keys: int, rows: slice, queries: slice, k: Tensor, v: Tensor, first_key: int) -> Problem:
    """Some `rows` and `queries` of a call on `keys` keys, on those from `first_key` on that `k` and `v` hold.

    Queries keep their positions. The part has no sinks, since they count only once, and no LSE.
    """
    q, count = whole.q[rows, queries], k.shape[1]
    # A kernel takes the last query to sit on the last key, so the reach moves by the real distance between them.
    shift = keys - whole.q.shape[1] + queries.stop - (first_key + count)
    left = UNBOUNDED if whole.left - shift >= count - 1 else max(whole.left - shift, -q.shape[1])
    right = UNBOUNDED if whole.right + shift >= q.shape[1] - 1 else max(whole.right + shift, -count)
    starts, mask = whole.kv_starts, whole.mask
    if starts is not None:
        starts = (starts[rows].clamp_min(0) - first_key).clamp_(0, count)
    if mask is not None:
        spans = rows, slice(None), queries, slice(first_key, first_key + count)
        mask = mask[tuple(span if size > 1 else slice(None) for span, size in zip(spans, mask.shape, strict=True))]
    return dataclasses.replace(
        whole, q=q, out=whole.out[rows, queries], lse=None, k=k, v=v, batch=q.shape[0], left=left, right=right,
        kv_starts=starts, mask=mask, sinks=None,
    )  # fmt: skip
