"""Observes the call that a layer makes to its attention function, whichever function that is."""

import contextlib
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import Module

from .._models import private
from .._models.attention_call import Scoring, model_type, read_scoring

# What a press may find among its `kwargs`, beside the layer's own.
KEYWORD = "attention_call"  # the observed call
ROW = "row_of_batch"
PLACES = "places_of_keys"  # those of `Kept`, once another press has worked on the keys
HEADS = "heads_of_layer"  # the first KV head that is shown, and how many the layer has


class Observed(NamedTuple):
    """The tensors are `[B, heads, tokens, dim]`."""

    queries: Tensor
    scoring: Scoring
    # Only where the model computes them from what it caches, as MLA does. Otherwise attention read the cache itself.
    keys: Tensor | None = None
    values: Tensor | None = None
    # From the indices of some queries to their rows of the additive mask. None where the call had no such mask.
    mask_rows: Callable[[Tensor], Tensor] | None = None

    def attended_keys(self, cached: Tensor) -> Tensor:
        return cached if self.keys is None else self.keys

    def attended_values(self, cached: Tensor) -> Tensor:
        return cached if self.values is None else self.values


Listener = Callable[[Module, Observed], Tensor | None]  # it may attend itself, and give the result `[B, T, H, Dv]`

_listener: ContextVar[Listener | None] = ContextVar("infer_ops_attention_listener", default=None)


class _Reached(Exception):
    """Ends a layer's forward pass at its attention call."""


@contextlib.contextmanager
def listening(listener: Listener) -> Iterator[None]:
    """The listener hears of the attention calls of this thread alone."""
    token = _listener.set(listener)
    try:
        with _WRAPPER.installed():
            yield
    finally:
        _listener.reset(token)


def observe(module: Module, hidden_states: Tensor, kwargs: dict[str, Any]) -> Observed:
    """Runs a layer's attention module on other inputs, without a cache, as far as its attention call."""
    seen = []

    def stop(_: Module, observed: Observed) -> None:
        seen.append(observed)
        raise _Reached

    dropped = KEYWORD, ROW, PLACES, HEADS, "query_states", "hidden_states", "cache", "past_key_values", "layer_past"
    arguments = {name: value for name, value in kwargs.items() if name not in dropped}
    arguments["attention_mask"] = None
    if private.uses_attention_interface(type(module)):
        with listening(stop), contextlib.suppress(_Reached):
            module.forward(hidden_states, **arguments)
    if not seen:
        raise NotImplementedError(
            f"this press needs a layer's queries, and {type(module).__name__} does not pass them through transformers' "
            "attention interface. Use a press that scores keys alone, such as KeyDiffPress"
        )
    return seen[0]


def _with_listener(attend: private.AttentionFunction) -> private.AttentionFunction:
    listener = _listener.get()
    if listener is None:
        return attend

    def attend_and_tell(module: Module, query: Tensor, key: Tensor, value: Tensor, *args: Any, **kwargs: Any) -> Any:
        if hasattr(module, "layer_idx"):
            arguments = kwargs | {"dropout": 0.0}
            mask = args[0] if args else arguments.pop("attention_mask", None)
            scoring = read_scoring(module, query, arguments, "a press", "Run it without one")
            out = listener(module, Observed(query, scoring, key, value, _rows_of(mask)))
            if out is not None:
                return out, None
            if isinstance(mask, Tensor) and mask.dim() == 4 and mask.shape[3] > key.shape[2]:
                raise NotImplementedError(
                    f"a press cannot serve {model_type(module)}, which has a mask of its own that still covers the "
                    "removed tokens. Run it without one"
                )
        return attend(module, query, key, value, *args, **kwargs)

    return attend_and_tell


def _rows_of(mask: Any) -> Callable[[Tensor], Tensor] | None:
    """A mask that is not a 4-D tensor says only what is padding, and that attention is causal."""
    visibility = getattr(mask, "visibility", None)  # that of `hf.register`
    if visibility is not None and mask.drawn is None:
        mask = None if visibility.causal else visibility.without_ranges(mask.shape[3]).mask
    if not isinstance(mask, Tensor) or mask.dim() != 4:
        return None

    def rows(queries: Tensor) -> Tensor:
        chosen = mask[:, :, queries.clamp_max(mask.shape[2] - 1)]
        if chosen.dtype == torch.bool:
            return torch.where(chosen, 0.0, -torch.inf)
        is_visible = chosen > torch.finfo(chosen.dtype).min / 2
        return torch.where(is_visible, chosen.float(), -torch.inf)

    return rows


_WRAPPER = private.AttentionWrapper(_with_listener)
