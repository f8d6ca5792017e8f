"""flash-attn's rotary embedding of one tensor."""

import torch
from torch import Tensor

from ...._runtime import checks as check
from ... import _places, _rotary

__all__ = ["apply_rotary_emb"]


def apply_rotary_emb(
    x: Tensor,
    cos: Tensor,
    sin: Tensor,
    interleaved: bool = False,
    inplace: bool = False,
    seqlen_offsets: int | Tensor = 0,
    cu_seqlens: Tensor | None = None,
    max_seqlen: int | None = None,
) -> Tensor:
    """Turns the first `2 n` channels of `x [B, T, H, D]` by the rows of `cos` and `sin`, each `[positions, n]`.

    Args:
        interleaved: pair neighbouring channels rather than channels n apart.
        seqlen_offsets: a number or `[B]`: the position of each sequence's first token.
        cu_seqlens: `[B + 1]`, for a packed `x [T, H, D]`.
        max_seqlen: the longest of those sequences, which the tables must cover.
    """
    check.tensor("x", x, check.FLOATS, dims=(4 if cu_seqlens is None else 3,))
    check.tensor("cos", cos, check.FLOATS, x.device, (2,))
    check.tensor("sin", sin, check.FLOATS, x.device)
    check.shape("sin", sin, cos.shape, "that of cos")
    if cos.shape[0] == 0 or 2 * cos.shape[1] > x.shape[-1]:
        raise ValueError(f"cos must have rows, each at most half as long as x's heads; got shape {list(cos.shape)}")
    if cu_seqlens is None:
        batch, longest = x.shape[:2]
        places = _places.batched(batch, longest, x.device)
    else:
        cu_seqlens = check.running_sum("cu_seqlens", cu_seqlens, x.device)
        batch = cu_seqlens.shape[0] - 1
        longest = 0 if max_seqlen is None else check.integer("max_seqlen", max_seqlen, minimum=0)
        places = _places.packed(cu_seqlens, x.shape[0])
    room = cos.shape[0] - longest
    if room < 0:
        raise ValueError(f"cos must have a row for each of {longest} positions, got shape {list(cos.shape)}")
    if isinstance(seqlen_offsets, Tensor):
        positions = check.vector("seqlen_offsets", seqlen_offsets, x.device, batch)[places.sequence] + places.offset
    else:
        positions = check.integer("seqlen_offsets", seqlen_offsets, 0, room) + places.offset
    turned = _rotary.rotate_by_table(x, cos, sin, positions, check.flag("interleaved", interleaved))
    if cu_seqlens is not None:
        turned = torch.where(_places.is_inside(cu_seqlens, x.shape[0])[:, None, None], turned, x)
    return x.copy_(turned) if check.flag("inplace", inplace) else turned
