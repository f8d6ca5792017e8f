"""Padding removal, beside plain PyTorch."""

from typing import Any

import torch
from torch import Tensor

from . import timing
from .report import markdown
from .timing import Call, Workload

BATCH = 256
WIDTH = 8192
ROUNDS = 201
PEER = "torch, eager"


def padding(ops: Any) -> str:
    """Unpadding 256 rows of up to 8,192 token ids, with Python's time"""
    work = workload()
    calls = {PEER: work.peers[PEER]()}
    for name, prepare in work.ours.items():
        calls[name] = prepare(ops)
        work.check(calls[name]())
    times = timing.wall(calls, ROUNDS)
    rows = [[name, f"{1000 * ms:.1f}", f"{times[PEER] / ms:.2f}"] for name, ms in times.items()]
    return markdown([["Call", "µs", "torch's time over this"], *rows])


def workload() -> Workload:
    ids = torch.randint(9, (BATCH, WIDTH), device="cuda")
    lengths = torch.randint(1, WIDTH + 1, (BATCH,), device="cuda")
    total = int(lengths.sum())

    def with_torch() -> tuple[Tensor, Tensor, Tensor]:
        mask = torch.arange(WIDTH, device="cuda") < lengths[:, None]
        tokens = ids[mask]
        batch_ids = mask.nonzero()[:, 0]
        cu_seqlens = torch.nn.functional.pad(lengths.cumsum(0), (1, 0))
        return tokens, batch_ids, cu_seqlens

    def get_padding_offset(ops: Any) -> Call:
        return lambda: ops.get_padding_offset(ids, lengths, total)

    def unpad(ops: Any) -> Call:
        return lambda: ops.unpad(ids, lengths, token_num=total)

    def check(result: Any) -> None:
        if hasattr(result, "tokens"):
            tokens, cu_seqlens, _, batch_ids, _ = result
        else:
            tokens, _, batch_ids, cu_seqlens, _ = result
        torch.testing.assert_close((tokens, batch_ids, cu_seqlens), with_torch(), check_dtype=False)

    ours = {"`get_padding_offset`": get_padding_offset, "`unpad`": unpad}
    return Workload(f"{BATCH} rows", dict(ours), {PEER: lambda: with_torch}, check)
