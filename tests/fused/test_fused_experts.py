"""Routing and experts, against their definitions."""

import pytest
import torch

from fused_reference import ACTIVATIONS, assert_near, linear, randn, rms_norm


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.mark.parametrize("renormalize", [False, True])
@pytest.mark.parametrize(("experts", "k"), [(128, 8), (60, 3), (5, 5)])
def test_routing(ops, device, experts, k, renormalize):
    logits = randn(2, 3, experts, like=(device, torch.float32), scale=2.0)
    expected, expected_indices = logits.double().softmax(-1).topk(k)
    if renormalize:
        expected /= expected.sum(-1, keepdim=True)
    weights, indices = ops.fused.top_k_routing(logits, k, renormalize=renormalize)
    assert torch.equal(indices, expected_indices)
    assert_near(weights, expected, torch.float32)


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_routing_of_ties_and_of_nan(ops, device):
    logits = [[1.0, 2.0, 2.0, 2.0, 0.0], [-torch.inf, 1.0, -torch.inf, -torch.inf, -torch.inf], [torch.nan] * 5]
    weights, indices = ops.fused.top_k_routing(torch.tensor(logits, device=device, dtype=torch.bfloat16), 2)
    assert indices.tolist() == [[1, 2], [1, 0], [0, 1]]
    assert weights[:2].tolist() == [[0.5, 0.5], [1.0, 0.0]]
    assert weights[2].isnan().all()


def expected_experts(x, gate_up, down, indices, weights, activation):
    total = torch.zeros_like(x, dtype=torch.float64)
    for expert in indices.unique().tolist():
        if 0 <= expert < len(down):
            gate, up = linear(x, gate_up[expert]).chunk(2, dim=-1)
            shares = (weights * (indices == expert)).sum(-1, keepdim=True)
            total += shares * linear(ACTIVATIONS[activation](gate) * up, down[expert])
    return total


def check_experts(ops, like, tokens, experts, k, hidden, inner, has_extras):
    device, dtype = like
    x = randn(tokens, hidden, like=like)
    gate_up = torch.randn(experts, 2 * inner, hidden, device=device).mul(hidden**-0.5).to(dtype)
    down = torch.randn(experts, hidden, inner, device=device).mul(inner**-0.5).to(dtype)
    weights, indices = (torch.rand(tokens, experts) * torch.linspace(0, 1, experts)).to(device).topk(k)
    if not has_extras:
        expected = expected_experts(x, gate_up, down, indices, weights, "silu")
        assert_near(ops.fused.experts(x, gate_up, down, indices, weights), expected, dtype, roundings=3)
        return

    indices[0, 0] = -1
    indices[-1, -1] = experts
    norm = ops.fused.Norm(randn(hidden, like=like))
    expected = x + expected_experts(rms_norm(x, *norm), gate_up, down, indices, weights, "gelu")
    result = ops.fused.experts(x, gate_up, down, indices.int(), weights, activation="gelu", norm=norm, residual=x)
    assert_near(result, expected, dtype, roundings=3)


@pytest.mark.parametrize("has_extras", [False, True])
@pytest.mark.parametrize(
    ("tokens", "experts", "dtype"),
    [(1, 4, torch.bfloat16), (2, 13, torch.float32), (3, 6, torch.float32), (80, 5, torch.float16)],
)
def test_experts(ops, device, tokens, experts, dtype, has_extras):
    check_experts(ops, (device, dtype), tokens, experts, 3, 72, 40, has_extras)


@pytest.mark.gpu
@pytest.mark.parametrize("tokens", [1, 5, 64, 2000])
def test_experts_in_a_real_shape(ops, tokens):
    check_experts(ops, ("cuda", torch.bfloat16), tokens, 128, 8, 2048, 768, has_extras=tokens % 2)


def test_autocast_does_not_narrow_the_experts(ops, device):
    tensors = [torch.randn(shape, device=device) for shape in ((3, 16), (2, 32, 16), (2, 16, 16))]
    routing = ops.fused.top_k_routing(torch.randn(3, 2, device=device), 2)[::-1]
    expected = ops.fused.experts(*tensors, *routing)
    with torch.autocast(device.type, torch.bfloat16):
        assert torch.equal(ops.fused.experts(*tensors, *routing), expected)
