"""Whole `generate` calls: our decoding loop beside transformers' own."""

import itertools
import statistics
import sys
import time
from typing import Any, NamedTuple

import torch
from torch import Tensor

from . import llama, timing
from .report import markdown

SHAPES = (1, 2**15), (16, 2**13)  # rows, and the tokens of each
NEW_TOKENS, DRAFTS = 48, 4
COMPILED = {"cache_implementation": "static"}  # on a GPU, `generate` then compiles its decode step


class Run(NamedTuple):
    prefill: float  # seconds to the first token
    step: float  # median milliseconds
    peak: int  # bytes besides the weights


class Clock:
    """A streamer. Tokens reach it on the host, so the work behind them has ended."""

    def __init__(self) -> None:
        self.times: list[float] = []

    def put(self, tokens: Tensor) -> None:
        self.times.append(time.perf_counter())

    def end(self) -> None:
        pass


def generate(ops: Any) -> str:
    """Greedy generation with Llama-3-8B's shape and random weights"""
    import transformers

    ours, theirs = {"custom_generate": ops.hf.generate}, f"transformers {transformers.__version__}"
    verifying = f"infer-ops, verifying {DRAFTS} drafts"
    lines = [["Loop", "Batch", "Context", "Prefill (s)", "ms a step", "Over ours", "Peak memory (GiB)"]]
    for rows, tokens in SHAPES:
        loops = {timing.OURS: ours, verifying: ours | {"prompt_lookup_num_tokens": DRAFTS}, f"{theirs}, default": {}}
        if rows == 1:
            loops[f"{theirs}, default, at the same lengths again"] = {}
            loops[f"{theirs}, static cache and `torch.compile`"] = COMPILED
        ids, runs = _prompts(rows, tokens), {}
        for name, options in loops.items():
            if name != verifying:  # its prefill is ours, which is warm
                _generate(ids, 1, options)
            run = runs[name] = _measure(ids, options)
            figures = run.prefill, run.step, run.step / runs[timing.OURS].step, run.peak / 2**30
            lines.append([name, str(rows), f"{tokens:,}", *(f"{figure:.2f}" for figure in figures)])
            print(*lines[-1], sep=" | ", file=sys.stderr, flush=True)
    note = (
        f"A step is the median in one call for {NEW_TOKENS} tokens. It gives each row one token, and with drafts up to "
        f"{DRAFTS + 1}.\nPeak memory is what the call allocates besides the weights.\n"
        "The default is slowest at lengths that are new to its process, as each step of a first long answer is.\n"
    )
    return f"{markdown(lines)}\n{note}"


def compile_peer() -> None:
    """Fills torch.compile's caches with the one step that `generate` compiles. The page does not depend on it."""
    _generate(_prompts(*SHAPES[0]), NEW_TOKENS, COMPILED)


def _prompts(rows: int, tokens: int) -> Tensor:
    return llama.prompt(rows * tokens).view(rows, tokens)


def _generate(ids: Tensor, count: int, options: dict[str, Any], clock: Clock | None = None) -> Any:
    llama.model().config._attn_implementation = "sdpa"
    return llama.model().generate(
        ids, attention_mask=torch.ones_like(ids), max_new_tokens=count, eos_token_id=None, streamer=clock,
        return_dict_in_generate=True, **options,
    )  # fmt: skip


def _measure(ids: Tensor, options: dict[str, Any]) -> Run:
    clock = Clock()
    out, peak = timing.peak_bytes(lambda: _generate(ids, NEW_TOKENS, options, clock))
    sequences, steps = out.sequences, NEW_TOKENS - 1
    if "stats" in out:
        steps = out.stats.steps
        assert out.stats.replays == steps - 1 or not ids.is_cuda, f"the steps were not replayed: {out.stats}"
    del out  # and with it transformers' cache
    _check(sequences[-1:])
    prefill, *gaps = (after - before for before, after in itertools.pairwise(clock.times))
    # The tokens that one step yields arrive together, so the steps are the longest gaps.
    return Run(prefill, 1000 * statistics.median(sorted(gaps)[-steps:]), peak)


def _check(sequence: Tensor) -> None:
    """In bf16, loops part at the first near tie. So each token must be near the best in one plain pass over them."""
    logits = llama.model()(sequence[:, :-1], use_cache=False, logits_to_keep=NEW_TOKENS).logits[0].float()
    chosen = logits.gather(1, sequence[0, -NEW_TOKENS:, None])[:, 0]
    worst = float(((logits.amax(1) - chosen) / logits.std(1)).max())
    assert worst < 1.5, f"a token is {worst:.2f} standard deviations below the best; one at random is about 4"
