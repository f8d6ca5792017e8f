"""Products for one row, for a few and for many, against their definitions."""

import pytest
import torch

from fused_reference import ACTIVATIONS, DTYPES, assert_near, linear, randn, rms_norm

# Rows, inputs, dtype. One row, a tile's worth, several tiles, and so many that PyTorch's product takes over.
SIZES = [(1, 2100, dtype) for dtype in DTYPES]
SIZES += [(1, 7, torch.bfloat16), (5, 200, torch.bfloat16), (40, 256, torch.float16), (3, 72, torch.float32)]
SIZES += [(1500, 64, torch.bfloat16)]
each_size = pytest.mark.parametrize(("rows", "inputs", "dtype"), SIZES)


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@each_size
def test_linear(ops, device, rows, inputs, dtype):
    like = device, dtype
    x = randn(1, rows, inputs + 8, like=like, scale=3.0)[..., :inputs]
    weight = randn(71, inputs, like=like, scale=inputs**-0.5)
    bias = randn(71, like=like)
    residual = randn(1, rows, 71, like=like)
    norm = ops.fused.Norm(randn(inputs, like=like), 2.0, zero_centered=True)

    assert_near(ops.fused.linear(x, weight), linear(x, weight), dtype)
    result = ops.fused.linear(x, weight, bias, norm=norm, residual=residual)
    assert_near(result, linear(rms_norm(x, *norm), weight, bias) + residual, dtype, roundings=2)

    gate = randn(1, rows, 3, like=like)[..., 1:2]
    gated = linear(x, weight, bias) * ACTIVATIONS["sigmoid"](gate.double())
    assert_near(ops.fused.linear(x, weight, bias, gate=gate), gated, dtype, roundings=2)
    assert_near(ops.fused.linear(x, weight, bias, residual=residual, gate=gate), gated + residual, dtype, roundings=2)


@each_size
def test_linears(ops, device, rows, inputs, dtype):
    like = device, dtype
    x = randn(rows, inputs, like=like)
    weights = [randn(outputs, inputs, like=like, scale=inputs**-0.5) for outputs in (70, 33, 16, 5)]
    biases = [randn(70, like=like), None, randn(16, like=like), randn(5, like=like)]
    norm = ops.fused.Norm(randn(inputs, like=like))

    results = ops.fused.linears(x, weights, biases, norm=norm)
    for result, weight, bias in zip(results, weights, biases, strict=True):
        assert_near(result, linear(rms_norm(x, *norm), weight, bias), dtype, roundings=2)
    for result, weight in zip(ops.fused.linears(x, weights[1:]), weights[1:], strict=True):
        assert_near(result, linear(x, weight), dtype)


@each_size
@pytest.mark.parametrize(("name", "has_extras"), [("silu", False), ("gelu_tanh", True)])
def test_gated_linear(ops, device, rows, inputs, dtype, name, has_extras):
    like = device, dtype
    x = randn(rows, inputs, like=like)
    gate, up = randn(2, 67, inputs, like=like, scale=inputs**-0.5)
    gate_bias, up_bias = randn(2, 67, like=like) if has_extras else (None, None)
    norm = ops.fused.Norm(randn(inputs, like=like)) if has_extras else None

    normed = x if norm is None else rms_norm(x, *norm)
    expected = ACTIVATIONS[name](linear(normed, gate, gate_bias)) * linear(normed, up, up_bias)
    result = ops.fused.gated_linear(x, gate, up, gate_bias, up_bias, activation=name, norm=norm)
    assert_near(result, expected, dtype, roundings=3)


def test_a_transposed_weight_and_one_without_inputs(ops, device):
    like = device, torch.float16
    x = randn(1, 24, like=like)
    weight = randn(24, 9, like=like).T
    assert_near(ops.fused.linear(x, weight), linear(x, weight), torch.float16)
    bias = randn(9, like=like)
    assert torch.equal(ops.fused.linear(x[:, :0], weight[:, :0], bias)[0], bias)


def test_linears_names_what_is_wrong(ops):
    x = torch.ones(2, 8)
    weight = torch.ones(4, 8)
    with pytest.raises(TypeError, match="weights must be a list"):
        ops.fused.linears(x, weight)
    with pytest.raises(ValueError, match="weights must have 1 to 4 entries, got 5"):
        ops.fused.linears(x, [weight] * 5)
    with pytest.raises(ValueError, match=r"weights\[1\] must have shape \[8, 8\]"):
        ops.fused.linears(x, [weight, weight.T])
    with pytest.raises(ValueError, match="biases must have 2 entries"):
        ops.fused.linears(x, [weight, weight], [None])


@pytest.mark.gpu
@pytest.mark.parametrize("rows", [1, 4, 16, 24, 64, 200])
@pytest.mark.parametrize(("hidden", "inner"), [(4096, 14336), (1024, 3072), (576, 1536), (2304, 9216)])
def test_a_chain_of_layers_in_real_shapes(ops, rows, hidden, inner):
    """Each kernel starts before the last has ended. Replayed as a graph, they must still give the same bits."""
    like = "cuda", torch.bfloat16
    gate, up = torch.randn(2, inner, hidden, device="cuda").mul(hidden**-0.5).bfloat16()
    down = torch.randn(hidden, inner, device="cuda").mul(inner**-0.5).bfloat16()
    norm = ops.fused.Norm(randn(hidden, like=like))
    x = randn(rows, hidden, like=like)

    def layers(count, between=lambda: None):
        state = x
        for _ in range(count):
            active = ops.fused.gated_linear(state, gate, up, norm=norm)
            between()
            state = ops.fused.linear(active, down, residual=state)
            between()
        return state

    normed = rms_norm(x, *norm)
    expected = x + linear(ACTIVATIONS["silu"](linear(normed, gate)) * linear(normed, up), down)
    assert_near(layers(1), expected, torch.bfloat16, roundings=2)

    one_by_one = layers(8, torch.cuda.synchronize)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        chained = layers(8)
    for _ in range(10):
        graph.replay()
        assert torch.equal(chained, one_by_one)


@pytest.mark.gpu
def test_a_weight_may_come_from_the_kernel_before(ops):
    like = "cuda", torch.bfloat16
    x = randn(1, 4096, like=like)
    for _ in range(5):
        source = randn(2048, 4096, like=like)
        weight = ops.fused.activation(source)
        assert_near(ops.fused.linear(x, weight), linear(x, weight), torch.bfloat16)
