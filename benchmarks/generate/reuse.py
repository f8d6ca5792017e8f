"""What the engine saves by keeping its graphs, and by computing equal prefixes once."""

import functools
from typing import Any

import torch
from torch import Tensor

from .. import llama, shapes, timing
from ..report import markdown
from . import calls
from .calls import Run, show
from .peers import Attempts, Peers, cell

NEW_TOKENS = 32
SAMPLES = 16
SHARED_PROMPT = 2**13
QUESTION = 32
DOCUMENT = 2**15 - QUESTION
ANSWER = 8
ROUNDS = 5


def reuse(ops: Any, peers: Peers) -> str:
    """Warm calls and shared prompts, with Llama-3-8B's shape"""
    model = shapes.build(shapes.LLAMA_8B)
    ours = {"custom_generate": ops.hf.generate}
    added = _time_added(model, ours)
    show("added by a warm call", cell(added))
    best_of = _best_of(ops, model, ours)
    show("best of: ms for one, ms for all, ratio, GiB", *map(cell, best_of))
    questions = _our_questions(ops, model)
    show("first token of each question", *map(cell, questions))
    ops.hf.release(model)

    attempts = Attempts(peers)
    their_added = attempts.measure("Default loop", Peers.QUICK, lambda: _time_added(model, {}))
    their_best_of = attempts.measure("Default loop", Peers.QUICK, lambda: _best_of(ops, model, {}))
    their_questions = attempts.measure("`DynamicCache`", Peers.QUICK, lambda: _their_questions(model))

    names = [
        "Time that a warm call adds to its prefill and steps (ms)",
        f"One sample of {NEW_TOKENS} tokens on a prompt of {SHARED_PROMPT:,} (ms)",
        f"{SAMPLES} samples on that prompt (ms)",
        f"{SAMPLES} samples over one",
        f"Peak memory of {SAMPLES} samples, besides the weights (GiB)",
        f"First token of the first question on a document of {DOCUMENT:,} (ms)",
        "First token of the second question (ms)",
        "First token of the third question (ms)",
        "First token of the fourth question (ms)",
    ]
    our_column = [added, *best_of, *questions]
    their_column = [their_added, *(their_best_of or [None] * 4), *(their_questions or [None] * 4)]
    lines = [["Work", timing.OURS, "transformers"]]
    for name, our_figure, their_figure in zip(names, our_column, their_column, strict=True):
        lines.append([name, cell(our_figure), cell(their_figure)])
    note = (
        f"The time added is that of a whole call for {NEW_TOKENS} tokens, less {NEW_TOKENS} median steps. "
        "Its prompt is one token, so that its prefill is a step too.\n"
        f"A question has {QUESTION} tokens. We keep the document in an `hf.PagedCache`, "
        "and transformers in a `DynamicCache` that is cropped after each answer.\n"
    )
    return f"{markdown(lines)}\n{note}{attempts.notes()}"


def _time_added(model: Any, options: dict[str, Any]) -> float:
    run = calls.warm_runs(model, shapes.prompts(model, 1, 1), NEW_TOKENS, ROUNDS, **options)
    return run.total - NEW_TOKENS * run.step


def _best_of(ops: Any, model: Any, options: dict[str, Any]) -> list[float]:
    """The milliseconds of one sample and of all, their ratio, and the GiB of all."""
    ids = shapes.prompts(model, 1, SHARED_PROMPT)
    sample = functools.partial(calls.run, model, ids, NEW_TOKENS, do_sample=True, top_k=50, **options)
    calls.check(model, sample().sequences, NEW_TOKENS, top_k=50)
    one = sample()
    ops.hf.release(model)  # what the engine keeps between calls counts towards the peak
    first, peak = timing.peak_bytes(lambda: sample(num_return_sequences=SAMPLES))
    calls.check(model, first.sequences, NEW_TOKENS, top_k=50)
    many = sample(num_return_sequences=SAMPLES)
    return [one.total, many.total, many.total / one.total, peak / 2**30]


def _our_questions(ops: Any, model: Any) -> list[float]:
    document = shapes.prompts(model, 1, DOCUMENT)

    def ask(count: int) -> list[Run]:
        options = {"custom_generate": ops.hf.generate, llama.cache_keyword(model): ops.hf.PagedCache(model.config)}
        return [_ask(model, document, options) for _ in range(count)]

    calls.check(model, ask(2)[-1].sequences, ANSWER)
    ops.hf.release(model)  # the kernels stay compiled, but the engine is to meet each question's shape anew
    return [run.first_token for run in ask(4)]


def _their_questions(model: Any) -> list[float]:
    from transformers import DynamicCache

    document = shapes.prompts(model, 1, DOCUMENT)

    def ask(count: int) -> list[Run]:
        cache = DynamicCache()
        runs = []
        for _ in range(count):
            runs.append(_ask(model, document, {llama.cache_keyword(model): cache}))
            cache.crop(DOCUMENT - cache.get_seq_length())
        return runs

    calls.check(model, ask(2)[-1].sequences, ANSWER)
    return [run.first_token for run in ask(4)]


def _ask(model: Any, document: Tensor, options: dict[str, Any]) -> Run:
    ids = torch.cat([document, shapes.prompts(model, 1, QUESTION)], 1)
    return calls.run(model, ids, ANSWER, **options)
