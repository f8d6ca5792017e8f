"""Times one `model.generate` call as its user sees it, and checks its tokens."""

import itertools
import statistics
import sys
import time
from typing import Any, NamedTuple

import torch
from torch import Tensor

WARMING_STEPS = 4


class Run(NamedTuple):
    """The times are in milliseconds."""

    total: float
    first_token: float
    step: float  # the median gap between tokens
    sequences: Tensor
    stats: Any  # None from transformers' loop
    mean_step: float  # the mean gap, once the graph has been captured


class Clock:
    """A streamer. Tokens reach it on the host, so the work behind them has ended."""

    def __init__(self) -> None:
        self.times: list[float] = []

    def put(self, tokens: Tensor) -> None:
        self.times.append(now())

    def end(self) -> None:
        pass


def now() -> float:
    return 1000 * time.perf_counter()


def now_when_idle(model: Any) -> float:
    if model.device.type == "cuda":
        torch.cuda.synchronize()
    return now()


def run(model: Any, ids: Tensor, count: int, **options: Any) -> Run:
    """One call for `count` new tokens, of which there must be two or more."""
    clock = Clock()
    mask = torch.ones_like(ids)
    start = now_when_idle(model)
    out = model.generate(
        ids, attention_mask=mask, max_new_tokens=count, streamer=clock, return_dict_in_generate=True, **options
    )
    total = now_when_idle(model) - start
    assert out.sequences.shape[1] == ids.shape[1] + count, "the call ended early"

    _, *arrivals = clock.times  # a streamer gets the prompt first
    gaps = sorted(after - before for before, after in itertools.pairwise(arrivals))
    stats = out.get("stats")
    if stats is not None:
        gaps = gaps[-stats.steps :]  # the tokens that one step yields arrive together
    settled = arrivals[min(WARMING_STEPS, count - 2) :]
    mean_step = (settled[-1] - settled[0]) / (len(settled) - 1)
    return Run(total, arrivals[0] - start, statistics.median(gaps), out.sequences, stats, mean_step)


def warm_runs(model: Any, ids: Tensor, count: int, rounds: int, **options: Any) -> Run:
    """The medians of `rounds` calls. The call before them is checked, and not timed."""
    check(model, run(model, ids, count, **options).sequences, count, options.get("top_k", 1))
    return medians([run(model, ids, count, **options) for _ in range(rounds)])


def medians(runs: list[Run]) -> Run:
    return runs[-1]._replace(
        total=statistics.median(each.total for each in runs),
        first_token=statistics.median(each.first_token for each in runs),
        step=statistics.median(each.step for each in runs),
    )


def plain_logits(model: Any, sequence: Tensor, count: int, **inputs: Any) -> Tensor:
    """Those from which the last `count` tokens of one sequence were chosen, in one pass of transformers' own."""
    return model(sequence[None, :-1], use_cache=False, logits_to_keep=count, **inputs).logits[0].float()


def check(model: Any, sequences: Tensor, count: int, top_k: int = 1, **inputs: Any) -> None:
    """In bf16, loops part at the first near tie. So each new token of the last row must be near the best `top_k`."""
    worst = float(shortfalls(model, sequences, count, top_k, **inputs).max())
    assert worst < 1.5, f"a token is {worst:.2f} standard deviations below the best; one at random is about 4"


def check_mean(model: Any, sequences: Tensor, count: int) -> None:
    """Layers of random weights magnify the error of 4-bit KV, and in some models even that of rounding."""
    mean = float(shortfalls(model, sequences, count).mean())
    assert mean < 3, f"the tokens are {mean:.2f} standard deviations below the best; random ones are about 4"


def shortfalls(model: Any, sequences: Tensor, count: int, top_k: int = 1, **inputs: Any) -> Tensor:
    """By how many standard deviations each new token of the last row misses transformers' best `top_k`."""
    logits = plain_logits(model, sequences[-1], count, **inputs)
    chosen = logits.gather(1, sequences[-1, -count:, None])[:, 0]
    lowest_allowed = logits.topk(top_k).values[:, -1]
    return (lowest_allowed - chosen) / logits.std(1)


def show(*cells: str) -> list[str]:
    """Prints a row as soon as it is measured, so that a run that is cut short is still of use."""
    print(*cells, sep=" | ", file=sys.stderr, flush=True)
    return list(cells)
