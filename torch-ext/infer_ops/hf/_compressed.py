"""A transformers cache that never holds more than a budget of tokens and one chunk."""

import dataclasses
from typing import Any

from torch import Tensor

from .. import presses
from .._compress.call import MAX_KEYS
from .._engine.stores.base import Scoring
from .._engine.stores.budget import BudgetLayer, Schedule
from .._engine.stores.eviction import Policy
from .._kv import formats
from .._runtime import checks as check
from ..presses import ExpectedAttentionPress, KeyDiffPress, ScorerPress
from ..presses._layers import with_call
from ..presses._observed import Observed
from ._cache import BatchCache


class CompressedCache(BatchCache):
    """For `hf.generate`, or for a model whose `attn_implementation` is `hf.register()`.

    Sliding-window layers are left as they are.

    Args:
        config: the model's configuration.
        budget: the tokens that each KV head of each row keeps at an eviction.
        press: what scores them. Its ratio is not used. Default: `KeyDiffPress()`.
        chunk_size: the tokens that a row takes between evictions. Default: a quarter of the budget, at least 16.
        adaptive: the heads of a layer share their budgets out by score.
        protect_first: this many of a row's first tokens always stay.
        protect_last: the same for its latest tokens. Default: a quarter of the budget.
        kv_format: how keys and values are stored: None for the model's dtype, "fp8" or "int4".
    """

    def __init__(
        self,
        config: Any,
        budget: int,
        press: ScorerPress | None = None,
        *,
        chunk_size: int | None = None,
        adaptive: bool = False,
        protect_first: int = 4,
        protect_last: int | None = None,
        kv_format: str | None = None,
    ) -> None:
        budget = check.integer("budget", budget, 1, MAX_KEYS // 2)
        if chunk_size is None:
            chunk_size = max(budget // 4, 16)
        chunk_size = check.integer("chunk_size", chunk_size, 1, MAX_KEYS // 2)
        first = check.integer("protect_first", protect_first, 0)
        if protect_last is None:
            protect_last = min(budget // 4, max(budget - first, 0))
        last = check.integer("protect_last", protect_last, 0)
        if first + last > budget:
            raise ValueError(f"budget must cover protect_first and protect_last, {first} + {last}; got {budget}")
        if press is not None and not isinstance(press, ScorerPress):
            raise TypeError(f"press must be a ScorerPress, got {type(press).__name__}")
        if isinstance(press, ExpectedAttentionPress):
            raise NotImplementedError("ExpectedAttentionPress needs hidden states, which CompressedCache does not see")

        self._press = press or KeyDiffPress()
        scorer = PressScorer(self._press)
        self._policy = Policy(scorer, budget, chunk_size, check.flag("adaptive", adaptive), first, last)
        schedule = Schedule()
        named = formats.named(kv_format)
        super().__init__(config, lambda: BudgetLayer(self._policy, schedule, named), spare_tokens=0, kv_format=named)

    def kept_positions(self, layer_idx: int) -> Tensor:
        """int32 `[B, Hkv, n]`: which of its row's real tokens each head of a layer holds, ascending, then -1."""
        self._store.settle()
        count = len(self._kinds)
        layers = dict(zip(self._layer_numbers, self._store.layers, strict=True))
        layer = layers.get(check.integer("layer_idx", layer_idx, -count, count - 1) % count)
        if not isinstance(layer, BudgetLayer) or layer.pages is None:
            raise ValueError(f"layer {layer_idx} has a sliding window or no keys of its own, or has had no tokens yet")
        return layer.pages.kept_positions()

    def crop(self, tokens_to_remove: int) -> None:
        """Only 0 is possible."""
        if tokens_to_remove:
            raise NotImplementedError(
                "CompressedCache cannot take tokens back, as transformers' own assisted generation needs. "
                "For drafts, pass custom_generate=ops.hf.generate"
            )

    def _settings(self) -> dict[str, Any]:
        """A press of the caller's own is saved by name alone."""
        name = type(self._press).__name__
        is_ours = type(self._press) is getattr(presses, name, None)
        return {
            "budget": self._policy.budget,
            "chunk_size": self._policy.chunk,
            "adaptive": self._policy.adaptive,
            **self._policy.protection,
            "press": {"name": name, "fields": dataclasses.asdict(self._press) if is_ours else None},
        }


@dataclasses.dataclass
class PressScorer:
    press: ScorerPress

    @property
    def recent_queries(self) -> int:
        return self.press.recent_queries

    def score(self, module: Any, k: Tensor, v: Tensor, queries: Tensor | None, scoring: Scoring) -> Tensor:
        kwargs = {} if queries is None else with_call({}, Observed(queries, scoring))
        return self.press._scores(module, None, k, v, None, kwargs)
