"""KV compression: one layer beside plain PyTorch, and a whole model."""

import functools
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from . import llama, timing
from .attention.common import randn
from .report import markdown
from .timing import OURS, Call, Workload

LENGTHS = 2**12, 2**15, 2**17
BUDGET = 8192


def compression(ops: Any) -> Iterator[Workload]:
    """Halving one layer's KV by key norm, with 8 heads of 128"""
    for tokens in LENGTHS:
        yield _halve(tokens)


def _halve(tokens: int) -> Workload:
    # Heads come first, as in a transformers cache.
    k = randn(1, 8, tokens, 128)
    v = randn(1, 8, tokens, 128)
    keep = tokens // 2

    def ours(ops: Any) -> Call:
        def call() -> tuple[Tensor, Tensor, Tensor]:
            keys = k.transpose(1, 2)
            result = ops.compress_kv(keys, v.transpose(1, 2), ops.scores.key_norm(keys), keep)
            return result.k.transpose(1, 2), result.v.transpose(1, 2), result.positions

        return call

    def with_torch() -> tuple[Tensor, Tensor, Tensor]:
        positions = (-k.norm(dim=-1)).topk(keep).indices
        index = positions[..., None].expand(-1, -1, -1, 128)
        return k.gather(2, index), v.gather(2, index), positions

    def check(result: tuple[Tensor, Tensor, Tensor]) -> None:
        kept_k, kept_v, positions = result
        positions = positions.long()
        assert torch.equal(kept_k, k.take_along_dim(positions[..., None], 2)), "the kept keys are not those named"
        assert torch.equal(kept_v, v.take_along_dim(positions[..., None], 2)), "the kept values are not those named"
        norms = k.float().norm(dim=-1)
        smallest = norms.sort().values[..., :keep]
        torch.testing.assert_close(norms.gather(2, positions).sort().values, smallest, rtol=2**-7, atol=0)

    name = f"{tokens // 1024}k tokens"
    return Workload(name, {OURS: ours}, {"torch topk and gather": lambda: with_torch}, check, nbytes=3 * k.nbytes)


def compressed_cache(ops: Any) -> str:
    """`CompressedCache` with Llama-3-8B's shape and random weights, under a budget of 8k"""
    from transformers import DynamicCache

    new_cache = functools.partial(ops.hf.CompressedCache, llama.model().config, BUDGET)
    attention = ops.hf.register()
    # A prompt that passes the budget, and ends in a single token, compiles every kernel.
    for adaptive in False, True:
        llama.forward(attention, new_cache(adaptive=adaptive), llama.prompt(BUDGET + 2048 + 1), 2048)
    rows = [
        ["256k", *_run_prompt(attention, new_cache(), 2**18)],
        ["32k", *_run_prompt(attention, new_cache(), 2**15)],
        ["32k, adaptive", *_run_prompt(attention, new_cache(adaptive=True), 2**15)],
        ["32k, uncompressed", *_run_prompt(attention, DynamicCache(), 2**15)],
    ]
    heading = ["Prompt", "Prefill (s)", "Peak beyond the weights (GiB)", "ms a token", "ms a step at batch 12"]
    return markdown([heading, *rows])


def _run_prompt(attention: str, cache: Any, tokens: int) -> list[str]:
    ids = llama.prompt(tokens)
    logits, prefill_ms, peak = timing.once(lambda: llama.forward(attention, cache, ids, 4096))
    assert logits.isfinite().all()
    assert cache.get_seq_length() == tokens
    if hasattr(cache, "kept_positions"):
        assert int((cache.kept_positions(31) >= 0).sum()) == 8 * BUDGET

    cells = [f"{prefill_ms / 1000:.1f}", f"{peak / 2**30:.2f}"]
    for batch in 1, 12:
        cache.batch_repeat_interleave(batch)
        step = functools.partial(llama.forward, attention, cache, ids[:, :1].expand(batch, 1))
        step_ms = timing.wall({"step": step}, 7)["step"]
        cells.append(f"{step_ms:.0f}")
    return cells
