import math

import pytest
import torch

from batches import FP8, Batch, filled, ints


@pytest.mark.kernels_ci
@pytest.mark.parametrize("layout", ["page, token, head, dim", "page, head, token, dim", "page, head, dim, token"])
def test_tokens_land_in_their_slots_and_nowhere_else(ops, device, layout):
    batch = Batch(device, [(0, 5)], heads=(3, 3), dims=(40, 17))
    order = [["page", "token", "head", "dim"].index(name) for name in layout.split(", ")]
    caches = [batch.randn(4, 3, 3, dim).half().permute(order).contiguous() for dim in (40, 17)]
    caches = [cache.permute([order.index(axis) for axis in range(4)]) for cache in caches]
    expected = [cache.clone() for cache in caches]
    for cache, new in zip(expected, (batch.k[0], batch.v[0]), strict=True):
        cache[1, 2], cache[0, 0], cache[3, 2] = new[0], new[2], new[4]
    ops.write_kv(batch.k[0], batch.v[0], *caches, ints([5, -1, 0, 12, 11], device))
    assert all(map(torch.equal, caches, expected))


def test_batched_keys_alone_into_a_cache_of_slots(ops, device):
    cache = filled([0] * 6, device, heads=9, dim=576)
    k = filled([1, 2, 3, 4], device, heads=9, dim=576).view(2, 2, 9, 576)
    ops.write_kv(k, None, cache, None, ints([[4, 2**32 + 1], [0, 2]], device, torch.int64))
    assert torch.equal(cache, filled([3, 0, 4, 0, 1, 0], device, heads=9, dim=576))


@pytest.mark.parametrize("dtype", FP8, ids=str)
def test_every_fp16_value_rounds_to_fp8_as_in_torch_and_saturates(ops, device, dtype):
    k = torch.arange(-(2**15), 2**15, device=device).short().view(torch.float16).view(32, 8, 256)
    caches = [torch.zeros(32, 8, 256, device=device).to(dtype) for _ in range(2)]
    v_scale = torch.linspace(0.3, 7, 8, device=device)
    ops.write_kv(k, k, *caches, torch.arange(32, device=device), k_scale=0.5, v_scale=v_scale)
    for cache, scale in zip(caches, (0.5, v_scale[:, None].cpu()), strict=True):
        largest = torch.finfo(dtype).max
        expected = (k.cpu().float() / scale).clamp(-largest, largest).to(dtype)
        torch.testing.assert_close(cache.cpu().float(), expected.float(), rtol=0, atol=0, equal_nan=True)


def test_attention_reads_back_what_was_written(ops, device):
    v = filled([800, 1600], device)
    caches = [torch.full((2, 4, 1, 16), math.nan, device=device).to(torch.float8_e4m3fn) for _ in range(2)]
    ops.write_kv(v * 0, v, *caches, ints([4, 5], device), v_scale=100.0)
    assert (ops.paged_attention(v[:1], *caches, ints([[1]], device), ints([2], device), v_scale=100.0) == 1200).all()


def test_bad_arguments_write_nothing(ops, device, monkeypatch):
    k, cache, slots = filled([1, 2], device), filled([0] * 4, device), ints([0, 4], device)
    for arguments, error, message in [
        ((k, k, cache, None, slots), ValueError, "v_cache is None"),
        ((k, k, cache, cache.float(), slots), TypeError, "v_cache must have dtype torch.float16"),
        ((k, k, cache, cache[:3], slots), ValueError, r"v_cache must have shape \[4, 1, 16\]"),
        ((k, k, cache, cache, slots[:1]), ValueError, "slots must have 2 entries"),
        ((k, k, cache, cache[:1].expand(4, 1, 16), slots), ValueError, "expanded view"),
    ]:
        with pytest.raises(error, match=message):
            ops.write_kv(*arguments)
    monkeypatch.setenv("INFER_OPS_DEBUG", "1")
    with pytest.raises(ValueError, match=r"slots\[1\] must be between -1 and 3, got 4"):
        ops.write_kv(k, k, cache, cache, slots)
    assert (cache == 0).all()
