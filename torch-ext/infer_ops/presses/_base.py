"""What every press has, the press that keeps the tokens with the best scores, and the one that holds a scorer."""

import enum
import inspect
import traceback
from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any, NoReturn

from torch import Tensor
from torch.nn import Module

from . import _scoring
from ._hooks import hooked
from ._layers import Inputs, compress_layer
from ._scene import Kept, Scene
from ._scoring import Needs, Scorer

Kwargs = dict[str, Any]
ReadRows = Callable[[], list[Tensor] | None]  # gives each row's real token ids, or None if it is not all text


class Budgets(enum.IntEnum):
    """Where the numbers of kept tokens may differ."""

    EVEN = 0
    BY_LAYER = 1
    BY_HEAD = 2


@dataclass
class BasePress:
    """A subclass is a dataclass that defines `compress`, and keeps equally many tokens in each layer."""

    def __call__(self, model: Module) -> AbstractContextManager[None]:
        """Inside the block, the model compresses each layer's cache after that layer has read a first prompt."""
        if (self._budgets or self._decodes) and _is_called_by_kvpress():
            raise NotImplementedError(
                f"infer-ops' {type(self).__name__} cannot work in kvpress's pipeline, which decodes outside the "
                "press's block. Use ops.hf.KVPressTextGenerationPipeline"
            )
        return hooked(self, model)

    def post_init_from_model(self, model: Module) -> None:
        """Called as a block begins."""

    def compress(
        self, module: Module, hidden_states: Tensor, keys: Tensor, values: Tensor, attentions: Any, kwargs: Kwargs
    ) -> tuple[Tensor, Tensor]:
        """The keys and values `[B, Hkv, n, D]` to keep, in position order."""
        kept = self._keep(Scene(module, hidden_states, keys, values, attentions, kwargs)).aligned_right()
        if kept.mask is not None:
            raise NotImplementedError(
                f"{type(self).__name__} keeps more tokens in some heads or rows than in others, which `compress` "
                "cannot return. Use `with press(model):` or hf.CompressedCache"
            )
        return kept.keys, kept.values

    def forward_hook(self, *_: Any, **__: Any) -> NoReturn:
        """Raises. kvpress's wrappers call this, and our presses cannot work inside those."""
        raise NotImplementedError(
            f"infer-ops' {type(self).__name__} cannot work inside kvpress's wrappers, which call forward_hook. "
            "Use ops.ComposedPress or ops.PrefillDecodingPress, which also take kvpress's scorers"
        )

    @property
    def _needs(self) -> Needs:
        return Needs.INPUTS

    @property
    def _budgets(self) -> Budgets:
        return Budgets.EVEN

    @property
    def _decodes(self) -> bool:
        """Whether it goes on compressing after the prompt."""
        return False

    def _for_prompt(self, model: Module, read_rows: ReadRows) -> "BasePress":
        """The press that acts on a prompt that the model is about to read."""
        return self

    def _keep(self, scene: Scene) -> Kept:
        raise NotImplementedError(f"{type(self).__name__} must define compress")

    def _apply(self, scene: Scene) -> Kept:
        """`_keep`, unless the user has defined `compress`."""
        if _scoring.is_ours(self.compress):
            return self._keep(scene)
        keys, values = self.compress(*scene)
        return Kept(keys, values, places=None)

    def _after_attention(self, module: Module, layer: Any, inputs: Inputs, is_prompt: bool, block: int) -> None:
        """`block` tells one `with` block from another."""
        if is_prompt:
            compress_layer(self._apply, module, layer, inputs, bool(self._budgets))


@dataclass
class ScorerPress(BasePress):
    """Removes the share `compression_ratio` of each head's tokens. A subclass is a dataclass that defines `score`."""

    compression_ratio: float = 0.0

    def __post_init__(self) -> None:
        _scoring.ratio_of(self)

    def score(
        self, module: Module, hidden_states: Tensor, keys: Tensor, values: Tensor, attentions: Any, kwargs: Kwargs
    ) -> Tensor:
        """`[B, Hkv, n]`, higher for tokens that are worth more.

        Args:
            module: the layer's attention.
            hidden_states: `[B, n, hidden]`, its input.
            keys: `[B, Hkv, n, D]`, after rotary embedding.
            values: `[B, Hkv, n, Dv]`.
            attentions: `[B, H, n, n]` under eager attention, else None.
            kwargs: the keywords that the attention was called with. `query_states` is added: the `[B, H, n, D]`
                queries that the layer really attended with.
        """
        raise NotImplementedError(f"{type(self).__name__} must define score")

    @property
    def recent_queries(self) -> int:
        """How many of the latest queries `score` reads from `kwargs["query_states"]` under a cache's `budget`."""
        return 0

    @property
    def is_tokenwise(self) -> bool:
        """Whether two tokens rank alike whichever others are scored with them. `BlockPress` then takes linear time."""
        return False

    @property
    def _needs(self) -> Needs:
        return Needs.HEADS if self.recent_queries else Needs.CACHE

    def _keep(self, scene: Scene) -> Kept:
        return _scoring.keep_best(self, scene)


@dataclass
class Wrapper(BasePress):
    """Applies a scorer in its own way, and shares its `compression_ratio`."""

    press: Scorer

    def __post_init__(self) -> None:
        _scoring.check_scorer("press", self.press)

    @property
    def compression_ratio(self) -> float:
        return getattr(self.press, "compression_ratio", 0.0)

    @compression_ratio.setter
    def compression_ratio(self, value: float) -> None:
        self.press.compression_ratio = value  # type: ignore[attr-defined]

    def post_init_from_model(self, model: Module) -> None:
        _scoring.start(self.press, model)

    @property
    def _needs(self) -> Needs:
        return _scoring.needs_of(self.press)


@dataclass
class ForeignScorer(Wrapper):
    def _keep(self, scene: Scene) -> Kept:
        return _scoring.keep_best(self.press, scene)


def as_press(name: str, value: Any) -> BasePress:
    """Another library's press can be used only by its scores, so it must do no more than keep the best of them."""
    if isinstance(value, BasePress):
        return value
    kind = f"{type(value).__module__}.{type(value).__name__}"
    if not _scoring.is_scorer(value):
        raise TypeError(f"{name} must be one of infer-ops' presses, or an object with a score method; got {kind}")
    for base in type(value).__mro__:
        own = vars(base).keys() & {"compress", "forward_hook"}
        if own and base.__name__ not in ("ScorerPress", "BasePress"):
            raise NotImplementedError(
                f"{kind} has its own {min(own)}, and infer-ops would call only its score. Use infer-ops' press of that "
                "name, or subclass ops.ScorerPress"
            )
    return ForeignScorer(value)


def _is_called_by_kvpress() -> bool:
    frames = traceback.walk_stack(inspect.currentframe())
    return any(frame.f_globals.get("__name__") == "kvpress.pipeline" for frame, _ in frames)
