import math

import pytest
import torch

import reference
from batches import Batch, filled


@pytest.mark.kernels_ci
@pytest.mark.parametrize("cuts", [[50], [20, 30], [1, 0, 49], [5] * 10, [1] * 70], ids=lambda cuts: f"{len(cuts)}")
@pytest.mark.parametrize("stacked", [False, True])
def test_parts_merge_into_the_whole(ops, device, cuts, stacked):
    batch = Batch(device, [(5, sum(cuts))], heads=(3, 1), dims=(32, 40))
    (q,), (k,), (v,) = batch.q, batch.k, batch.v
    parts = [reference.attend(q, *part) for part in zip(k.split(cuts), v.split(cuts), strict=True)]
    outs, lses = [out.half() for out, _ in parts], [lse.float() for _, lse in parts]
    result = ops.merge_attention(*(map(torch.stack, (outs, lses)) if stacked else (outs, lses)))
    assert result[0].dtype == torch.float16
    reference.check(*result, q, k, v)


def test_lse_is_a_natural_logarithm(ops, device):
    lses = [torch.full((1, 1), level, device=device) for level in (math.log(3), 0.0)]
    out, lse = ops.merge_attention([filled([1], device), filled([0], device)], lses)
    assert (out == 0.75).all() and lse.item() == pytest.approx(math.log(4))


@pytest.mark.parametrize("stacked", [False, True])
def test_empty_states_are_ignored_whatever_they_hold(ops, device, stacked):
    outs = [filled([0, math.nan, math.nan], device), filled([0, 2, math.inf], device)]
    lses = list(torch.tensor([[-math.inf] * 3, [-math.inf, 0, -math.inf]], device=device)[..., None])
    out, lse = ops.merge_attention(*(map(torch.stack, (outs, lses)) if stacked else (outs, lses)))
    assert out[:, 0, 0].tolist() == [0, 2, 0] and lse[:, 0].tolist() == [-math.inf, 0, -math.inf]


def test_no_states_and_no_rows(ops, device):
    out, lse = ops.merge_attention(torch.zeros(0, 2, 3, 16, device=device), torch.zeros(0, 2, 3, device=device))
    assert out.shape == (2, 3, 16) and (out == 0).all() and (lse == -math.inf).all()
    out, lse = ops.merge_attention([out[:0], out[:0]], [lse[:0], lse[:0]])
    assert out.shape == (0, 3, 16) and lse.shape == (0, 3)


def test_batched_views_of_mixed_dtypes_and_far_apart_levels(ops, device):
    batch = Batch(device, [])
    a, b = batch.randn(2, 3, 5, 32).transpose(1, 2), batch.randn(2, 5, 3, 64).half()[..., ::2]
    a_lse, b_lse = batch.randn(2, 3, 5).transpose(1, 2) * 100, batch.randn(2, 5, 3) * 100
    out, lse = ops.merge_attention([b, a], [b_lse, a_lse], out_dtype=torch.float32)
    share = torch.sigmoid(a_lse - b_lse)[..., None]
    torch.testing.assert_close(out, share * a + (1 - share) * b)
    torch.testing.assert_close(lse, torch.logaddexp(a_lse, b_lse))


@pytest.mark.parametrize(
    "outs, lses, error, message",
    [
        ([], [], ValueError, "not empty"),
        ([(2, 3, 8)], [(3, 2)], ValueError, r"lses\[0\] must have shape \[2, 3\]"),
        ([(2, 3, 8), (2, 3, 4)], [(2, 3), (2, 3)], ValueError, r"outs\[1\] must have shape \[2, 3, 8\]"),
    ],
)
def test_bad_states(ops, outs, lses, error, message):
    with pytest.raises(error, match=message):
        ops.merge_attention([torch.zeros(shape) for shape in outs], [torch.zeros(shape) for shape in lses])
