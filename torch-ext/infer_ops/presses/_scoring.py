"""Uses a scorer: any object with kvpress's `score` method, whether or not it is one of our presses."""

import contextlib
import enum
import threading
from collections.abc import Iterator
from typing import Any, Protocol

import torch
from torch import Tensor
from torch.nn import Module

from .._runtime import checks as check
from ._scene import Kept, Scene

_ratio_lock = threading.RLock()


class Scorer(Protocol):
    """It may also have a `compression_ratio`, `post_init_from_model`, `recent_queries` and `is_tokenwise`."""

    def score(
        self, module: Any, hidden_states: Any, keys: Tensor, values: Tensor, attentions: Any, kwargs: Any
    ) -> Tensor: ...


class Needs(enum.IntEnum):
    """What a press reads of a layer. Each includes those before it."""

    CACHE = 0  # whatever is cached, which may be latents
    HEADS = 1  # each head's queries, keys and values
    INPUTS = 2  # the hidden states and keywords that its attention module was called with


def is_ours(code: Any) -> bool:
    """Whether a class or a method was defined in this package."""
    return getattr(code, "__module__", "").startswith(f"{__package__}.")


def needs_of(press: Any) -> Needs:
    is_unchanged = is_ours(type(press)) and vars(press).keys().isdisjoint({"score", "compress"})
    return press._needs if is_unchanged else Needs.INPUTS


def is_scorer(value: Any) -> bool:
    return callable(getattr(value, "score", None)) and not isinstance(value, type)


def check_scorer(name: str, value: Any) -> None:
    if not is_scorer(value):
        raise TypeError(f"{name} must be a ScorerPress, got {type(value).__name__}, which has no score method to call")


def start(press: Any, model: Module) -> None:
    if hasattr(press, "post_init_from_model"):
        press.post_init_from_model(model)


def check_ratio(name: str, value: Any) -> float:
    ratio = check.number(name, value)
    if not 0 <= ratio < 1:
        raise ValueError(f"{name} must be at least 0 and below 1, got {value}")
    return ratio


def ratio_of(press: Any) -> float:
    return check_ratio("compression_ratio", getattr(press, "compression_ratio", 0.0))


def kept_count(press: Any, tokens: int) -> int:
    share = int(tokens * (1 - ratio_of(press)))
    return min(max(share, 1), tokens)


def ratio_that_keeps(kept: int, tokens: int) -> float:
    return max(1 - (kept + 0.5) / tokens, 0.0)  # safe from rounding down


@contextlib.contextmanager
def at_ratio(scorer: Any, ratio: float) -> Iterator[None]:
    """Some scores depend on it. Threads take turns, since they may share the scorer."""
    with _ratio_lock:
        earlier = getattr(scorer, "compression_ratio", 0.0)
        scorer.compression_ratio = ratio
        try:
            yield
        finally:
            scorer.compression_ratio = earlier


def scores_of(scorer: Scorer, scene: Scene) -> Tensor:
    scores = scorer.score(*scene)
    name = f"the result of {type(scorer).__name__}.score"
    check.tensor(name, scores, (*check.FLOATS, torch.float64, *check.INDICES, torch.bool), scene.keys.device)
    check.shape(name, scores, scene.keys.shape[:3], "[batch, KV heads, tokens]")
    return scores.float()


def keep_best(scorer: Scorer, scene: Scene, count: int | None = None) -> Kept:
    """By default, as many as the scorer's ratio leaves."""
    if count is None:
        count = kept_count(scorer, scene.tokens)
    if count >= scene.tokens:
        return Kept.of(scene)
    return Kept.best_of(scene, scores_of(scorer, scene), count)
