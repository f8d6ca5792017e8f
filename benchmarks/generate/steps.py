"""The time of a decode step, beside its floor and transformers' loops."""

import contextlib
import functools
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch

from .. import shapes, timing
from ..report import markdown
from . import calls
from .calls import Run, show
from .peers import Attempts, Peers, cell


class Batch(NamedTuple):
    rows: int
    tokens: int  # in the prompt of each

    def __str__(self) -> str:
        return f"{self.rows} × {self.tokens:,}"

    @property
    def rounds(self) -> int:
        return 5 if self.rows * self.tokens <= 1024 else 1


SHORT = Batch(1, 512)
LONG = Batch(1, 2**15)
WIDE = Batch(64, 1024)
NEW_TOKENS = 48
DRAFTS = 4
COMMON_TOKENS = 256
LOOPS: dict[str, tuple[Peers, dict[str, Any]]] = {
    "Default loop": (Peers.QUICK, {}),
    "Compiled loop": (Peers.ALL, {"cache_implementation": "static"}),  # on a GPU, `generate` then compiles its step
}
NOTE = f"""\
Times are in ms. A step is the median gap between tokens, in warm greedy calls for {NEW_TOKENS} tokens.
The floor is the time to read the weights and the KV once, at {{rate:,.0f}} GB/s: the rate of a large sum in this run.
The default loop is timed at lengths that it has met before. The compiled loop has a static cache and `torch.compile`.
"""


def llama(ops: Any, peers: Peers) -> str:
    """Decoding with Llama-3-8B's shape"""
    return _page(ops, peers, shapes.LLAMA_8B, [SHORT, LONG, WIDE])


def qwen3_small(ops: Any, peers: Peers) -> str:
    """Decoding with Qwen3-0.6B's shape"""
    return _page(ops, peers, shapes.QWEN3_SMALL, [SHORT, WIDE])


def qwen3_moe(ops: Any, peers: Peers) -> str:
    """Decoding with Qwen3-30B-A3B's shape, a mixture of experts"""
    return _page(ops, peers, shapes.QWEN3_MOE, [SHORT])


def _page(ops: Any, peers: Peers, shape: shapes.Shape, batches: list[Batch]) -> str:
    rate = timing.ceilings().nbytes
    model = shapes.build(shape)
    heading = ["Rows × context", "Floor", "Our step", "Floor / ours", "Our first token", "Steps replayed"]
    lines = [show(*heading)]
    ours = {}
    for batch in batches:
        run = ours[batch] = _measure(model, batch, batch.rounds, custom_generate=ops.hf.generate)
        floor = shapes.step_bytes(model, *batch) / rate / 1000
        figures = cell(floor), cell(run.step), cell(floor / run.step, ".0%"), cell(run.first_token, ",.1f")
        lines.append(show(str(batch), *figures, f"{run.stats.replays} of {run.stats.steps}"))
    tables = [markdown(lines), _drafts_table(ops, model, ours)]
    ops.hf.release(model)

    attempts = Attempts(peers)
    if peers > Peers.NONE:
        tables.append(_peers_table(model, ours, attempts))
    return "\n".join([*tables, NOTE.format(rate=rate / 1e3) + attempts.notes()])


def _measure(model: Any, batch: Batch, rounds: int, **options: Any) -> Run:
    return calls.warm_runs(model, shapes.prompts(model, *batch), NEW_TOKENS, rounds, **options)


def _peers_table(model: Any, ours: dict[Batch, Run], attempts: Attempts) -> str:
    lines = [show("Rows × context", *LOOPS, "Best peer / ours", "Best peer's first token")]
    for batch, our_run in ours.items():
        runs = []
        for name, (level, options) in LOOPS.items():
            runs.append(attempts.measure(name, level, functools.partial(_measure, model, batch, 1, **options)))
        steps = [cell(None if run is None else run.step) for run in runs]
        measured = [run for run in runs if run is not None]
        ratio = min((run.step / our_run.step for run in measured), default=None)
        first_token = min((run.first_token for run in measured), default=None)
        lines.append(show(str(batch), *steps, cell(ratio), cell(first_token, ",.1f")))
    return markdown(lines)


def _drafts_table(ops: Any, model: Any, plain: dict[Batch, Run]) -> str:
    lines = [show("Rows × context", f"A step that verifies {DRAFTS} drafts", "Over a plain step")]
    options = {"custom_generate": ops.hf.generate, "prompt_lookup_num_tokens": DRAFTS}
    with _favouring_common_tokens(model):
        for batch in (each for each in plain if each.rows == 1):
            ids = torch.randperm(batch.tokens, device=model.device)[None] % COMMON_TOKENS
            run = calls.warm_runs(model, ids, NEW_TOKENS, batch.rounds, **options)
            assert run.stats.drafted > DRAFTS * run.stats.steps / 2, f"the median step had no drafts: {run.stats}"
            lines.append(show(str(batch), cell(run.step), cell(run.step / plain[batch].step)))
    return markdown(lines)


@contextlib.contextmanager
def _favouring_common_tokens(model: Any) -> Iterator[None]:
    """Prompt lookup drafts only after a token that it has seen. So the model is made to write those of the prompt."""
    weight = model.get_output_embeddings().weight[:COMMON_TOKENS]
    original = weight.clone()
    weight *= 2.5
    try:
        yield
    finally:
        weight.copy_(original)
