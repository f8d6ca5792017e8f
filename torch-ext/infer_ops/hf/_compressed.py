"""A transformers cache that never holds more than a budget of tokens and one chunk."""

import functools
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from .._compress.call import MAX_KEYS
from .._runtime import checks as check
from .._runtime.gradients import refuse_gradients
from ..presses import ExpectedAttentionPress, KeyDiffPress, ScorerPress
from . import _rounds, _stored
from ._cache import StoringCache, StoringLayer
from ._eviction import Policy, evict
from ._head_pages import HeadPages
from ._masks import Visibility
from ._rounds import Round
from ._stored import Stored

NAME = "CompressedCache"


class CompressedCache(StoringCache):
    """For a model whose `attn_implementation` is `hf.register()`. Sliding-window layers are left alone.

    Args:
        config: the model's configuration.
        budget: the tokens that each KV head of each row keeps at an eviction.
        press: what scores them. Its ratio is not used. Default: `KeyDiffPress()`.
        chunk_size: the tokens that a row takes between evictions. Default: a quarter of the budget, at least 16.
        adaptive: the heads of a layer share their budgets out by score.
        protect_first: this many of a row's first tokens always stay.
        protect_last: the same for its latest tokens. Default: a quarter of the budget.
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
    ) -> None:
        budget = check.integer("budget", budget, 1, MAX_KEYS // 2)
        chunk = (
            max(budget // 4, 16) if chunk_size is None else check.integer("chunk_size", chunk_size, 1, MAX_KEYS // 2)
        )
        first = check.integer("protect_first", protect_first, 0)
        last = min(budget // 4, max(budget - first, 0)) if protect_last is None else protect_last
        last = check.integer("protect_last", last, 0)
        if first + last > budget:
            raise ValueError(f"budget must cover protect_first and protect_last, {first} + {last}; got {budget}")
        if press is not None and not isinstance(press, ScorerPress):
            raise TypeError(f"press must be a ScorerPress, got {type(press).__name__}")
        if isinstance(press, ExpectedAttentionPress):
            raise NotImplementedError(f"ExpectedAttentionPress needs hidden states, which {NAME} does not see")
        policy = Policy(press or KeyDiffPress(), budget, chunk, check.flag("adaptive", adaptive), first, last)
        shared = Schedule()
        super().__init__(config, lambda: CompressedLayer(policy, shared))

    def kept_positions(self, layer_idx: int) -> Tensor:
        """int32 `[B, Hkv, n]`: which of its row's real tokens each head of a layer holds, ascending, then -1."""
        layer = self.layers[check.integer("layer_idx", layer_idx, -len(self.layers), len(self.layers) - 1)]
        if not isinstance(layer, CompressedLayer) or layer.pages is None:
            raise ValueError(f"layer {layer_idx} has a sliding window, or has had no tokens yet")
        return layer.pages.kept_positions()

    @property
    def device_bytes(self) -> int:
        """Of the pages for keys and values, sliding-window layers apart."""
        pools = [layer.pages for layer in self.layers if isinstance(layer, CompressedLayer)]
        return sum(pages.k.nbytes + pages.v.nbytes for pages in pools if pages is not None)


@dataclass
class Schedule:
    """The rounds of the current forward pass, which the first layer works out for all."""

    span: tuple[int, int] | None = None  # the tokens before the pass, and in it
    rounds: list[Round] = field(default_factory=list)


class CompressedLayer(StoringLayer):
    is_croppable = False

    def __init__(self, policy: Policy, schedule: Schedule) -> None:
        super().__init__()
        self.policy, self.schedule = policy, schedule
        self.reset()

    def reset(self) -> None:
        self.pages: HeadPages | None = None
        self.queries: Tensor | None = None  # [B, n, H, D], each row's latest, aligned right
        self.counts: list[int] = []  # each row's real tokens so far
        self.tokens, self.is_initialized, self.schedule.span = 0, False, None

    def lazy_initialization(self, key_states: Tensor, value_states: Tensor) -> None:
        k, v = key_states.transpose(1, 2), value_states.transpose(1, 2)
        self.pages = HeadPages(k, v, self.policy.budget, self.policy.chunk, self.policy.adaptive)
        self.counts, self.is_initialized = [0] * len(k), True

    def update(self, key_states: Tensor, value_states: Tensor, *_: Any, **__: Any) -> tuple[Stored, Stored]:
        """The tokens are stored as they are attended to."""
        if self.pages is None:
            self.lazy_initialization(key_states, value_states)
        assert self.pages is not None
        k, v = (x.detach().transpose(1, 2).to(self.pages.k.dtype) for x in (key_states, value_states))
        expected = self.pages.rows, k.shape[1], self.pages.heads, self.pages.k.shape[3]
        check.shape("the new keys", k, expected, "the rows and heads that the cache holds")
        stored = Stored(functools.partial(self._attend, self.pages, k, v))
        return stored, stored

    def _attend(
        self, pages: HeadPages, k: Tensor, v: Tensor, module: Any, query: Tensor, seen: Visibility, **options: Any
    ) -> Tensor:
        _stored.check_visibility(seen, NAME)
        q, tokens, policy = query.detach().to(k.dtype), query.shape[1], self.policy
        if self.schedule.span != (self.tokens, tokens):
            real = _rounds.real_tokens(seen, tokens, self.tokens + tokens, NAME)
            self.schedule.rounds = _rounds.plan(real, tokens, self.counts, policy.budget, policy.chunk)
            self.schedule.span = self.tokens, tokens
        rounds = self.schedule.rounds
        with torch.inference_mode():
            if len(rounds) == 1 and isinstance(rounds[0].tokens, slice):
                out = self._take(pages, rounds[0], q, k, v, None, module, options).to(query.dtype)
            else:
                out = query.new_zeros(len(q), tokens + 1, q.shape[2], v.shape[3])  # the spare token is for padding
                for each in rounds:
                    place, real = _rounds.select(each, len(q), q.device)
                    out[place] = self._take(pages, each, q[place], k[place], v[place], real, module, options).to(out)
                out = out[:, :tokens]
        self.tokens, out = self.tokens + tokens, out.clone(memory_format=torch.contiguous_format)
        refuse_gradients([out], [query])
        return out

    def _take(
        self, pages: HeadPages, each: Round, q: Tensor, k: Tensor, v: Tensor, real: Any, module: Any, options: Any
    ) -> Tensor:
        """Stores a round's tokens, attends, and then evicts from the rows that are full."""
        pages.append(k, v, real)
        out = pages.attend(q, **options)
        self._remember(q, each.counts, real)
        for row in each.full:
            recent = None if self.queries is None else self.queries[row, -self.counts[row] :]
            evict(self.policy, pages, row, self.counts[row], module, recent)
        return out

    def _remember(self, q: Tensor, counts: list[int], real: Tensor | None) -> None:
        self.counts = [sum(pair) for pair in zip(self.counts, counts, strict=True)]
        size = self.policy.press.recent_queries
        if size:
            earlier = q.new_zeros(len(q), size, *q.shape[2:]) if self.queries is None else self.queries
            joined = torch.cat([earlier, q[:, -size:]], 1)
            if real is not None:
                is_real = torch.nn.functional.pad(real[:, -size:], (size, 0), value=True).to(torch.int8)
                joined = joined.take_along_dim(is_real.argsort(dim=1, stable=True)[..., None, None], 1)
            self.queries = joined[:, -size:]

    def crop(self, tokens_to_remove: int) -> None:
        if tokens_to_remove:
            raise NotImplementedError(f"{NAME} cannot take tokens back, as assisted generation needs")

    def batch_select_indices(self, indices: Tensor) -> None:
        if self.pages is not None:
            device = self.pages.k.device
            rows = torch.arange(self.pages.rows, device=device)[torch.as_tensor(indices, device=device)]
            self.pages.select_rows(rows)
            self.counts = [self.counts[row] for row in rows.tolist()]
            self.queries = None if self.queries is None else self.queries[rows]

    def batch_repeat_interleave(self, repeats: int) -> None:
        self.batch_select_indices(torch.arange(len(self.counts), device="cpu").repeat_interleave(repeats))
