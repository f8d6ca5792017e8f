"""The presses that differ only in their score."""

import math
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from .. import scores
from .._runtime import checks as check
from . import _queries
from ._base import ScorerPress
from ._scoring import Needs, is_ours


@dataclass
class KnormPress(ScorerPress):
    """Keeps the keys with the smallest norms."""

    @property
    def is_tokenwise(self) -> bool:
        return is_ours(self.score)

    def score(self, module: Any, hidden_states: Any, keys: Tensor, values: Any, attentions: Any, kwargs: Any) -> Tensor:
        return scores.key_norm(keys.transpose(1, 2))


@dataclass
class KeyDiffPress(ScorerPress):
    """Keeps the keys that point furthest away from their head's mean direction."""

    def score(self, module: Any, hidden_states: Any, keys: Tensor, values: Any, attentions: Any, kwargs: Any) -> Tensor:
        return scores.key_difference(keys.transpose(1, 2))


@dataclass
class RandomPress(ScorerPress):
    """Keeps tokens at random. With a seed, every call draws the same scores."""

    seed: int | None = None

    def score(self, module: Any, hidden_states: Any, keys: Tensor, values: Any, attentions: Any, kwargs: Any) -> Tensor:
        generator = None
        if self.seed is not None:
            generator = torch.Generator(keys.device).manual_seed(check.integer("seed", self.seed) % 2**64)
        return torch.rand(keys.shape[:3], generator=generator, dtype=torch.float32, device=keys.device)


@dataclass
class StreamingLLMPress(ScorerPress):
    """Keeps the first `n_sink` tokens and the latest ones."""

    n_sink: int = 4

    def __post_init__(self) -> None:
        super().__post_init__()
        self.n_sink = check.integer("n_sink", self.n_sink, minimum=0)

    @property
    def is_tokenwise(self) -> bool:
        return is_ours(self.score)

    def score(self, module: Any, hidden_states: Any, keys: Tensor, values: Any, attentions: Any, kwargs: Any) -> Tensor:
        order = torch.arange(1 - keys.shape[2], 1, dtype=torch.float32, device=keys.device)
        order[: self.n_sink] = math.inf
        return order.expand(keys.shape[:3])


@dataclass
class SnapKVPress(ScorerPress):
    """Keeps the last `window_size` tokens and those that they attend to, smoothed over `kernel_size` neighbours."""

    window_size: int = 64
    kernel_size: int = 5

    def __post_init__(self) -> None:
        super().__post_init__()
        self.window_size = check.integer("window_size", self.window_size, minimum=1)
        self.kernel_size = check.integer("kernel_size", self.kernel_size, minimum=1)
        if self.kernel_size % 2 == 0:
            raise ValueError(f"kernel_size must be odd, got {self.kernel_size}")

    @property
    def recent_queries(self) -> int:
        return self.window_size

    def score(self, module: Any, hidden_states: Any, keys: Tensor, values: Any, attentions: Any, kwargs: Any) -> Tensor:
        call = _queries.attention_call(module, hidden_states, keys, kwargs)
        weights, window = _queries.recent_weights(call, keys, self.window_size)
        weights[..., -window:] = 0
        weights = torch.nn.functional.avg_pool1d(weights, self.kernel_size, 1, self.kernel_size // 2)
        weights[..., -window:] = torch.arange(2, 2 + window, device=keys.device)  # above any weight, the latest highest
        return weights


@dataclass
class TOVAPress(ScorerPress):
    """Keeps the last token and those that it attends to, on average over all heads."""

    @property
    def recent_queries(self) -> int:
        return 1

    def score(self, module: Any, hidden_states: Any, keys: Tensor, values: Any, attentions: Any, kwargs: Any) -> Tensor:
        call = _queries.attention_call(module, hidden_states, keys, kwargs)
        weights, _ = _queries.recent_weights(call, keys, 1)
        weights = weights.mean(1, keepdim=True)
        weights[..., -1] = math.inf
        return weights.expand(keys.shape[:3])


@dataclass
class ObservedAttentionPress(ScorerPress):
    """Keeps the tokens with the largest mean weight, over all the queries that see them."""

    @property
    def _needs(self) -> Needs:
        return Needs.HEADS

    def score(self, module: Any, hidden_states: Any, keys: Tensor, values: Any, attentions: Any, kwargs: Any) -> Tensor:
        call = _queries.attention_call(module, hidden_states, keys, kwargs)
        weights, count = _queries.recent_weights(call, keys, keys.shape[2])
        onlookers = torch.arange(keys.shape[2], 0, -1, device=keys.device).clamp_max(count)
        return weights * count / onlookers


@dataclass
class ExpectedAttentionPress(ScorerPress):
    """Keeps the first `n_sink` tokens and those that future queries would attend to, if spread like past ones."""

    n_future_positions: int = 512
    n_sink: int = 4
    use_covariance: bool = True
    use_vnorm: bool = True
    epsilon: float = 0.0

    def __post_init__(self) -> None:
        super().__post_init__()
        self.n_future_positions = check.integer("n_future_positions", self.n_future_positions, minimum=1)
        self.n_sink = check.integer("n_sink", self.n_sink, minimum=0)
        self.epsilon = check.number("epsilon", self.epsilon)
        self.use_covariance = check.flag("use_covariance", self.use_covariance)
        self.use_vnorm = check.flag("use_vnorm", self.use_vnorm)

    @property
    def _needs(self) -> Needs:
        return Needs.INPUTS

    def score(self, module: Any, hidden_states: Any, keys: Tensor, values: Any, attentions: Any, kwargs: Any) -> Tensor:
        call = _queries.attention_call(module, hidden_states, keys, kwargs)
        real_keys = call.attended_keys(keys)
        real_values = call.attended_values(values)
        tokens = hidden_states.shape[1]
        past = hidden_states
        if tokens > self.n_sink:
            past = hidden_states[:, self.n_sink :]
        queries = _queries.future_queries(module, past, kwargs, tokens, self.n_future_positions)
        queries = queries.unflatten(1, (real_keys.shape[1], -1))
        scale = call.scoring.scale or real_keys.shape[3] ** -0.5

        by_head = []
        for head in range(real_keys.shape[1]):
            head_keys = real_keys[:, head, None, self.n_sink :].float()
            group_queries = queries[:, head].float() * scale
            by_head.append(self._expected_weights(group_queries, head_keys))
        weights = torch.stack(by_head, 1)
        if self.use_vnorm:
            norms = -scores.key_norm(real_values.transpose(1, 2))[..., self.n_sink :]
            weights = (weights + self.epsilon) * norms

        result = torch.full(keys.shape[:3], math.inf, dtype=torch.float32, device=keys.device)
        result[..., self.n_sink :] = _queries.for_cached_heads(weights, real_keys, keys)
        return result

    def _expected_weights(self, queries: Tensor, keys: Tensor) -> Tensor:
        """From one group's scaled queries `[B, group, T, D]` and its keys `[B, 1, n, D]` to weights `[B, n]`."""
        mean = queries.mean(2, keepdim=True)
        logits = (mean @ keys.mT)[:, :, 0]
        if self.use_covariance:
            deviations = queries - mean
            covariance = deviations.mT @ deviations / queries.shape[2]
            logits += (keys @ covariance * keys).sum(3) / 2
        return logits.softmax(2).mean(1)
