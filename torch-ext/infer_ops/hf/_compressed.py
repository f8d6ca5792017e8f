"""A transformers cache that keeps only some tokens: within a budget, or those that a press chooses of the prompt."""

from typing import Any

from torch import Tensor

from .._compress.call import MAX_KEYS
from .._engine.stores.budget import BudgetLayer, Schedule
from .._engine.stores.eviction import Policy
from .._engine.stores.pressed import PressedLayer
from .._kv import formats
from .._runtime import checks as check
from ..presses import AdaKVPress, CriticalKVPress, ExpectedAttentionPress, KeyDiffPress, ObservedAttentionPress
from ..presses._base import as_press
from ..presses._saved import describe
from ..presses._scoring import is_scorer
from ._cache import BatchCache
from ._pressing import ONCE, PressScorer, PromptCompressor

PROTECT_FIRST = 4


class CompressedCache(BatchCache):
    """For `hf.generate`, or for a model whose `attn_implementation` is `hf.register()`.

    With a `budget`, it never holds more than that and one chunk. Without one, `hf.generate` reads the first prompt
    whole, the press compresses that by its own ratio, and all later tokens stay. Sliding-window layers are left as
    they are.

    Args:
        config: the model's configuration.
        budget: the tokens that each KV head of each row keeps at an eviction.
        press: with a budget, a scorer or an `AdaKVPress`, whose ratio is not used. Default: `KeyDiffPress()`.
            Without one, any press but those that compress while decoding.
        chunk_size: the tokens that a row takes between evictions. Default: a quarter of the budget, at least 16.
        adaptive: the heads of a layer share their budgets out by score, as with `AdaKVPress`.
        protect_first: this many of a row's first tokens always stay.
        protect_last: the same for its latest tokens. Default: a quarter of the budget.
        kv_format: how keys and values are stored: None for the model's dtype, "fp8" or "int4".
    """

    def __init__(
        self,
        config: Any,
        budget: int | None = None,
        press: Any = None,
        *,
        chunk_size: int | None = None,
        adaptive: bool = False,
        protect_first: int = PROTECT_FIRST,
        protect_last: int | None = None,
        kv_format: str | None = None,
    ) -> None:
        named = formats.named(kv_format)
        self._press = KeyDiffPress() if press is None else press
        self._policy: Policy | None = None
        self._compressor: PromptCompressor | None = None
        if budget is None:
            if (chunk_size, adaptive, protect_first, protect_last) != (None, False, PROTECT_FIRST, None):
                raise ValueError("chunk_size, adaptive, protect_first and protect_last need a budget")
            self._compressor = compressor = _compressor_for(press)
            super().__init__(config, lambda: PressedLayer(compressor, named), spare_tokens=0, kv_format=named)
        else:
            self._policy = policy = _policy_for(self._press, budget, chunk_size, adaptive, protect_first, protect_last)
            schedule = Schedule()
            super().__init__(config, lambda: BudgetLayer(policy, schedule, named), spare_tokens=0, kv_format=named)

    def __deepcopy__(self, memo: dict[int, Any]) -> BatchCache:
        """Without a budget the copy shares the press, which may hold a tokenizer or weights."""
        if self._policy is None:
            memo[id(self._press)] = self._press
        return super().__deepcopy__(memo)

    def kept_positions(self, layer_idx: int) -> Tensor:
        """int32 `[B, Hkv, n]`: which of its row's real tokens each head of a layer holds, ascending, then -1."""
        self._store.settle()
        count = len(self._kinds)
        layers = dict(zip(self._layer_numbers, self._store.layers, strict=True))
        layer = layers.get(check.integer("layer_idx", layer_idx, -count, count - 1) % count)
        if not isinstance(layer, BudgetLayer | PressedLayer) or layer.pages is None:
            raise ValueError(f"layer {layer_idx} has a sliding window or no keys of its own, or has had no tokens yet")
        return layer.kept_positions()

    def update(self, key_states: Tensor, value_states: Tensor, layer_idx: int, *args: Any, **kwargs: Any) -> Any:
        """The tokens are stored as they are attended to, and count once the last layer has done so."""
        if self._compressor is not None and self._store.tokens == 0:
            raise NotImplementedError(
                "without a budget, CompressedCache must read its whole prompt at once, which transformers' own loop "
                "does not promise. Pass custom_generate=ops.hf.generate. Any loop can go on from there"
            )
        return super().update(key_states, value_states, layer_idx, *args, **kwargs)

    def crop(self, tokens_to_remove: int) -> None:
        """Only 0 is possible."""
        if tokens_to_remove:
            raise NotImplementedError(
                "CompressedCache cannot take tokens back, as transformers' own assisted generation needs. "
                "For drafts, pass custom_generate=ops.hf.generate"
            )

    def _settings(self) -> dict[str, Any]:
        if self._policy is None:
            return {"budget": None, "press": describe(self._press)}
        return {
            "budget": self._policy.budget,
            "chunk_size": self._policy.chunk,
            "adaptive": self._policy.adaptive,
            **self._policy.protection,
            "press": describe(self._press),
        }


def _compressor_for(press: Any) -> PromptCompressor:
    if press is None:
        raise TypeError("CompressedCache needs a budget, or a press with a compression_ratio")
    own = as_press("press", press)
    if own._decodes:
        raise NotImplementedError(
            f"CompressedCache does not take {type(press).__name__}. To compress while decoding, give it a budget and "
            "the scorer"
        )
    return PromptCompressor(own)


def _policy_for(press: Any, budget: Any, chunk_size: Any, adaptive: Any, first: Any, last: Any) -> Policy:
    budget = check.integer("budget", budget, 1, MAX_KEYS // 2)
    if chunk_size is None:
        chunk_size = max(budget // 4, 16)
    chunk_size = check.integer("chunk_size", chunk_size, 1, MAX_KEYS // 2)
    first = check.integer("protect_first", first, 0)
    if last is None:
        last = min(budget // 4, max(budget - first, 0))
    last = check.integer("protect_last", last, 0)
    if first + last > budget:
        raise ValueError(f"budget must cover protect_first and protect_last, {first} + {last}; got {budget}")

    adaptive = check.flag("adaptive", adaptive)
    if type(press) is AdaKVPress:
        scorer = _scorer_for(press.press, budget)
        return Policy(scorer, budget, chunk_size, True, first, last, press.alpha_safeguard)
    return Policy(_scorer_for(press, budget), budget, chunk_size, adaptive, first, last)


def _scorer_for(press: Any, budget: int) -> PressScorer:
    name = type(press).__name__
    own = as_press("press", press)
    if not is_scorer(press):
        raise TypeError(f"with a budget, press must be a ScorerPress, got {name}. {ONCE}")
    if own._budgets:
        raise NotImplementedError(f"{name} has a budget of its own for each layer. {ONCE}")
    inner = press.press if isinstance(press, CriticalKVPress) else press
    for kind, needs in (ExpectedAttentionPress, "hidden states"), (ObservedAttentionPress, "all the queries"):
        if isinstance(inner, kind):
            raise NotImplementedError(f"{kind.__name__} needs {needs}, which a budget leaves no room for. {ONCE}")
    return PressScorer(press, budget)
