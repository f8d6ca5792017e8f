"""Prefill over contiguous bf16 keys and values, with the peers that can run it."""

import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from ..timing import OURS, Call, Workload
from .common import causal_flops, check_rows, random_qkv

SHAPES = [(4096, 128), (16384, 128), (32768, 128), (16384, 64), (16384, 256)]  # tokens, head dim


def prefill(ops: Any) -> Iterator[Workload]:
    """Causal prefill of one sequence, with 32 query and 8 KV heads"""
    for tokens, dim in SHAPES:
        yield _workload(tokens, dim)


def _workload(tokens: int, dim: int) -> Workload:
    q, k, v = random_qkv(tokens, tokens, dim)

    def ours(ops: Any) -> Call:
        return lambda: ops.attention(q, k, v, causal=True)

    def sdpa(backend: SDPBackend) -> Call:
        return lambda: sdpa_causal(backend, q, k, v)

    def flashinfer_fa3() -> Call:
        import flashinfer

        return lambda: flashinfer.single_prefill_with_kv_cache(q, k, v, causal=True, backend="fa3")

    peers: dict[str, Callable[[], Call]] = {
        "cuDNN": functools.partial(sdpa, SDPBackend.CUDNN_ATTENTION),
        "SDPA flash": functools.partial(sdpa, SDPBackend.FLASH_ATTENTION),
    }
    if dim == 128:
        peers["FlashInfer fa3"] = flashinfer_fa3
    check = functools.partial(check_rows, q=q, k=k, v=v)
    flops = causal_flops(cached=0, new=tokens, heads=32, qk_dim=dim, v_dim=dim)
    return Workload(f"{tokens // 1024}k, dim {dim}", {OURS: ours}, peers, check, flops=flops)


def sdpa_causal(backend: SDPBackend, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    query = q.transpose(0, 1)[None]
    key = k.transpose(0, 1)[None]
    value = v.transpose(0, 1)[None]
    with sdpa_kernel(backend):
        out = torch.nn.functional.scaled_dot_product_attention(query, key, value, is_causal=True, enable_gqa=True)
    return out[0].transpose(0, 1)
