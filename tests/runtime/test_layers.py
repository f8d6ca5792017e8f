"""The Hub layers, swapped in by `kernels.kernelize` for modules in plain PyTorch."""

import pytest
import torch
from kernels import LayerRepository, Mode, kernelize, use_kernel_forward_from_hub, use_kernel_mapping
from torch import nn


def naive(q, k, v, scale, window):
    distance = torch.arange(k.shape[1] - q.shape[1], k.shape[1])[:, None] - torch.arange(k.shape[1])
    hidden = ((distance < 0) | (distance >= window)).to(q.device)
    weights = (torch.einsum("bthd,bshd->bhts", q, k) * scale).masked_fill(hidden, -torch.inf).softmax(3)
    return torch.einsum("bhts,bshd->bthd", weights, v)


@use_kernel_forward_from_hub("CausalAttention")
class CausalAttention(nn.Module):
    scale = 0.4
    window = 3

    def forward(self, q, k, v):
        return naive(q, k, v, self.scale, self.window)


@use_kernel_forward_from_hub("PagedAttention")
class PagedAttention(nn.Module):
    scale = 0.4
    window = 5

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.k_cache, self.v_cache = (nn.Buffer(torch.randn(3, 4, 2, 16)) for _ in range(2))

    def forward(self, q, k, v, slots, page_table, kv_lens):
        self.k_cache.flatten(0, 1)[slots] = k
        self.v_cache.flatten(0, 1)[slots] = v
        k, v = (cache[page_table].flatten(1, 2)[:, : kv_lens[0]] for cache in (self.k_cache, self.v_cache))
        return naive(q, k, v, self.scale, self.window)


@use_kernel_forward_from_hub("Sampler")
class Sampler(nn.Module):
    def forward(self, logits, temperature, top_k, top_p):
        raise AssertionError("kernelize left this module as it was")


@pytest.fixture
def swap(repo_id):
    def run(module, device, mode=Mode.INFERENCE):
        name = type(module).__name__
        kind = "rocm" if torch.version.hip and device.type == "cuda" else device.type
        layer = LayerRepository(repo_id, layer_name=name, version=1, trust_remote_code=True)
        with use_kernel_mapping({name: {kind: layer}}):
            return kernelize(module.to(device), mode=mode, device=kind, use_fallback=False)

    return run


def test_causal_attention(ops, swap, device):
    q, k, v = torch.randn(3, 2, 7, 2, 16, device=device)
    swapped = swap(CausalAttention(), device)
    assert swapped.forward.__func__ is ops.layers.CausalAttention.forward
    torch.testing.assert_close(swapped(q[:, 2:], k, v), CausalAttention()(q[:, 2:], k, v), atol=1e-5, rtol=1e-4)


def test_paged_attention(ops, swap, device):
    plain = PagedAttention().to(device)
    swapped = swap(PagedAttention(), device, Mode.INFERENCE | Mode.TORCH_COMPILE)
    assert swapped.forward.__func__ is ops.layers.PagedAttention.forward
    indices = (torch.tensor(x, device=device) for x in ([[1, 2]], [[2, 0]], [7]))
    arguments = *torch.randn(3, 1, 2, 2, 16, device=device), *indices
    out = torch.compile(swapped, fullgraph=True, backend="eager")(*arguments)
    torch.testing.assert_close(out, plain(*arguments), atol=1e-5, rtol=1e-4)
    assert torch.equal(swapped.k_cache, plain.k_cache) and torch.equal(swapped.v_cache, plain.v_cache)


def test_sampler(ops, swap):
    logits = torch.randn(64, 100)
    swapped = swap(Sampler(), torch.device("cpu"))
    torch.manual_seed(1)
    tokens = swapped(logits, 2.0, 9, 0.6)
    torch.manual_seed(1)
    assert torch.equal(tokens, ops.sample(logits, 2.0, 9, 0.6))


@pytest.mark.parametrize("module", [CausalAttention, PagedAttention, Sampler])
def test_training_is_refused(swap, module):
    with pytest.raises(ValueError, match="does not support"):
        swap(module(), torch.device("cpu"), Mode.TRAINING)
