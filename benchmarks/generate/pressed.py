"""What compressing a long prompt once costs in prefill, and what it saves in memory and in each step."""

import functools
import gc
from typing import Any

import torch
from torch import Tensor

from .. import llama, shapes
from ..report import markdown
from . import calls
from .calls import Run, show
from .peers import Peers, cell

TOKENS = 2**16
SHARE = 4  # one token in so many is kept
NEW_TOKENS = 140  # the cache takes its new tokens once in every 128 steps
GIB = 2**30
NOTE = """\
One row in bf16. The press is `AdaKVPress(SnapKVPress(0.75))`, in a `CompressedCache` without a budget. A step is the
gap between tokens, and its mean leaves out the first few. An uncompressed size is that of the prompt's keys and values
alone. The compressed one is all that `reset` frees after the new tokens: pages, spare room, tables and positions.

- The compressed cache takes **{size:.1%}** of the full one's bytes.
- Compressing adds **{prefill:.1%}** to the prefill.
- A mean step takes **{step:.2f}** times as long as an uncompressed one with as many keys (the lower of its two times).

With these random weights, a layer's longest head holds up to {uneven:.2f} times the mean.
"""


def pressed(ops: Any, peers: Peers) -> str:
    """A quarter of 64k tokens, kept by AdaKV, with Llama-3-8B's shape"""
    model = shapes.build(shapes.LLAMA_8B)
    config = model.config
    ids = shapes.prompts(model, 1, TOKENS)
    short_ids = ids[:, : TOKENS // SHARE]
    paged = ops.hf.PagedCache(config)
    compressed = ops.hf.CompressedCache(config, press=ops.AdaKVPress(ops.SnapKVPress(1 - 1 / SHARE)))
    token_bytes = 2 * config.num_hidden_layers * config.num_key_value_heads * config.head_dim * model.dtype.itemsize
    run = functools.partial(_run, ops, model)

    # These calls also compile the kernels. A press changes nothing in the prompt's own logits.
    expected, logits = (_first_logits(ops, model, ids, cache) for cache in (paged, compressed))
    assert torch.cosine_similarity(logits, expected) > 0.95, "the prompt's logits are not those without compression"
    for cache in compressed, paged:
        run(short_ids, NEW_TOKENS, cache)

    lines = [show("Cache", "Prompt", "KV (GiB)", "Prefill (s)", "Mean step (ms)", "Median step (ms)")]
    short = run(short_ids, NEW_TOKENS, paged)
    lines.append(_row("PagedCache", short_ids, short_ids.numel() * token_bytes, short))
    whole = run(ids, NEW_TOKENS, paged)
    lines.append(_row("PagedCache", ids, TOKENS * token_bytes, whole))
    ours = run(ids, NEW_TOKENS, compressed)

    lengths = torch.stack([(compressed.kept_positions(index) >= 0).sum(2) for index in range(len(compressed))]).cpu()
    mean = TOKENS // SHARE + NEW_TOKENS - 1
    assert (lengths.sum(2) == config.num_key_value_heads * mean).all(), "a layer does not hold its share"
    assert model.device.type == "cpu" or ours.stats.replays >= ours.stats.steps - 2, "the steps were not replayed"
    size = _freed_bytes(compressed)
    lines.append(_row("CompressedCache", ids, size, ours))
    note = NOTE.format(
        size=size / (TOKENS * token_bytes),
        prefill=ours.first_token / whole.first_token - 1,
        step=ours.mean_step / min(short.mean_step, short.step),
        uneven=int(lengths.max()) / mean,
    )
    return f"{markdown(lines)}\n{note}"


def _options(ops: Any, model: Any, cache: Any) -> dict[str, Any]:
    return {"custom_generate": ops.hf.generate, llama.cache_keyword(model): cache}


def _first_logits(ops: Any, model: Any, ids: Tensor, cache: Any) -> Tensor:
    options = {"max_new_tokens": 4, "output_logits": True, "return_dict_in_generate": True}
    out = model.generate(ids, attention_mask=torch.ones_like(ids), **options, **_options(ops, model, cache))
    assert torch.stack(out.logits).isfinite().all()
    return out.logits[0].float()


def _run(ops: Any, model: Any, ids: Tensor, count: int, cache: Any) -> Run:
    cache.reset()
    gc.collect()
    return calls.run(model, ids, count, **_options(ops, model, cache))


def _freed_bytes(cache: Any) -> int:
    """Off a GPU, only the pages can be counted."""
    pages = cache.device_bytes
    gc.collect()
    before = torch.cuda.memory_allocated()
    cache.reset()
    return max(before - torch.cuda.memory_allocated(), pages)


def _row(name: str, ids: Tensor, size: int, run: Run) -> list[str]:
    times = cell(run.first_token / 1000, ".3f"), cell(run.mean_step), cell(run.step)
    return show(f"`{name}`", f"{ids.numel():,}", cell(size / GIB), *times)
