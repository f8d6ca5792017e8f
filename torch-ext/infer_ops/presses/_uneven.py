"""Presses that give heads or layers different numbers of tokens."""

from dataclasses import dataclass
from typing import Any

from torch import Tensor
from torch.nn import Module

from .._models.layer_kinds import text_config
from .._runtime import checks as check
from . import _scoring
from ._base import Budgets, Wrapper, as_press
from ._scene import Kept, Scene, best, best_of_all_heads, pinned
from ._scorers import SnapKVPress


def check_share(name: str, value: Any) -> float:
    share = check.number(name, value)
    if not 0 <= share <= 1:
        raise ValueError(f"{name} must be from 0 to 1, got {value}")
    return share


def share_of(count: float, share: float) -> int:
    """Rounded down, but to none only if the share is 0."""
    return max(int(count * share), 1) if share else 0


@dataclass
class AdaKVPress(Wrapper):
    """Keeps the best tokens of all of a layer's heads together. Each gets at least `alpha_safeguard` of its share."""

    alpha_safeguard: float = 0.2

    def __post_init__(self) -> None:
        super().__post_init__()
        self.alpha_safeguard = check_share("alpha_safeguard", self.alpha_safeguard)

    @property
    def _budgets(self) -> Budgets:
        return Budgets.BY_HEAD

    def _keep(self, scene: Scene) -> Kept:
        count = _scoring.kept_count(self.press, scene.tokens)
        if count == scene.tokens:
            return Kept.of(scene)
        scores = _scoring.scores_of(self.press, scene)
        scores = pinned(scores, best(scores, share_of(count, self.alpha_safeguard)))
        return Kept.of(scene, self._choose(scene, scores, count))

    def _choose(self, scene: Scene, scores: Tensor, count: int) -> Tensor:
        return best_of_all_heads(scores, scores.shape[1] * count)


@dataclass
class PyramidKVPress(SnapKVPress):
    """SnapKV with more tokens in early layers. The last one keeps the mean divided by `beta`."""

    beta: int = 20

    def __post_init__(self) -> None:
        super().__post_init__()
        if not check.number("beta", self.beta) >= 1:
            raise ValueError(f"beta must be at least 1, got {self.beta}")

    def get_layer_budget(self, module: Any, q_len: int) -> int:
        """The tokens that a layer keeps of so many. All layers keep the mean, if the last would not hold its window."""
        mean = q_len * (1 - _scoring.ratio_of(self))
        spread = min(mean - mean / self.beta, q_len - self.window_size - mean)
        if spread < 0 or mean - spread < self.window_size:
            return max(round(mean), 1)
        depth = module.layer_idx / max(module.config.num_hidden_layers - 1, 1)
        return round(mean + spread * (1 - 2 * depth))

    @property
    def _budgets(self) -> Budgets:
        return Budgets.BY_LAYER

    def _keep(self, scene: Scene) -> Kept:
        return _scoring.keep_best(self, scene, self.get_layer_budget(scene.module, scene.tokens))


@dataclass
class PerLayerCompressionPress(Wrapper):
    """Applies a scorer with a ratio of its own for each of the model's layers."""

    compression_ratios: list[float]

    def __post_init__(self) -> None:
        super().__post_init__()
        as_press("press", self.press)
        self.compression_ratios = [_scoring.check_ratio("compression_ratios", own) for own in self.compression_ratios]
        if not self.compression_ratios:
            raise ValueError("compression_ratios must have one ratio for each layer, got none")

    @property  # type: ignore[misc]
    def compression_ratio(self) -> float:
        return sum(self.compression_ratios) / len(self.compression_ratios)

    def post_init_from_model(self, model: Module) -> None:
        layers = text_config(model.config).num_hidden_layers
        if len(self.compression_ratios) != layers:
            raise ValueError(
                f"compression_ratios must have one for each of {layers} layers, got {len(self.compression_ratios)}"
            )
        super().post_init_from_model(model)

    @property
    def _budgets(self) -> Budgets:
        return Budgets.BY_LAYER

    def _keep(self, scene: Scene) -> Kept:
        with _scoring.at_ratio(self.press, self.compression_ratios[scene.module.layer_idx]):
            return as_press("press", self.press)._apply(scene)
