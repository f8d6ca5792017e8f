"""Applies presses to what the stores of a `CompressedCache` hold."""

import contextlib
import dataclasses
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module

from .._engine.stores.base import Scoring
from .._engine.stores.batch import Pass
from .._engine.stores.pressed import Survivors
from .._models.attention_call import model_type
from .._models.layer_kinds import Kind, layer_kinds
from .._models.view import ModelView
from ..presses import BasePress, CriticalKVPress, ScorerPress, _scoring, _targets
from ..presses._base import ReadRows
from ..presses._hooks import own_attribute
from ..presses._observed import HEADS, Observed
from ..presses._scene import Kept, Scene, with_call
from ..presses._scoring import Needs

ONCE = "Leave out budget, so that the press compresses the prompt once, by its compression_ratio"


@dataclasses.dataclass
class PressScorer:
    """For a cache with a budget."""

    press: Any
    budget: int

    @property
    def recent_queries(self) -> int:
        return getattr(self.press, "recent_queries", 0)

    def score(
        self, module: Any, k: Tensor, v: Tensor, queries: Tensor | None, scoring: Scoring, heads: tuple[int, int]
    ) -> Tensor:
        kwargs: dict[str, Any] = {HEADS: heads}
        if queries is not None:
            kwargs = with_call(kwargs, Observed(queries, scoring))
        scene = Scene(module, None, k, v, None, kwargs)
        if isinstance(self.press, ScorerPress) and not isinstance(self.press, CriticalKVPress):
            return _scoring.scores_of(self.press, scene)
        try:
            with _scoring.at_ratio(self.press, _scoring.ratio_that_keeps(self.budget, scene.tokens)):
                return _scoring.scores_of(self.press, scene)
        except (AttributeError, KeyError, TypeError) as error:
            raise NotImplementedError(
                f"{type(self.press).__name__}.score failed with {error!r}. Under a budget, CompressedCache gives it "
                f"neither hidden states nor the layer's keywords. {ONCE}"
            ) from error


class PromptCompressor:
    """For a cache without one."""

    def __init__(self, press: BasePress) -> None:
        self.press = press
        self._acting: BasePress | None = None  # while a prompt is being read
        self._inputs: dict[Module, tuple[Tensor, dict[str, Any]]] = {}

    @property
    def takes_latents(self) -> bool:
        return _scoring.needs_of(self.press) is Needs.CACHE

    @contextlib.contextmanager
    def reading(self, model: Module, view: ModelView, read_rows: ReadRows) -> Iterator[None]:
        """Around the pass in which the view reads the prompt."""
        with contextlib.ExitStack() as stack:
            stack.callback(self._forget)
            self._acting = self.press._for_prompt(model, read_rows)
            if _scoring.needs_of(self.press) is Needs.INPUTS:
                stack.enter_context(view.unfused())
                kinds = layer_kinds(model.config)
                layers = [index for index, kind in enumerate(kinds) if kind in (Kind.FULL, Kind.HYBRID)]
                for path in _targets.attention_paths(model, layers):
                    module = view.root.get_submodule(path)
                    stack.enter_context(module.register_forward_pre_hook(self._remember, with_kwargs=True))
                    if not hasattr(module, "rotary_emb"):
                        stack.enter_context(own_attribute(module, "rotary_emb", _targets.nearest_rotary(model, path)))
            yield

    def for_layer(self, inputs: Pass) -> Callable[[int, slice | Tensor], Survivors]:
        acting = self._acting
        assert acting is not None
        hidden_states, kwargs = self._inputs.pop(inputs.module, (None, {}))
        if hidden_states is None and _scoring.needs_of(self.press) is Needs.INPUTS:
            raise NotImplementedError(
                f"{type(self.press).__name__} needs the inputs of each layer's attention, which CompressedCache cannot "
                f"find in {model_type(inputs.module)}. Use SnapKVPress or KeyDiffPress"
            )
        q, k, v = (each.transpose(1, 2) for each in inputs[:3])
        scene = Scene(inputs.module, hidden_states, k, v, None, with_call(kwargs, Observed(q, inputs.scoring)))

        def compress(row: int, real: slice | Tensor) -> Survivors:
            own = scene.of_row(row, real, real)
            return _survivors(acting._apply(own), own)

        return compress

    def _remember(self, module: Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self._inputs[module] = args[0] if args else kwargs["hidden_states"], kwargs

    def _forget(self) -> None:
        self._acting = None
        self._inputs.clear()


def _survivors(kept: Kept, scene: Scene) -> Survivors:
    k = kept.keys[0].to(scene.keys.dtype)
    v = kept.values[0].to(scene.keys.dtype)
    mask = torch.ones_like(k[..., 0], dtype=torch.bool) if kept.mask is None else kept.mask[0]
    is_kept = None
    if kept.places is not None:
        is_kept = mask.new_zeros(len(mask), scene.tokens).scatter_(1, kept.places[0].long(), mask)
    if kept.mask is None:
        return Survivors(k.flatten(0, 1), v.flatten(0, 1), mask.sum(1), is_kept)
    chosen = mask.nonzero(as_tuple=True)
    return Survivors(k[chosen], v[chosen], mask.sum(1), is_kept)
