"""Merging two attention results, through FlashInfer's interface. Its LSEs are base 2."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from ..timing import OURS, Call, Workload
from .common import randn

TOKENS = 16384


def merge(ops: Any) -> Iterator[Workload]:
    """Merging two states of 32 heads of 128"""
    a = randn(TOKENS, 32, 128)
    b = randn(TOKENS, 32, 128)
    a_lse, b_lse = torch.randn(2, TOKENS, 32, device="cuda")

    def check(result: tuple[Tensor, Tensor]) -> None:
        out, lse = result
        expected_lse = torch.logaddexp2(a_lse, b_lse)
        a_share = (a_lse - expected_lse).exp2()[..., None]
        torch.testing.assert_close(out.float(), a_share * a + (1 - a_share) * b, rtol=1e-2, atol=1e-3)
        torch.testing.assert_close(lse, expected_lse, rtol=1e-4, atol=1e-4)

    def ours(ops: Any) -> Call:
        return lambda: ops.compat.flashinfer.merge_state(a, a_lse, b, b_lse)

    def theirs() -> Call:
        import flashinfer

        return lambda: flashinfer.merge_state(a, a_lse, b, b_lse)

    nbytes = 3 * (a.nbytes + a_lse.nbytes)
    yield Workload("16k tokens", {OURS: ours}, {"FlashInfer": theirs}, check, nbytes=nbytes)
