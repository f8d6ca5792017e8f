"""Padding and its removal in plain PyTorch."""

import torch

from .._padding import Move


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
    by_token = (call.packed, call.padded[row, token], call.fill), (call.batch_ids, row, -1)
    for target, source, fill in *by_token, (call.positions, position[row, token], 0):
        if target is not None:
            target[: len(row)], target[len(row) :] = source, fill
    offsets = torch.arange(batch, device=sums.device) * width - sums[:-1]
    last = torch.where((lengths > 0) & (sums[1:] <= token_num), sums[1:] - 1, -1)
    for target, source in (call.cu_seqlens, sums), (call.cu_again, sums), (call.offsets, offsets), (call.last, last):
        if target is not None:
            target.copy_(source)
