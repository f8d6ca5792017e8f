"""Norms, activations and rotary embedding, against their definitions."""

import pytest
import torch

from fused_reference import ACTIVATIONS, DTYPES, assert_near, randn, rms_norm

each_dtype = pytest.mark.parametrize("dtype", DTYPES)


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@each_dtype
@pytest.mark.parametrize(("shape", "zero_centered"), [((3, 5, 48), False), ((2, 5120), True), ((1,), False)])
def test_rms_norm(ops, device, dtype, shape, zero_centered):
    like = device, dtype
    x = randn(*shape[:-1], 2 * shape[-1], like=like, scale=300.0)[..., : shape[-1]]  # its squares overflow fp16
    weight = randn(shape[-1], like=like)
    residual = randn(*shape, like=like)
    expected = rms_norm(x, weight, 1e4, zero_centered)

    assert_near(ops.fused.rms_norm(x, weight, 1e4, zero_centered=zero_centered), expected, dtype)
    result = ops.fused.rms_norm(x, weight, 1e4, zero_centered=zero_centered, residual=residual)
    assert_near(result, expected + residual, dtype)


@each_dtype
def test_add_rms_norm(ops, device, dtype):
    x, residual = randn(2, 7, 200, like=(device, dtype))
    weight = randn(200, like=(device, torch.float32))
    before = x.clone(), residual.clone()
    normed, total = ops.fused.add_rms_norm(x, residual, weight)
    assert_near(total, x.double() + residual, dtype)
    assert_near(normed, rms_norm(total, weight), dtype)
    assert torch.equal(x, before[0]) and torch.equal(residual, before[1])


@each_dtype
@pytest.mark.parametrize("name", ACTIVATIONS)
def test_activations(ops, device, dtype, name):
    gate, up = randn(3, 2 * 1100, like=(device, dtype), scale=2.0).chunk(2, dim=1)
    expected = ACTIVATIONS[name](gate.double())
    assert_near(ops.fused.activation(gate, name), expected, dtype)
    assert_near(ops.fused.gated_activation(gate, up, name), expected * up, dtype)


@pytest.mark.filterwarnings("ignore:overflow:RuntimeWarning")
@pytest.mark.parametrize("name", ACTIVATIONS)
def test_activations_of_large_values(ops, device, name):
    x = torch.tensor([-1e4, -100.0, 0.0, 100.0, 1e4], device=device)
    torch.testing.assert_close(ops.fused.activation(x, name), (x.sign() + 1) / 2 if name == "sigmoid" else x.relu())


def rotate(x, angles, interleaved):
    """As a product of complex numbers."""
    half = angles.shape[-1]
    x = x.double()
    turning = x[..., : 2 * half]
    pairs = turning.unflatten(-1, (half, 2)) if interleaved else turning.unflatten(-1, (2, half)).mT
    turned = torch.view_as_complex(pairs.contiguous()) * torch.exp(1j * angles.double())[..., None, :]
    pairs = torch.view_as_real(turned)
    return torch.cat([(pairs if interleaved else pairs.mT).flatten(-2), x[..., 2 * half :]], dim=-1)


def per_element(table, interleaved):
    return table.repeat_interleave(2, dim=-1) if interleaved else torch.cat([table, table], dim=-1)


@pytest.mark.parametrize("interleaved", [False, True])
@pytest.mark.parametrize(
    ("dtype", "dim", "rotary_dim", "has_norms", "is_wide"),
    [
        (torch.bfloat16, 128, 128, True, True),
        (torch.float16, 96, 96, False, False),
        (torch.float32, 80, 20, True, False),
        (torch.float32, 256, 64, False, True),
    ],
)
def test_rope(ops, device, interleaved, dtype, dim, rotary_dim, has_norms, is_wide):
    like = device, dtype
    q, k = randn(2, 3, 10 + 5, dim, like=like).split([10, 5], dim=2)
    angles = randn(2, 3, rotary_dim // 2, like=(device, torch.float32), scale=3.0)
    tables = angles.cos(), angles.sin()
    if is_wide:
        tables = [per_element(table, interleaved) for table in tables]
    options = {"interleaved": interleaved, "rotary_dim": rotary_dim}
    normed_q, normed_k = q, k
    if has_norms:
        options["q_norm"] = ops.fused.Norm(randn(dim, like=like), 0.5)
        options["k_norm"] = ops.fused.Norm(randn(dim, like=like), 0.25, zero_centered=True)
        normed_q = rms_norm(q, *options["q_norm"])
        normed_k = rms_norm(k, *options["k_norm"])

    rotated_q, rotated_k = ops.fused.rope(q, k, *tables, **options)
    assert_near(rotated_q, rotate(normed_q, angles, interleaved), dtype)
    assert_near(rotated_k, rotate(normed_k, angles, interleaved), dtype)


def test_one_row_of_angles_serves_all_sequences(ops, device):
    q, k = randn(2, 3, 4, 2, 16, like=(device, torch.float32))
    angles = torch.randn(4, 8).to(device)
    expected = rotate(q, angles, False)
    assert_near(ops.fused.rope(q, k, angles.cos(), angles.sin())[0], expected, torch.float32)
    assert_near(ops.fused.rope(q, k, angles.cos()[None], angles.sin()[None])[0], expected, torch.float32)
    assert_near(ops.fused.rope(q[1], k[1], angles.cos(), angles.sin())[0], expected[1], torch.float32)


@pytest.mark.parametrize("stored", [torch.bfloat16, torch.float8_e4m3fn])
def test_rope_and_write_kv_equals_its_two_steps(ops, device, stored):
    like = device, torch.bfloat16
    q, k, v = randn(2, 3, 4 + 3 + 3, 48, like=like).split([4, 3, 3], dim=2)
    cos, sin = randn(2, 2, 3, 48, like=like)
    slots = torch.tensor([[7, -1, 0], [19, 20, 3]], device=device)
    options = {"k_norm": ops.fused.Norm(randn(48, like=like))}
    scales = {"k_scale": 0.5, "v_scale": 4.0}
    ours, expected = torch.ones(2, 2, 5, 3, 4, 48, device=device).to(stored).transpose(3, 4)

    rotated = ops.fused.rope_and_write_kv(q, k, v, cos, sin, *ours, slots, **options, **scales)
    torch.testing.assert_close(rotated, ops.fused.rope(q, k, cos, sin, **options))
    ops.write_kv(rotated[1], v, *expected, slots, **scales)
    assert torch.equal(ours.float(), expected.float())
    assert (ours.float() != 1).flatten(3).any(3).sum() == 2 * 4


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"rotary_dim": 7}, "rotary_dim.* must be even"),
        ({"rotary_dim": 32}, "rotary_dim must be at most 16"),
        ({"cos": torch.ones(3, 4)}, r"cos must be rotary_dim \(16\) wide, or half"),
        ({"cos": torch.ones(5, 8)}, "cos must have a row for each"),
        ({"q_norm": torch.ones(16)}, "q_norm must be a fused.Norm"),
    ],
)
def test_rope_names_what_is_wrong(ops, changes, message):
    given = {"q": torch.ones(3, 2, 16), "k": torch.ones(3, 1, 16), "cos": torch.ones(3, 8), "sin": torch.ones(3, 8)}
    with pytest.raises((TypeError, ValueError), match=message):
        ops.fused.rope(**given | changes)


def test_gradients_are_refused_without_tying_the_caches_to_them(ops, device):
    k = torch.randn(2, 2, 8, device=device, requires_grad=True)
    cos, sin = torch.randn(2, 2, 4, device=device)
    k_cache = torch.zeros(2, 2, 8, device=device)
    v_cache = torch.zeros_like(k_cache)
    slots = torch.arange(2, device=device)
    _, rotated = ops.fused.rope_and_write_kv(k, k, k, cos, sin, k_cache, v_cache, slots)
    assert torch.equal(k_cache, rotated)
    assert not k_cache.requires_grad
    assert not v_cache.requires_grad
    with pytest.raises(NotImplementedError, match="forward only"):
        rotated.sum().backward()


def test_a_norm_with_a_scale(ops, device):
    like = device, torch.float32
    x, residual = randn(2, 3, 40, like=like)
    weight = randn(40, like=like)
    result = ops.fused.rms_norm(x, weight, residual=residual, scale=torch.tensor([-0.25], device=device))
    assert_near(result, (rms_norm(x, weight) + residual) / -4, torch.float32)
