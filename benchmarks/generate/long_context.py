"""What the three caches and the KV formats cost in memory and time."""

import contextlib
import gc
import importlib
from collections.abc import Iterator
from typing import Any
from unittest import mock

import torch

from .. import llama, shapes, timing
from ..report import markdown
from . import calls
from .calls import Run, show
from .peers import Peers, cell

FORMATS = None, "fp8", "int4"
TOKENS = 2**15
SHORT = 512
BUDGET = 8192
CHUNK = 512  # between evictions
FEW_TOKENS = 40
REAL_TOKENS = 2**18
MILLION = 2**20
GIB = 2**30
NOTE = f"""\
One row. Sizes are in GiB. A step is the mean gap between tokens, in ms, after the first few.
The compressed cache has a budget of {BUDGET:,} and a `chunk_size` of {CHUNK}. Its steps include one eviction, and their
reference is a `PagedCache` in the same format with as many keys. The reference for an offloaded step is the time to
copy its host bytes from pinned memory, at {{rate:.1f}} GB/s, and a step after {SHORT} tokens ({{short:.2f}} ms).
"""
MILLION_NOTE = """\
The two shorter prompts were really read, and their times include compiling any kernel that a prompt of 16k does not
need. For the longest, the pages were filled with random numbers instead.
These tokens are not compared with transformers', whose loop cannot hold the context.
"""


def caches(ops: Any, peers: Peers) -> str:
    """The three caches in each format, with Llama-3-8B's shape and a prompt of 32k"""
    model = shapes.build(shapes.LLAMA_8B)
    rate = _link_rate()
    short = _generate(ops, model, SHORT, FEW_TOKENS, ops.hf.PagedCache(model.config), is_warmed=True).mean_step
    lines = [show("Cache", "On the GPU", "On the host", "Prefill (s)", "Step", "Reference", "Step / reference")]
    for kv_format in FORMATS:
        cache = ops.hf.PagedCache(model.config, kv_format=kv_format)
        run = _generate(ops, model, TOKENS, FEW_TOKENS, cache, is_warmed=True)
        _check(model, run, kv_format)
        lines.append(_row(cache, run, run.stats.kv_bytes, None))
    for kv_format in FORMATS:
        cache = ops.hf.OffloadedCache(model.config, kv_format=kv_format)
        run = _generate(ops, model, TOKENS, FEW_TOKENS, cache, is_warmed=True)
        _check(model, run, kv_format)
        read_bytes = sum(tensor.nbytes for name, tensor in cache._store.layers[0].export().items() if name != "dtype")
        copy_ms = read_bytes * model.config.num_hidden_layers / rate / 1e6
        lines.append(_row(cache, run, cache.device_bytes, copy_ms + short))
    for kv_format in FORMATS:
        count = CHUNK + 8
        reference = _generate(ops, model, BUDGET, count, ops.hf.PagedCache(model.config, kv_format=kv_format))
        cache = ops.hf.CompressedCache(model.config, BUDGET, chunk_size=CHUNK, kv_format=kv_format)
        run = _generate(ops, model, TOKENS, count, cache, is_warmed=True)
        assert cache.kept_positions(-1).shape[2] == BUDGET + 7, "the steps did not include one eviction"
        lines.append(_row(cache, run, cache.device_bytes, reference.mean_step))
    return f"{markdown(lines)}\n{NOTE.format(rate=rate, short=short)}"


def million(ops: Any, peers: Peers) -> str:
    """Up to a million tokens of 4-bit KV on one card, with Llama-3-8B's shape"""
    model = shapes.build(shapes.LLAMA_8B)
    options = {"custom_generate": ops.hf.generate}
    lines = [show("Tokens", "KV (GiB)", "Prefill (s)", "Step (ms)")]
    cache = ops.hf.PagedCache(model.config, kv_format="int4")
    _generate(ops, model, TOKENS // 2, 4, cache)
    cache.reset()

    ids = shapes.prompts(model, 1, REAL_TOKENS)
    prefill_ms = 0.0
    for tokens in REAL_TOKENS // 2, REAL_TOKENS:  # the second goes on from the first
        run = calls.run(model, ids[:, :tokens], FEW_TOKENS, **options, **{llama.cache_keyword(model): cache})
        prefill_ms += run.first_token
        size = _sealed_bytes(cache, tokens)
        lines.append(show(f"{tokens:,}", cell(size / GIB), cell(prefill_ms / 1000, ".1f"), cell(run.mean_step)))

    cache.reset()
    with _random_pages_in_place_of_prefill(ops):
        run = _generate(ops, model, MILLION + 1, FEW_TOKENS, cache)
    lines.append(show(f"{MILLION:,}", cell(_sealed_bytes(cache, MILLION) / GIB), "", cell(run.mean_step)))
    return f"{markdown(lines)}\n{MILLION_NOTE}"


def _generate(ops: Any, model: Any, tokens: int, count: int, cache: Any, is_warmed: bool = False) -> Run:
    """With `is_warmed`, an untimed call compiles the kernels first."""
    options = {"custom_generate": ops.hf.generate, llama.cache_keyword(model): cache}
    if is_warmed:
        calls.run(model, shapes.prompts(model, 1, min(tokens, 2 * BUDGET)), 4, **options)
        cache.reset()
    gc.collect()
    return calls.run(model, shapes.prompts(model, 1, tokens), count, **options)


def _check(model: Any, run: Run, kv_format: str | None) -> None:
    check = calls.check_mean if kv_format == "int4" else calls.check
    check(model, run.sequences, FEW_TOKENS)


def _row(cache: Any, run: Run, device_bytes: int, reference: float | None) -> list[str]:
    name = f"`{type(cache).__name__}`, {cache.kv_format or 'bf16'}"
    sizes = cell(device_bytes / GIB), cell(getattr(cache, "host_bytes", 0) / GIB)
    compared = ("", "") if reference is None else (cell(reference), cell(run.mean_step / reference))
    return show(name, *sizes, cell(run.first_token / 1000, ".1f"), cell(run.mean_step), *compared)


def _link_rate() -> float:
    """In GB/s."""
    host = torch.empty(2**28, dtype=torch.uint8, pin_memory=True)
    device = torch.empty_like(host, device=shapes.DEVICE)
    return host.nbytes / timing.wall({"copy": lambda: device.copy_(host, non_blocking=True)}, 11)["copy"] / 1e6


def _sealed_bytes(cache: Any, tokens: int) -> int:
    store = cache._store
    return int(store.pages.groups[0].page_bytes * tokens // store.page_size)


@contextlib.contextmanager
def _random_pages_in_place_of_prefill(ops: Any) -> Iterator[None]:
    """The engine skips all of a prompt's chunks but the last."""
    runner = importlib.import_module(f"{ops.__name__}._engine.runner")
    run = runner.Runner.run
    is_filled = False

    def skipping(self: Any, plan: Any, store: Any, in_flight: Any) -> Any:
        nonlocal is_filled
        if plan.sampled:
            return run(self, plan, store, in_flight)
        if not is_filled:
            _fill(store)
            is_filled = True
        return runner.Result(None, None, was_replayed=False)

    with mock.patch.object(runner.Runner, "run", skipping):
        yield


def _fill(store: Any) -> None:
    sealed, open_pages = store.pages.groups
    for (pool,), (like, _) in zip(sealed.tensors.values(), open_pages.tensors.values(), strict=True):
        k, v = torch.randn(2, 16, *like.shape[1:], device=like.device)
        [some] = sealed.format.encode(k, v, None)
        torch.index_select(some, 0, torch.randint(len(some), (len(pool),), device=pool.device), out=pool)
