"""Attention over KV in host memory, beside the same attention with everything on the GPU."""

import functools
import importlib.util
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from . import llama, timing
from .attention.common import check_rows, random_qkv
from .report import markdown
from .timing import Call, Workload

ROUNDS = 11
SMALL_BUDGET = 2**28
RESIDENT = "infer-ops, resident"
PLAIN_COPY = "Plain copy of the pinned KV"
MILLION = 2**20
STEPS_IN_A_ROW = 4  # the last layer of one decode step prefetches for the next, so single steps would mislead


class Shape(NamedTuple):
    queries: int
    keys: int
    loop_chunk: int  # tokens at a time in `chunk_loop`


SHAPES = {
    "32k on 32k": Shape(2**15, 2**15, 2**13),
    "128k on 128k": Shape(2**17, 2**17, 2**14),
    "1 on 128k": Shape(1, 2**17, 2**14),
}


def chunk_loop(q: Tensor, k: Tensor, v: Tensor, size: int) -> Tensor:
    """The usual way: copy a chunk, attend to it and merge, one after another. The sizes must divide evenly."""
    import flashinfer

    outs = []
    visible = len(k) - len(q)
    for queries in q.split(size):
        visible += len(queries)
        state: Any = None
        for start in range(0, visible, size):
            end = min(start + size, visible)
            part = flashinfer.single_prefill_with_kv_cache(
                queries,
                k[start:end].to(q.device, non_blocking=True),
                v[start:end].to(q.device, non_blocking=True),
                causal=end == visible,
                return_lse=True,
            )
            if state is None:
                state = part
            else:
                state = flashinfer.merge_state(*state, *part)
        out, _ = state
        outs.append(out)
    return torch.cat(outs)


class Layer:
    """One layer's queries, and its keys and values in three places: on the GPU, pinned and pageable."""

    def __init__(self, shape: Shape) -> None:
        self.shape = shape
        self.q, self.k, self.v = random_qkv(shape.queries, shape.keys)
        self.on_host = {
            "pinned": (self.k.cpu().pin_memory(), self.v.cpu().pin_memory()),
            "pageable": (self.k.cpu(), self.v.cpu()),
        }

    def workload(self, name: str) -> Workload:
        ours: dict[str, Callable[[Any], Call]] = {RESIDENT: self._resident}
        peers: dict[str, Callable[[], Call]] = {}
        for place in self.on_host:
            offloaded = functools.partial(self._offloaded, place)
            ours[f"infer-ops, {place}"] = offloaded
            ours[f"infer-ops, {place}, budget of 256 MiB"] = functools.partial(offloaded, budget=SMALL_BUDGET)
            ours[f"`chunked_prefill_causal`, {place}, chunks of 8k"] = functools.partial(self._chunked, place)
            if importlib.util.find_spec("flashinfer"):
                peers[f"FlashInfer loop, {place}"] = functools.partial(self._chunk_loop, place)
        return Workload(name, ours, peers, functools.partial(check_rows, q=self.q, k=self.k, v=self.v))

    def plain_copy(self) -> None:
        host_k, host_v = self.on_host["pinned"]
        self.k.copy_(host_k, non_blocking=True)
        self.v.copy_(host_v, non_blocking=True)

    def _resident(self, ops: Any) -> Call:
        return lambda: ops.attention(self.q, self.k, self.v, causal=True)

    def _offloaded(self, place: str, ops: Any, **options: int) -> Call:
        k, v = self.on_host[place]
        return lambda: ops.offloaded_attention(self.q, k, v, causal=True, **options)

    def _chunked(self, place: str, ops: Any) -> Call:
        k, v = self.on_host[place]
        return lambda: ops.chunked_prefill_causal(self.q, k, v, 8192, 8192)

    def _chunk_loop(self, place: str) -> Call:
        k, v = self.on_host[place]
        return lambda: chunk_loop(self.q, k, v, self.shape.loop_chunk)


def workloads() -> Iterator[Workload]:
    for name, shape in SHAPES.items():
        yield Layer(shape).workload(name)


def offload(ops: Any) -> str:
    """Causal attention over KV in host memory, with 32 query and 8 KV heads of 128"""
    columns = [_column(ops, name) for name in SHAPES]
    heading = ["Queries on keys, in ms", *SHAPES]
    rows = [[contender, *(column[contender] for column in columns)] for contender in columns[0]]
    note = "In brackets: the time over the resident time, and for one query the rate over that of the plain copy.\n"
    return f"{markdown([heading, *rows])}\n{note}"


def _column(ops: Any, name: str) -> dict[str, str]:
    layer = Layer(SHAPES[name])
    workload = layer.workload(name)
    calls = {contender: prepare(ops) for contender, prepare in workload.ours.items()}
    calls |= {contender: prepare() for contender, prepare in workload.peers.items()}
    for call in calls.values():
        workload.check(call())
    calls[PLAIN_COPY] = layer.plain_copy

    times = timing.wall(calls, ROUNDS)
    cells = {}
    for contender, ms in times.items():
        if contender == RESIDENT:
            cells[contender] = f"{ms:.1f}"
        elif contender == PLAIN_COPY:
            cells[contender] = f"{ms:.1f}, {2 * layer.k.nbytes / ms / 1e6:.0f} GB/s"
        elif layer.shape.queries == 1:
            cells[contender] = f"{ms:.1f} ({times[PLAIN_COPY] / ms:.0%})"
        else:
            cells[contender] = f"{ms:.1f} ({ms / times[RESIDENT]:.2f})"
    return cells


def offload_million(ops: Any) -> str:
    """One causal layer of 1,048,576 tokens, with 32 query and 8 KV heads of 128 in pageable memory"""
    q, k, v = random_qkv(MILLION, MILLION)
    out = torch.empty_like(q)
    host_k = k.cpu()
    host_v = v.cpu()
    ops.offloaded_attention(q[:8192], host_k[:8192], host_v[:8192], causal=True)  # compiles the kernels
    _, ms, peak = timing.once(lambda: ops.offloaded_attention(q, host_k, host_v, causal=True, out=out))

    worst = 0.0
    for row in torch.linspace(0, MILLION - 1, 12).long().tolist():
        for kv_head in row % 8, (row + 3) % 8:
            head = 4 * kv_head
            logits = q[row, head].double() @ k[: row + 1, kv_head].double().T * 128**-0.5
            exact = logits.softmax(0) @ v[: row + 1, kv_head].double()
            worst = max(worst, float((out[row, head] - exact).norm() / exact.norm()))
    assert worst < 0.01, f"a row has a relative error of {worst:.3g}"

    rate = 2 * MILLION**2 * 32 * 128 / ms / 1e9
    heading = ["Time", "Rate", "GPU memory beyond queries and output", "Worst relative error of 24 rows, against fp64"]
    cells = [f"{ms / 1000:.1f} s", f"{rate:.0f} TFLOP/s", f"{peak / 2**20:.0f} MiB", f"{worst:.4f}"]
    return markdown([heading, cells])


def offloaded_cache(ops: Any) -> str:
    """Decoding at 32k with Llama-3-8B's shape and random weights"""
    import transformers

    config = llama.model().config
    ids = llama.prompt(2**15)
    our_attention = ops.hf.register()
    peer = f"transformers {transformers.__version__}, offloaded"
    caches = {
        peer: ("sdpa", transformers.DynamicCache(offloading=True)),
        "`OffloadedCache`, all on the host": (our_attention, ops.hf.OffloadedCache(config)),
        "`OffloadedCache`, budget of 2 GiB": (our_attention, ops.hf.OffloadedCache(config, 2**31)),
    }
    steps: dict[str, Call] = {}
    for name, (attention, cache) in caches.items():
        llama.forward(attention, cache, ids)
        steps[name] = functools.partial(llama.forward, attention, cache, ids[:, :1])

    # The reference is resident, since transformers' offloaded cache has given wrong logits once its memory was reused.
    resident = transformers.DynamicCache()
    llama.forward("sdpa", resident, ids)
    expected = llama.forward("sdpa", resident, ids[:, :1]).float()
    faults = ""
    for name, step in steps.items():
        cosine = float(torch.cosine_similarity(step().float(), expected))
        if not cosine > 0.98:  # NaN is wrong too
            fault = f"{name} gave wrong logits: their cosine with a resident cache's is {cosine:.3f}"
            assert name == peer, fault
            faults += f"\n- {fault}.\n"

    times = timing.wall({name: functools.partial(_repeat, step) for name, step in steps.items()}, 21)
    rows = [[name, f"{ms / STEPS_IN_A_ROW:.0f}", f"{ms / times[peer]:.2f}"] for name, ms in times.items()]
    return markdown([["Cache", "ms a token", "Over transformers'"], *rows]) + faults


def _repeat(step: Call) -> None:
    for _ in range(STEPS_IN_A_ROW):
        step()
