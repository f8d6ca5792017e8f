"""Joins the sequence boundaries that a caller passes, `cu_seq_lens_q` and `cu_seq_lens_k`, with the model's mask."""

import dataclasses

import torch
from torch import Tensor

from ._visibility import Visibility


def with_boundaries(visibility: Visibility, boundaries: Tensor, batch: int, tokens: int) -> Visibility:
    """For as many keys as queries. A query then sees a key only if both are in one sequence, and the mask allows it."""
    if visibility.cu_seqlens is not None:
        both = torch.cat([visibility.cu_seqlens, boundaries.to(visibility.cu_seqlens)])
        return dataclasses.replace(visibility, cu_seqlens=both.sort().values)  # a repeated one makes an empty sequence
    if visibility.mask is None and visibility.kv_lens is None:
        return dataclasses.replace(visibility, cu_seqlens=boundaries)

    starts, ends = visibility.kv_starts, visibility.kv_ends
    if starts is not None and ends is not None and batch == 1:
        real_part = boundaries.to(starts).clamp(starts, ends)
        return Visibility(visibility.causal, visibility.window, cu_seqlens=real_part)

    place = torch.arange(batch * tokens, device=boundaries.device)
    sequence = torch.bucketize(place, boundaries, right=True).view(batch, 1, tokens)
    visible = sequence[..., :, None] == sequence[..., None, :]
    if starts is not None and ends is not None:
        key = place[:tokens]
        visible &= ((key >= starts[:, None]) & (key < ends[:, None]))[:, None, None]
    mask = visibility.mask
    if mask is None:
        mask = visible
    elif mask.dtype == torch.bool:
        mask = mask & visible
    else:
        mask = torch.where(visible, mask, torch.finfo(mask.dtype).min)
    return Visibility(visibility.causal, visibility.window, mask=mask)
