"""Padding removal and KV compression, beside plain PyTorch."""

import functools
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from . import llama, timing
from .attention import randn
from .report import markdown
from .timing import OURS, Call, Workload


def compression(ops: Any) -> Iterator[Workload]:
    """Halving one layer's KV by key norm, with 8 heads of 128"""
    for tokens in 2**12, 2**15, 2**17:
        yield _halve(ops, tokens)


def _halve(ops: Any, tokens: int) -> Workload:
    k, v = randn(1, 8, tokens, 128), randn(1, 8, tokens, 128)

    def ours() -> tuple[Tensor, ...]:
        keys = k.transpose(1, 2)
        result = ops.compress_kv(keys, v.transpose(1, 2), ops.scores.key_norm(keys), tokens // 2)
        return result.k.transpose(1, 2), result.v.transpose(1, 2), result.positions

    def theirs() -> tuple[Tensor, ...]:
        positions = (-k.norm(dim=-1)).topk(tokens // 2).indices
        index = positions[..., None].expand(-1, -1, -1, 128)
        return k.gather(2, index), v.gather(2, index), positions

    def check(result: tuple[Tensor, ...]) -> None:
        index, norms = result[2].long(), k.float().norm(dim=-1)
        for kept, whole in zip(result[:2], (k, v), strict=True):
            assert torch.equal(kept, whole.take_along_dim(index[..., None], 2)), "the kept rows are not those named"
        best = norms.sort().values[..., : tokens // 2]
        torch.testing.assert_close(norms.gather(2, index).sort().values, best, rtol=2**-7, atol=0)

    contenders = {OURS: lambda: ours, "torch topk and gather": lambda: theirs}
    return Workload(f"{tokens // 1024}k tokens", dict(contenders), check, nbytes=3 * k.nbytes)


def padding(ops: Any) -> str:
    """Unpadding 256 rows of up to 8,192 token ids, with Python's time"""
    ids, lengths = torch.randint(9, (256, 8192), device="cuda"), torch.randint(1, 8193, (256,), device="cuda")
    total = int(lengths.sum())

    def theirs() -> tuple[Tensor, ...]:
        mask = torch.arange(8192, device="cuda") < lengths[:, None]
        return ids[mask], mask.nonzero()[:, 0], torch.nn.functional.pad(lengths.cumsum(0), (1, 0))

    calls: dict[str, Call] = {
        "torch, eager": theirs,
        "`get_padding_offset`": lambda: ops.get_padding_offset(ids, lengths, total),
        "`unpad`": lambda: ops.unpad(ids, lengths, token_num=total),
    }
    expected, first, second = (call() for call in calls.values())
    for result in (first[0], *first[2:4]), (second.tokens, second.batch_ids, second.cu_seqlens):
        torch.testing.assert_close(result, expected, check_dtype=False)
    times = timing.wall(calls, 201)
    rows = [[name, f"{1000 * ms:.1f}", f"{times['torch, eager'] / ms:.2f}"] for name, ms in times.items()]
    return markdown([["Call", "µs", "torch's time over this"], *rows])


def compressed_cache(ops: Any) -> str:
    """`CompressedCache` with Llama-3-8B's shape and random weights, under a budget of 8k"""
    from transformers import DynamicCache

    make, name = functools.partial(ops.hf.CompressedCache, llama.model().config, 8192), ops.hf.register()
    for adaptive in False, True:
        llama.forward(name, make(adaptive=adaptive), llama.prompt(10241), 2048)
    runs = {
        "256k": (2**18, make),
        "32k": (2**15, make),
        "32k, adaptive": (2**15, functools.partial(make, adaptive=True)),
        "32k, uncompressed": (2**15, DynamicCache),
    }
    rows = [[label, *_run_prompt(name, cache(), tokens)] for label, (tokens, cache) in runs.items()]
    heading = ["Prompt", "Prefill (s)", "Peak beyond the weights (GiB)", "ms a token", "ms a step at batch 12"]
    return markdown([heading, *rows])


def _run_prompt(attention: str, cache: Any, tokens: int) -> list[str]:
    ids, outcomes = llama.prompt(tokens), []
    prefill = functools.partial(llama.forward, attention, cache, ids, 4096)
    ms = timing.wall({"": lambda: outcomes.append(timing.peak_bytes(prefill))}, 1)[""]
    ((logits, peak),) = outcomes
    assert logits.isfinite().all() and cache.get_seq_length() == tokens
    if hasattr(cache, "kept_positions"):
        assert int((cache.kept_positions(31) >= 0).sum()) == 8 * 8192
    steps = []
    for batch in 1, 12:
        cache.batch_repeat_interleave(batch)
        step = functools.partial(llama.forward, attention, cache, ids[:, :1].expand(batch, 1))
        steps.append(f"{timing.wall({'': step}, 7)['']:.0f}")
    return [f"{ms / 1000:.1f}", f"{peak / 2**30:.2f}", *steps]
