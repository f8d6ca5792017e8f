"""Padding and its removal in plain PyTorch."""

import torch
from torch import Tensor
from torch.nn.functional import pad

from .call import Move


def pack(call: Move) -> None:
    assert call.indices is not None
    batch, width = call.padded.shape[:2]
    token_num = len(call.packed)
    lengths = _lengths(call)
    row, column, position = _real_tokens(call, lengths)
    count = len(row)
    call.packed[:count] = call.padded[row, column]
    call.packed[count:] = call.fill

    tail = token_num - count
    batch_ids = pad(row, (0, tail), value=-1)
    ends = lengths.cumsum(0)
    cu_seqlens = pad(ends, (1, 0))
    if call.with_offsets:
        offsets = torch.arange(batch, device=lengths.device) * width - cu_seqlens[:-1]
        parts = [batch_ids, cu_seqlens, offsets, cu_seqlens]
    else:
        last_indices = torch.where((lengths > 0) & (ends <= token_num), ends - 1, -1)
        parts = [batch_ids, cu_seqlens, last_indices, pad(position, (0, tail))]
    call.indices.copy_(torch.cat(parts))


def unpack(call: Move) -> None:
    row, column, _ = _real_tokens(call, _lengths(call))
    call.padded.fill_(call.fill)
    call.padded[row, column] = call.packed[: len(row)]


def _lengths(call: Move) -> Tensor:
    return call.lengths.clamp(0, call.padded.shape[1]).long()


def _real_tokens(call: Move, lengths: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """For each token that has a place in `packed`: its row, its column, and its position among the row's real ones."""
    batch, width = call.padded.shape[:2]
    if call.ranks is not None:
        position = call.ranks.long() - 1
    else:
        position = torch.arange(width, device=lengths.device).expand(batch, width)
        if call.left:
            position = position - (width - lengths[:, None])
    is_real = (position >= 0) & (position < lengths[:, None])
    row, column = is_real.nonzero()[: len(call.packed)].unbind(1)
    return row, column, position[row, column]
