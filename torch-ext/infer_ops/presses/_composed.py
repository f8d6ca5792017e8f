"""Presses that are made of other presses."""

import dataclasses
import math
from dataclasses import dataclass
from typing import Any

from torch.nn import Module

from . import _scoring
from ._base import BasePress, Budgets, ReadRows, as_press
from ._kvzip import KVzipPress
from ._layers import Inputs
from ._observed import KEYWORD, PLACES
from ._rerotation import KeyRerotationPress
from ._scene import Kept, Scene, with_call
from ._scoring import Needs, Scorer
from ._wrappers import DecodingPress


@dataclass
class ComposedPress(BasePress):
    """Applies each press to what the one before it has kept."""

    presses: list[BasePress | Scorer]

    def __post_init__(self) -> None:
        self.presses = list(self.presses)
        steps = self._steps
        if any(step._decodes or isinstance(step, KVzipPress) for step in steps):
            raise ValueError("ComposedPress takes neither KVzipPress nor a press that compresses while decoding")
        if any(step._budgets is Budgets.BY_HEAD for step in steps[:-1]):
            raise ValueError("a press that gives heads different budgets must come last in a ComposedPress")
        if sum(isinstance(step, KeyRerotationPress) for step in steps) > 1:
            raise ValueError("a ComposedPress may have only one KeyRerotationPress")

    @property
    def compression_ratio(self) -> float:
        return 1 - math.prod(1 - _scoring.ratio_of(step) for step in self._steps)

    def post_init_from_model(self, model: Module) -> None:
        for step in self._steps:
            step.post_init_from_model(model)

    @property
    def _steps(self) -> list[BasePress]:
        steps = []
        for each in self.presses:
            steps += each._steps if type(each) is ComposedPress else [as_press("each of presses", each)]
        return steps

    @property
    def _needs(self) -> Needs:
        return max(map(_scoring.needs_of, self._steps), default=Needs.CACHE)

    @property
    def _budgets(self) -> Budgets:
        return max((step._budgets for step in self._steps), default=Budgets.EVEN)

    def _keep(self, scene: Scene) -> Kept:
        kept = Kept.of(scene)
        for step in self._steps:
            earlier = kept.aligned_right()
            kept = step._apply(_after(scene, earlier))
            places = None
            if earlier.places is not None and kept.places is not None:
                places = earlier.places.gather(2, kept.places.long())
            kept = kept._replace(places=places)
        return kept


def _after(scene: Scene, kept: Kept) -> Scene:
    """The weights and the mask are for other keys, once some have gone."""
    if kept.keys is scene.keys and kept.values is scene.values:
        return scene
    kwargs: dict[str, Any] = scene.kwargs | {PLACES: kept.places}
    if KEYWORD in kwargs:
        kwargs = with_call(kwargs, kwargs[KEYWORD]._replace(mask_rows=None))
    return scene._replace(keys=kept.keys, values=kept.values, attentions=None, kwargs=kwargs)


@dataclass
class PrefillDecodingPress(BasePress):
    """Applies one press to the prompt, and a `DecodingPress` from then on. Either may be None."""

    prefilling_press: BasePress | Scorer | None = None
    decoding_press: DecodingPress | None = None

    def __post_init__(self) -> None:
        if not isinstance(self.decoding_press, DecodingPress | None):
            kind = type(self.decoding_press)
            raise TypeError(f"decoding_press must be infer-ops' DecodingPress, got {kind.__module__}.{kind.__name__}")
        if self._prefill._decodes:
            raise ValueError("prefilling_press must not be a press that compresses while decoding")
        if self._prefill._budgets is Budgets.BY_HEAD and self._decodes:
            raise NotImplementedError(DecodingPress._UNEVEN_HEADS)

    def post_init_from_model(self, model: Module) -> None:
        self._prefill.post_init_from_model(model)
        if self.decoding_press is not None:
            self.decoding_press.post_init_from_model(model)

    @property
    def _prefill(self) -> BasePress:
        if self.prefilling_press is None:
            return ComposedPress([])
        return as_press("prefilling_press", self.prefilling_press)

    @property
    def _needs(self) -> Needs:
        return _scoring.needs_of(self._prefill)

    @property
    def _budgets(self) -> Budgets:
        return self._prefill._budgets

    @property
    def _decodes(self) -> bool:
        return self.decoding_press is not None

    def _for_prompt(self, model: Module, read_rows: ReadRows) -> BasePress:
        prefill = self._prefill
        acting = prefill._for_prompt(model, read_rows)
        return self if acting is prefill else dataclasses.replace(self, prefilling_press=acting)

    def _keep(self, scene: Scene) -> Kept:
        return self._prefill._apply(scene)

    def _after_attention(self, module: Module, layer: Any, inputs: Inputs, is_prompt: bool, block: int) -> None:
        super()._after_attention(module, layer, inputs, is_prompt, block)
        if self.decoding_press is not None:
            self.decoding_press._after_attention(module, layer, inputs, is_prompt, block)
