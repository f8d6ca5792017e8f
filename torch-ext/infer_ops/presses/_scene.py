"""What a press is shown of one layer, and what it keeps of that."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._models import private
from ..compress import compress_kv
from ._observed import KEYWORD, PLACES, ROW, Observed

Index = slice | Tensor


class Scene(NamedTuple):
    """The arguments of `score` and `compress`."""

    module: Any
    hidden_states: Any  # None in `hf.CompressedCache`, unless the press needs them
    keys: Tensor
    values: Tensor
    attentions: Any
    kwargs: dict[str, Any]

    @property
    def tokens(self) -> int:
        return self.keys.shape[2]

    def between(self, first: int, end: int) -> "Scene":
        """As if these tokens were the whole prompt. If some keys have gone already, all the inputs stay."""
        own = slice(first, end)
        return self._part(slice(None), own, slice(None) if PLACES in self.kwargs else own)

    def of_row(self, row: int, keys: Index, inputs: Index) -> "Scene":
        part = self._part(slice(row, row + 1), keys, inputs)
        return part._replace(kwargs=part.kwargs | {ROW: row})

    def _part(self, rows: slice, keys: Index, inputs: Index) -> "Scene":
        def own_tokens(tensor: Tensor) -> Tensor:
            return _of_rows(tensor, rows)[:, inputs]

        kwargs: dict[str, Any] = self.kwargs | {"attention_mask": None}
        hidden_states = None
        if self.hidden_states is not None:
            kwargs["hidden_states"] = hidden_states = own_tokens(self.hidden_states)
            for name in kwargs.keys() & {"position_ids", "position_embeddings"}:
                kwargs[name] = per_token(own_tokens, kwargs[name], self.hidden_states)
        if KEYWORD in kwargs:
            kwargs = with_call(kwargs, _part_of_call(kwargs[KEYWORD], rows, keys, inputs))
        attentions = None
        if self.attentions is not None:
            attentions = self.attentions[rows, :, inputs][..., keys]
        cached = self.keys[rows, :, keys], self.values[rows, :, keys]
        return Scene(self.module, hidden_states, *cached, attentions, kwargs)


class Kept(NamedTuple):
    keys: Tensor  # [B, Hkv, n, D]
    values: Tensor
    places: Tensor | None  # [B, Hkv, n]: where each was among the scene's keys. None from a user's `compress`
    mask: Tensor | None = None  # [B, Hkv, n], if only some of them stay

    @classmethod
    def of(cls, scene: Scene, mask: Tensor | None = None) -> "Kept":
        shape = scene.keys.shape[:3]
        places = torch.arange(scene.tokens, dtype=torch.int32, device=scene.keys.device).expand(shape)
        return cls(scene.keys, scene.values, places, None if mask is None else mask.expand(shape))

    @classmethod
    def best_of(cls, scene: Scene, scores: Tensor, count: int) -> "Kept":
        result = compress_kv(scene.keys.transpose(1, 2), scene.values.transpose(1, 2), scores, count)
        return cls(result.k.transpose(1, 2).contiguous(), result.v.transpose(1, 2).contiguous(), result.positions)

    def aligned_right(self) -> "Kept":
        """As wide as the longest head. There is a mask only if others are shorter."""
        if self.mask is None:
            return self
        assert self.places is not None
        first = self.mask.shape[2] - int(self.mask.sum(2).max())
        order = self.mask.to(torch.int8).argsort(dim=2, stable=True)[..., first:]
        mask = self.mask.gather(2, order)
        keys, values = (each.take_along_dim(order[..., None], 2) for each in (self.keys, self.values))
        return Kept(keys, values, self.places.gather(2, order), None if mask.all() else mask)


def best(scores: Tensor, counts: Tensor | int) -> Tensor:
    """A mask of the highest scores along the last dimension. The first wins a tie, and NaN counts as -inf."""
    order = scores.nan_to_num(-math.inf, math.inf, -math.inf).argsort(dim=-1, descending=True, stable=True)
    is_chosen = torch.arange(scores.shape[-1], device=scores.device) < counts
    return torch.empty_like(order, dtype=torch.bool).scatter_(-1, order, is_chosen.expand_as(order))


def best_of_all_heads(scores: Tensor, count: int) -> Tensor:
    """Of `[B, heads, n]`. They are ranked by position and then by head, so that ties spread evenly."""
    return best(scores.mT.flatten(1), count).unflatten(1, scores.mT.shape[1:]).mT.contiguous()


def pinned(scores: Tensor, mask: Tensor) -> Tensor:
    """Those in the mask outrank all others."""
    return scores.clamp_max(torch.finfo(scores.dtype).max).masked_fill(mask, math.inf)


def with_call(kwargs: dict[str, Any], call: Observed) -> dict[str, Any]:
    """A user's `score` finds the queries as `query_states`."""
    return kwargs | {KEYWORD: call, "query_states": call.queries}


def per_token(change: Callable[[Tensor], Tensor], value: Any, hidden_states: Tensor) -> Any:
    """Changes each tensor in `value`, if all are `[B or 1, T, ...]`. Otherwise None, as for positions on three axes."""
    batch, tokens = hidden_states.shape[:2]
    for part in private.tree_leaves(value):
        if not isinstance(part, Tensor) or part.shape[:2] not in ((batch, tokens), (1, tokens)):
            return None
    return private.tree_map(change, value)


def _of_rows(tensor: Tensor, rows: slice) -> Tensor:
    return tensor if len(tensor) == 1 else tensor[rows]


def _part_of_call(call: Observed, rows: slice, keys: Index, inputs: Index) -> Observed:
    own = Observed(call.queries[rows, :, inputs], call.scoring)
    if call.keys is not None and call.values is not None:
        own = own._replace(keys=call.keys[rows, :, keys], values=call.values[rows, :, keys])
    all_rows = call.mask_rows
    if all_rows is None:
        return own
    own_queries = torch.arange(call.queries.shape[2], device=call.queries.device)[inputs]

    def mask_rows(queries: Tensor) -> Tensor:
        return _of_rows(all_rows(own_queries[queries]), rows)[..., keys]

    return own._replace(mask_rows=mask_rows)
