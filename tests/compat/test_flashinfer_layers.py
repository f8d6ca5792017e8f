"""`compat.flashinfer`: norms, activations, rotary embedding, appends to pages, and packed masks."""

import math

import numpy as np
import pytest
import torch
import torch.nn.functional as F

from batches import ints
from sampling_reference import randn


@pytest.fixture
def flashinfer(ops):
    return ops.compat.flashinfer


def test_norms_in_place(flashinfer, device):
    x, residual, weights = (row.clone() for row in randn(device, 3, 5, 24))
    weight = weights[0]
    total = x + residual
    assert flashinfer.fused_add_rmsnorm(x, residual, weight, 0.5) is None
    torch.testing.assert_close((x, residual), (F.rms_norm(total, (24,), weight, 0.5), total))
    expected = F.rms_norm(x, (24,), 1 + weight, 1e-6)
    assert flashinfer.gemma_rmsnorm(x, weight, out=x) is x
    torch.testing.assert_close(x, expected)


@pytest.mark.parametrize("dtype", [torch.float8_e4m3fn, torch.float8_e5m2])
def test_norms_into_fp8(flashinfer, device, dtype):
    x, residual, weights = (row.half() for row in randn(device, 3, 5, 24))
    weight = weights[0]
    out = torch.empty_like(x, dtype=dtype)
    largest = torch.finfo(dtype).max
    scale = 1 / largest  # so that some results are clamped

    def check(rows):
        expected = (F.rms_norm(rows, (24,), weight.float(), 0.5) / scale).clamp(-largest, largest)
        torch.testing.assert_close(out.float(), expected, rtol=torch.finfo(dtype).eps / 2, atol=0.01)

    flashinfer.rmsnorm_quant(out, x, weight, scale, 0.5)
    check(x.float())
    total = x.float() + residual
    with pytest.raises(TypeError, match="out must have dtype"):
        flashinfer.fused_add_rmsnorm_quant(x, x, residual, weight, scale)
    flashinfer.fused_add_rmsnorm_quant(out, x, residual, weight, torch.tensor([scale], device=device), 0.5)
    check(total)
    assert torch.equal(residual, total.half())


def test_layernorm_takes_weights_in_fp32(flashinfer):
    x = randn("cpu", 5, 24).bfloat16()
    weight, bias = randn("cpu", 2, 24)
    variance, mean = torch.var_mean(x.float(), -1, correction=0, keepdim=True)
    expected = (x - mean) / (variance + 0.5).sqrt() * weight + bias
    torch.testing.assert_close(flashinfer.layernorm(x, weight, bias, 0.5), expected.bfloat16())


def test_norms_of_views_leave_the_rest_alone(flashinfer):
    whole = randn("cpu", 5, 3, 2, 8)
    weight = whole[0, 0, 0].clone()
    expected = whole.clone()
    x, residual, other = whole.unbind(1)
    expected[:, 1] += x
    expected[:, 0] = F.rms_norm(expected[:, 1], (8,), 1 + weight, 1e-6)
    expected[:, 2] = F.rms_norm(other, (8,), weight, 1e-6)
    flashinfer.gemma_fused_add_rmsnorm(x, residual, weight)
    flashinfer.rmsnorm(other, weight, out=other)
    torch.testing.assert_close(whole, expected)


@pytest.mark.parametrize(
    ("name", "activation"),
    [("silu", F.silu), ("gelu", F.gelu), ("gelu_tanh", lambda x: F.gelu(x, approximate="tanh"))],
)
def test_gated_activations(flashinfer, name, activation):
    x = randn("cpu", 2, 3, 16)
    expected = activation(x[..., :8]) * x[..., 8:]
    function = getattr(flashinfer, f"{name}_and_mul")
    torch.testing.assert_close(function(x), expected)
    function(x, out=x[..., 8:])
    torch.testing.assert_close(x[..., 8:], expected)


def test_a_layer_compiles_as_one_graph(flashinfer):
    def layer(x, residual, weight, positions, cache):
        flashinfer.fused_add_rmsnorm(x, residual, weight)
        flashinfer.apply_rope_with_cos_sin_cache_inplace(positions, x[:, :8], x[:, 8:], 8, cache)
        return flashinfer.silu_and_mul(flashinfer.rmsnorm(x, weight)), x, residual

    def arguments():
        x, residual, cache = (row.clone() for row in randn("cpu", 3, 3, 16))
        return x, residual, cache[0], ints([2, 0, 1], "cpu"), cache[:, :8]

    given = arguments()
    expected = layer(*(x.clone() for x in given))
    torch.testing.assert_close(torch.compile(layer, fullgraph=True, backend="aot_eager")(*given), expected)


def turned(x, angles, interleaved):
    """The leading pairs as complex numbers, times `exp(i * angles)`."""
    pairs = angles.shape[1]
    first, second = (
        (slice(0, 2 * pairs, 2), slice(1, 2 * pairs, 2)) if interleaved else (slice(pairs), slice(pairs, 2 * pairs))
    )
    product = torch.complex(x[..., first].double(), x[..., second].double()) * torch.exp(1j * angles)[:, None]
    result = x.clone()
    result[..., first] = product.real
    result[..., second] = product.imag
    return result


def llama31(frequency):
    """At FlashInfer's defaults, by the model's three cases."""
    turns = 8192 * frequency / math.tau
    if turns > 4:
        return frequency
    if turns < 1:
        return frequency / 8
    share = (turns - 1) / 3
    return share * frequency + (1 - share) * frequency / 8


@pytest.mark.parametrize("place", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("kind", ["rope", "llama31_rope"])
@pytest.mark.parametrize("by_sequence", [False, True])
def test_rotary_embedding(flashinfer, place, kind, by_sequence):
    q, k = randn(place, 5, 6, 80).split([4, 2], 1)
    positions = ints([100_000, 100_001, 100_002, 7, 8], place)
    places = (ints([0, 3, 3, 5], place), ints([100_000, 1, 7], place)) if by_sequence else (positions,)
    options = {"rotary_dim": 64, "interleave": by_sequence}
    if kind == "rope":
        options |= {"rope_scale": 2.0, "rope_theta": 500.0}
        frequencies = [500 ** (-pair / 32) / 2 for pair in range(32)]
    else:
        frequencies = [llama31(5e5 ** (-pair / 32)) for pair in range(32)]
    angles = positions[:, None] * torch.tensor(frequencies, dtype=torch.float64, device=place)
    expected = tuple(turned(x, angles, by_sequence) for x in (q, k))

    name = f"apply_{kind}" if by_sequence else f"apply_{kind}_pos_ids"
    torch.testing.assert_close(getattr(flashinfer, name)(q, k, *places, **options), expected)
    getattr(flashinfer, name + "_inplace")(q, k, *places, **options)
    torch.testing.assert_close((q, k), expected)


@pytest.mark.parametrize("is_neox", [False, True])
def test_rotary_embedding_from_a_cache(flashinfer, is_neox):
    q, k = randn("cpu", 3, 96).split([64, 32], 1)
    angles = randn("cpu", 9, 4)
    positions = torch.tensor([8, 0, 3])
    expected = [turned(x.unflatten(1, (-1, 16)), angles[positions].double(), not is_neox).flatten(1) for x in (q, k)]
    flashinfer.apply_rope_with_cos_sin_cache_inplace(
        positions, q, k, 16, torch.cat([angles.cos(), angles.sin()], 1), is_neox
    )
    torch.testing.assert_close([q, k], expected)


PAGES = [ints(values, "cpu") for values in ([3, 0, 2], [0, 2, 2, 3], [2, 0, 1])]  # of 4: 6, 0 and 1 tokens


def test_tokens_outside_every_sequence_are_not_turned(flashinfer):
    q, k = torch.ones(2, 4, 1, 2)
    flashinfer.apply_rope_inplace(q, k, ints([1, 3], "cpu"), ints([5], "cpu"))
    expected = torch.tensor([1, math.cos(5) - math.sin(5), math.cos(6) - math.sin(6), 1])
    torch.testing.assert_close(q[:, 0, 0], expected)


def test_the_places_of_new_tokens(flashinfer):
    lengths = flashinfer.get_seq_lens(*PAGES[1:], 4)
    assert lengths.tolist() == [6, 0, 1]
    requests, positions = flashinfer.get_batch_indices_positions(ints([0, 3, 3, 4], "cpu"), lengths, 5)
    assert (requests.tolist(), positions.tolist()) == ([0, 0, 0, 2, -1], [3, 4, 5, 0, 0])


@pytest.mark.parametrize("kind", ["NHD", "HND", "fp8", "mla"])
def test_an_append_writes_only_the_tokens_that_have_a_place(flashinfer, kind):
    places = ints([0, 0, 2, -1, 1, 0], "cpu"), ints([3, 4, 0, 0, 0, 8], "cpu")
    dtype = torch.float8_e4m3fn if kind == "fp8" else torch.float16
    new = randn("cpu", 6, 2, 1, 8).to(dtype)
    cache = torch.zeros(4, 2, 4, 1, 8, dtype=dtype)
    if kind == "mla":
        flashinfer.append_paged_mla_kv_cache(*new[:, :, 0].unbind(1), *places, *cache[:, :, :, 0].unbind(1), *PAGES)
    elif kind == "HND":
        flashinfer.append_paged_kv_cache(*new.unbind(1), *places, cache.transpose(2, 3), *PAGES, "HND")
    else:
        flashinfer.append_paged_kv_cache(*new.unbind(1), *places, cache.unbind(1), *PAGES)
    expected = torch.zeros(cache.shape)
    expected[[3, 0, 2], :, [3, 0, 0]] = new[:3].float()
    assert torch.equal(cache.float(), expected)


@pytest.mark.parametrize("order", ["big", "little"])
def test_packed_bits_are_numpys(flashinfer, order):
    bits = randn("cpu", 30) > 0
    assert flashinfer.packbits(bits, order).tolist() == np.packbits(bits.numpy(), bitorder=order).tolist()
    packed, bounds = flashinfer.segment_packbits(bits, ints([0, 3, 3, 19, 30], "cpu"), order)
    parts = [np.packbits(part.numpy(), bitorder=order) for part in bits.split([3, 0, 16, 11])]
    assert (packed.tolist(), bounds.tolist()) == (np.concatenate(parts).tolist(), [0, 1, 1, 3, 5])
