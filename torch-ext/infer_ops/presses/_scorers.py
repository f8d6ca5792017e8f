"""The presses that differ only in their score."""

import copy
import inspect
import math
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from .. import scores
from .._runtime import checks as check
from . import _queries
from ._base import Kwargs, ScorerPress


@dataclass
class KnormPress(ScorerPress):
    """Keeps the keys with the smallest norms."""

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
        seed = None if self.seed is None else check.integer("seed", self.seed) % 2**64
        generator = None if seed is None else torch.Generator(keys.device).manual_seed(seed)
        return torch.rand(keys.shape[:3], generator=generator, dtype=torch.float32, device=keys.device)


@dataclass
class StreamingLLMPress(ScorerPress):
    """Keeps the first `n_sink` tokens and the latest ones."""

    n_sink: int = 4

    def __post_init__(self) -> None:
        super().__post_init__()
        self.n_sink = check.integer("n_sink", self.n_sink, minimum=0)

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
        weights, window = _queries.recent_weights(module, hidden_states, keys, kwargs, self.window_size)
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
        weights = _queries.recent_weights(module, hidden_states, keys, kwargs, 1)[0].mean(1, keepdim=True)
        weights[..., -1] = math.inf
        return weights.expand(keys.shape[:3])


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

    def score(self, module: Any, hidden_states: Any, keys: Tensor, values: Any, attentions: Any, kwargs: Any) -> Tensor:
        result = torch.full(keys.shape[:3], math.inf, dtype=torch.float32, device=keys.device)
        past = hidden_states[:, self.n_sink :] if hidden_states.shape[1] > self.n_sink else hidden_states
        queries = _queries.project(module, past).unflatten(1, (keys.shape[1], -1))
        rotation, scale = self._mean_rotation(module, hidden_states, kwargs), _queries.scale(module, keys)
        for head in range(keys.shape[1]):
            # Rotation is linear in its cosines and sines, so their means give the mean rotation.
            q = _queries.rotate(module, queries[:, head].float(), *rotation) * scale
            k, mean = keys[:, head, None, self.n_sink :].float(), q.mean(2, keepdim=True)
            logits = (mean @ k.mT)[:, :, 0]
            if self.use_covariance:
                logits += (k @ ((q - mean).mT @ (q - mean)) * k).sum(3) / (2 * q.shape[2])
            result[:, head, self.n_sink :] = logits.softmax(2).mean(1)
        if self.use_vnorm:
            norms = -scores.key_norm(values.transpose(1, 2))[..., self.n_sink :]
            result[..., self.n_sink :] = (result[..., self.n_sink :] + self.epsilon) * norms
        return result

    def _mean_rotation(self, module: Any, hidden_states: Tensor, kwargs: Kwargs) -> list[Tensor]:
        rotary, positions = getattr(module, "rotary_emb", None), kwargs.get("position_ids")
        if rotary is None:
            raise NotImplementedError(f"this press needs rotary embedding, and finds none for {type(module).__name__}")
        rotary = copy.deepcopy(rotary)  # dynamic kinds remember the furthest position that they were given
        first = hidden_states.shape[1] if positions is None else positions[..., -1:] + 1
        future = first + torch.arange(self.n_future_positions, device=hidden_states.device)[None]
        kind = {"layer_type": "full_attention"} if "layer_type" in inspect.signature(rotary.forward).parameters else {}
        return [x.mean(1, keepdim=True) for x in rotary(hidden_states[:, :1].float(), future, **kind)]
