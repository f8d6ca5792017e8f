"""Presses that cut the prompt into chunks."""

from dataclasses import dataclass

import torch

from .._runtime import checks as check
from . import _scoring
from ._base import Budgets, Wrapper
from ._scene import Kept, Scene, best


@dataclass
class ChunkPress(Wrapper):
    """Compresses each run of `chunk_length` tokens by itself, so that every part of the prompt keeps its share."""

    chunk_length: int = 1024

    def __post_init__(self) -> None:
        super().__post_init__()
        self.chunk_length = check.integer("chunk_length", self.chunk_length, minimum=1)

    def _keep(self, scene: Scene) -> Kept:
        masks = []
        for first in range(0, scene.tokens, self.chunk_length):
            chunk = scene.between(first, first + self.chunk_length)
            masks.append(best(_scoring.scores_of(self.press, chunk), _scoring.kept_count(self.press, chunk.tokens)))
        return Kept.of(scene, torch.cat(masks, 2))


@dataclass
class ChunkKVPress(Wrapper):
    """Keeps whole runs of `chunk_length` tokens: those with the best mean score, over all heads."""

    chunk_length: int = 20

    def __post_init__(self) -> None:
        super().__post_init__()
        self.chunk_length = check.integer("chunk_length", self.chunk_length, minimum=1)

    @property
    def _budgets(self) -> Budgets:
        return Budgets.BY_LAYER  # the last chunk may be short, and only some layers keep it

    def _keep(self, scene: Scene) -> Kept:
        if scene.tokens < self.chunk_length or not _scoring.ratio_of(self.press):
            return _scoring.keep_best(self.press, scene)
        scores = _scoring.scores_of(self.press, scene).sum(1, keepdim=True)
        means = torch.nn.functional.avg_pool1d(scores, self.chunk_length, ceil_mode=True)
        chosen = best(means, _scoring.kept_count(self.press, means.shape[2]))
        return Kept.of(scene, chosen.repeat_interleave(self.chunk_length, 2)[..., : scene.tokens])
