"""Padding and its removal in plain PyTorch."""

import torch

from .call import Move


def move(call: Move) -> None:
    (batch, width), token_num = call.padded.shape[:2], len(call.packed)
    lengths = call.lengths.clamp(0, width).long()
    sums = torch.nn.functional.pad(lengths.cumsum(0), (1, 0))
    if call.ranks is None:
        position = torch.arange(width, device=lengths.device) - (width - lengths[:, None]) * call.left
    else:
        position = call.ranks - 1
    row, token = (x[:token_num] for x in ((position >= 0) & (position < lengths[:, None])).nonzero(as_tuple=True))
    if not call.pack:
        call.padded.fill_(call.fill)[row, token] = call.packed[: len(row)]
        return
    assert call.indices is not None
    call.packed[: len(row)], call.packed[len(row) :] = call.padded[row, token], call.fill
    tail = 0, token_num - len(row)
    if call.with_offsets:
        rest = torch.arange(batch, device=sums.device) * width - sums[:-1], sums
    else:
        last = torch.where((lengths > 0) & (sums[1:] <= token_num), sums[1:] - 1, -1)
        rest = last, torch.nn.functional.pad(position[row, token].long(), tail)
    call.indices.copy_(torch.cat([torch.nn.functional.pad(row, tail, value=-1), sums, *rest]))
