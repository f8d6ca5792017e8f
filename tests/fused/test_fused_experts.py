"""Routing and experts, against their definitions."""

import importlib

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


def test_routing_with_scales(ops, device):
    like = device, torch.float32
    logits = randn(3, 11, like=like, scale=8.0)
    expert_scales = randn(11, like=like)
    largest, expected_indices = (logits.double() / 8).topk(3)
    weights, indices = ops.fused.top_k_routing(logits, 3, scale=0.125, expert_scales=expert_scales)
    assert torch.equal(indices, expected_indices)
    assert_near(weights, largest.softmax(-1) * expert_scales[indices], torch.float32)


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


def check_clamped_experts(ops, like, tokens, experts, hidden, inner, transposed, interleaved):
    device, dtype = like
    x = randn(tokens, hidden, like=like)
    gate_up = torch.randn(experts, 2 * inner, hidden, device=device).mul(hidden**-0.5).to(dtype)
    down = torch.randn(experts, hidden, inner, device=device).mul(inner**-0.5).to(dtype)
    biases = {"gate_up_bias": randn(experts, 2 * inner, like=like), "down_bias": randn(experts, hidden, like=like)}
    weights, indices = torch.rand(tokens, experts).to(device).topk(3)
    indices[0, 1] = -1
    norm = ops.fused.Norm(randn(hidden, like=like))

    expected = x.double()
    for expert in range(experts):
        both = linear(rms_norm(x, *norm), gate_up[expert], biases["gate_up_bias"][expert])
        gate, up = (both[:, ::2], both[:, 1::2]) if interleaved else both.chunk(2, dim=-1)
        active = ACTIVATIONS["quick_gelu"](gate.clamp_max(1.5)) * (up.clamp(-1.5, 1.5) + 1)
        shares = (weights * (indices == expert)).sum(-1, keepdim=True)
        expected = expected + shares * linear(active, down[expert], biases["down_bias"][expert])
    if transposed:
        gate_up, down = (each.mT.contiguous().mT for each in (gate_up, down))
    options = {"activation": "quick_gelu", "interleaved": interleaved, "limit": 1.5, "up_offset": 1.0}
    result = ops.fused.experts(x, gate_up, down, indices, weights, norm=norm, residual=x, **biases, **options)
    assert_near(result, expected, dtype, roundings=3)


@pytest.mark.parametrize(("transposed", "interleaved"), [(True, True), (True, False), (False, True)])
@pytest.mark.parametrize(("tokens", "inner", "dtype"), [(1, 40, torch.float32), (9, 72, torch.float16)])
def test_experts_with_biases_and_clamps(ops, device, tokens, inner, dtype, transposed, interleaved):
    check_clamped_experts(ops, (device, dtype), tokens, 3, 72, inner, transposed, interleaved)


def test_a_transposed_product_in_parts(ops, device, monkeypatch):
    tuning = importlib.import_module(f"{ops.__name__}._fused.launch.tuning")
    monkeypatch.setattr(tuning, "strip_splits", lambda *_: 3)  # the last of them is empty
    check_clamped_experts(ops, (device, torch.float16), 2, 12, 24, 72, transposed=True, interleaved=True)


@pytest.mark.gpu
@pytest.mark.parametrize("tokens", [1, 300])
def test_experts_in_the_shape_of_gpt_oss(ops, tokens):
    check_clamped_experts(ops, ("cuda", torch.bfloat16), tokens, 8, 2880, 2880, transposed=True, interleaved=True)


def test_autocast_does_not_narrow_the_experts(ops, device):
    tensors = [torch.randn(shape, device=device) for shape in ((3, 16), (2, 32, 16), (2, 16, 16))]
    routing = ops.fused.top_k_routing(torch.randn(3, 2, device=device), 2)[::-1]
    expected = ops.fused.experts(*tensors, *routing)
    with torch.autocast(device.type, torch.bfloat16):
        assert torch.equal(ops.fused.experts(*tensors, *routing), expected)
