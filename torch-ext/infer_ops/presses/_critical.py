"""CriticalKV: presses that weigh a score by how much a token's value can change the layer's output."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, ClassVar

import torch
from torch import Tensor

from .._models.attention_call import model_type
from .._runtime import checks as check
from . import _queries, _scoring
from ._base import ScorerPress, Wrapper
from ._observed import HEADS, KEYWORD
from ._scene import Scene, best, pinned
from ._scoring import Needs
from ._uneven import AdaKVPress, check_share, share_of

PROJECTIONS = "o_proj", "out_proj", "dense", "c_proj"
PROJECTED_TOKENS = 8192  # at a time


@dataclass
class CriticalKVPress(Wrapper, ScorerPress):  # type: ignore[misc]
    """Fills `first_stage_ratio` of the budget by the scorer alone, and the rest by score times the output's norm."""

    compression_ratio: ClassVar[float]  # type: ignore[misc]  # the scorer's, so not a field
    epsilon: float = 1e-4
    first_stage_ratio: float = 0.5

    def __post_init__(self) -> None:
        super().__post_init__()
        self.epsilon = check.number("epsilon", self.epsilon)
        self.first_stage_ratio = check_share("first_stage_ratio", self.first_stage_ratio)

    @property
    def recent_queries(self) -> int:
        return max(getattr(self.press, "recent_queries", 0), 1)  # with any, a cache keeps heads in place of latents

    @property
    def _needs(self) -> Needs:
        return max(super()._needs, Needs.HEADS)

    def score(self, module: Any, hidden_states: Any, keys: Tensor, values: Any, attentions: Any, kwargs: Any) -> Tensor:
        scene = Scene(module, hidden_states, keys, values, attentions, kwargs)
        scores = _scoring.scores_of(self.press, scene)
        first_stage = share_of((1 - _scoring.ratio_of(self)) * scene.tokens, self.first_stage_ratio)
        return pinned((scores + self.epsilon) * _mean_norms(scene), best(scores, first_stage))


@dataclass
class CriticalAdaKVPress(AdaKVPress):
    """Gives heads the budgets of `AdaKVPress`, and fills each as `CriticalKVPress` does."""

    epsilon: float = 1e-4
    first_stage_ratio: float = 0.5

    def __post_init__(self) -> None:
        super().__post_init__()
        self.epsilon = check.number("epsilon", self.epsilon)
        self.first_stage_ratio = check_share("first_stage_ratio", self.first_stage_ratio)

    @property
    def _needs(self) -> Needs:
        return max(super()._needs, Needs.HEADS)

    def _choose(self, scene: Scene, scores: Tensor, count: int) -> Tensor:
        budgets = super()._choose(scene, scores, count).sum(2, keepdim=True)
        is_certain = best(scores, (budgets * self.first_stage_ratio).long()) | scores.isposinf()
        return best(pinned((scores + self.epsilon) * _mean_norms(scene), is_certain), budgets)


def output_norms(module: Any, values: Tensor, order: int, heads: tuple[int, int] | None = None) -> Tensor:
    """`[B, Hkv, group, n]`: the norm of what each query head adds to the output if it attends to that token alone.

    `heads` are the first of the values' heads and the layer's number of them, if it has more.
    """
    first, all_heads = heads or (0, values.shape[1])
    matrices = _output_matrices(module, values).unflatten(0, (all_heads, -1))[first:]
    norms = values.new_empty(*values.shape[:2], matrices.shape[1], values.shape[2], dtype=torch.float32)
    for head in range(values.shape[1]):
        for start in range(0, values.shape[2], PROJECTED_TOKENS):
            own = slice(start, start + PROJECTED_TOKENS)
            outputs = values[:, head, None, own] @ matrices[head]
            norms[:, head, :, own] = torch.linalg.vector_norm(outputs, order, 3, dtype=torch.float32)
    return norms


def _mean_norms(scene: Scene) -> Tensor:
    keys = scene.keys
    values = scene.values
    if KEYWORD in scene.kwargs:
        call = _queries.attention_call(scene.module, scene.hidden_states, keys, scene.kwargs)
        keys = call.attended_keys(keys)
        values = call.attended_values(values)
    norms = output_norms(scene.module, values, 1, scene.kwargs.get(HEADS)).mean(2)
    return _queries.for_cached_heads(norms, keys, scene.keys)


def _output_matrices(module: Any, values: Tensor) -> Tensor:
    """`[H, Dv, hidden]`. They come from running the projection, which may be quantised or have an adapter."""
    projection = next((getattr(module, name) for name in PROJECTIONS if hasattr(module, name)), None)
    width = getattr(projection, "in_features", None) or getattr(projection, "nx", 0)
    if projection is None or not width or width % (values.shape[1] * values.shape[3]):
        raise NotImplementedError(
            f"this press needs the projection that follows attention, and finds none in {model_type(module)} that "
            "takes its heads' values. Use the scorer alone, or in AdaKVPress"
        )
    project: Callable[[Tensor], Tensor] = projection.forward
    outputs = project(torch.eye(width + 1, width, dtype=values.dtype, device=values.device)[None])[0]
    return (outputs[:-1] - outputs[-1]).to(values.dtype).unflatten(0, (-1, values.shape[3]))
