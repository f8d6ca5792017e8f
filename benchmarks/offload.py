"""Attention over KV in host memory, beside the same attention with everything on the GPU."""

import functools
import importlib.util
from typing import Any

import torch
from torch import Tensor

from . import llama, timing
from .attention import check_rows, randn
from .report import markdown
from .timing import Call

SMALL_BUDGET = 2**28


def chunk_loop(q: Tensor, k: Tensor, v: Tensor, size: int) -> Tensor:
    """The usual way: copy a chunk, attend to it and merge, one after another. The sizes must divide evenly."""
    import flashinfer

    outs, keys = [], len(k) - len(q)
    for queries in q.split(size):
        keys += len(queries)
        chunks = list(zip(k[:keys].split(size), v[:keys].split(size), strict=True))
        state: Any = None
        for chunk in chunks:
            on_gpu = (x.to(q.device, non_blocking=True) for x in chunk)
            new = flashinfer.single_prefill_with_kv_cache(queries, *on_gpu, causal=chunk is chunks[-1], return_lse=True)
            state = new if state is None else flashinfer.merge_state(*state, *new)
        outs.append(state[0])
    return torch.cat(outs)


def offload(ops: Any) -> str:
    """Causal attention over KV in host memory, with 32 query and 8 KV heads of 128"""
    columns = [_column(ops, *shape) for shape in ((2**15, 2**15, 2**13), (2**17, 2**17, 2**14), (1, 2**17, 2**14))]
    heading = ["Queries on keys, in ms", "32k on 32k", "128k on 128k", "1 on 128k"]
    rows = [[name, *(column.get(name, "") for column in columns)] for name in columns[-1]]
    note = "In brackets: the time over the resident time, and for one query the rate over that of the plain copy.\n"
    return f"{markdown([heading, *rows])}\n{note}"


def _column(ops: Any, queries: int, keys: int, loop_size: int) -> dict[str, str]:
    q, k, v = randn(queries, 32, 128), randn(keys, 8, 128), randn(keys, 8, 128)
    places = {"pinned": (k.cpu().pin_memory(), v.cpu().pin_memory()), "pageable": (k.cpu(), v.cpu())}
    calls: dict[str, Call] = {"infer-ops, resident": lambda: ops.attention(q, k, v, causal=True)}
    for place, kv in places.items():
        calls[f"infer-ops, {place}"] = call = functools.partial(ops.offloaded_attention, q, *kv, causal=True)
        calls[f"infer-ops, {place}, budget of 256 MiB"] = functools.partial(call, budget=SMALL_BUDGET)
    if importlib.util.find_spec("flashinfer"):
        calls |= {
            f"FlashInfer loop, {at}": functools.partial(chunk_loop, q, *kv, loop_size) for at, kv in places.items()
        }
    for each in calls.values():
        check_rows(each(), q, k, v)
    copy = "Plain copy of the pinned KV"
    calls[copy] = lambda: [x.copy_(host, non_blocking=True) for x, host in zip((k, v), places["pinned"], strict=True)]

    times = timing.wall(calls, 11)
    resident, link = times["infer-ops, resident"], times[copy]
    cells = {
        name: f"{ms:.1f} ({ms / resident:.2f})" if queries > 1 else f"{ms:.1f} ({link / ms:.0%})"
        for name, ms in times.items()
    }
    return cells | {"infer-ops, resident": f"{resident:.1f}", copy: f"{link:.1f}, {2 * k.nbytes / link / 1e6:.0f} GB/s"}


def offload_million(ops: Any) -> str:
    """One causal layer of 1,048,576 tokens, with 32 query and 8 KV heads of 128 in pageable memory"""
    tokens = 2**20
    q, k, v = randn(tokens, 32, 128), randn(tokens, 8, 128), randn(tokens, 8, 128)
    out, host_k, host_v, peaks = torch.empty_like(q), k.cpu(), v.cpu(), []
    ops.offloaded_attention(q[:8192], host_k[:8192], host_v[:8192], causal=True)

    def call() -> None:
        peaks.append(timing.peak_bytes(lambda: ops.offloaded_attention(q, host_k, host_v, causal=True, out=out))[1])

    ms, worst = timing.wall({"": call}, 1)[""], 0.0
    for row in torch.linspace(0, tokens - 1, 12).long().tolist():
        for head in row % 8, (row + 3) % 8:
            weights = (q[row, 4 * head].double() @ k[: row + 1, head].double().T * 128**-0.5).softmax(0)
            exact = weights @ v[: row + 1, head].double()
            worst = max(worst, float((out[row, 4 * head] - exact).norm() / exact.norm()))
    assert worst < 0.01, f"a row has a relative error of {worst:.3g}"
    rate = 2 * tokens**2 * 32 * 128 / ms / 1e9
    heading = ["Time", "Rate", "GPU memory beyond queries and output", "Worst relative error of 24 rows, against fp64"]
    return markdown(
        [heading, [f"{ms / 1000:.1f} s", f"{rate:.0f} TFLOP/s", f"{peaks[0] / 2**20:.0f} MiB", f"{worst:.4f}"]]
    )


def offloaded_cache(ops: Any) -> str:
    """Decoding at 32k with Llama-3-8B's shape and random weights"""
    import transformers

    config, ids, ours = llama.model().config, llama.prompt(2**15), ops.hf.register()
    caches = {
        f"transformers {transformers.__version__}, offloaded": ("sdpa", transformers.DynamicCache(offloading=True)),
        "`OffloadedCache`, all on the host": (ours, ops.hf.OffloadedCache(config)),
        "`OffloadedCache`, budget of 2 GiB": (ours, ops.hf.OffloadedCache(config, 2**31)),
    }
    steps: dict[str, Call] = {}
    for name, (attention, cache) in caches.items():
        llama.forward(attention, cache, ids)
        steps[name] = functools.partial(llama.forward, attention, cache, ids[:, :1])
    # The reference is resident, since transformers' offloaded cache has given wrong logits once its memory was reused.
    llama.forward("sdpa", resident := transformers.DynamicCache(), ids)
    expected = llama.forward("sdpa", resident, ids[:, :1]).float()
    faults = ""
    for name, step in steps.items():
        cosine = float(torch.cosine_similarity(step().float(), expected))
        if not cosine > 0.98:
            fault = f"{name} gave wrong logits: their cosine with a resident cache's is {cosine:.3f}"
            assert caches[name][0] != ours, fault
            faults += f"\n- {fault}.\n"

    # Several tokens in a row, since the last layer of one prefetches for the next.
    times = timing.wall({name: functools.partial(_repeat, step, 4) for name, step in steps.items()}, 21)
    first = next(iter(times.values()))
    rows = [[name, f"{ms / 4:.0f}", f"{ms / first:.2f}"] for name, ms in times.items()]
    return markdown([["Cache", "ms a token", "Over transformers'"], *rows]) + faults


def _repeat(call: Call, count: int) -> None:
    for _ in range(count):
        call()
