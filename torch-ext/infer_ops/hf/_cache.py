"""What `OffloadedCache` and `CompressedCache` have in common: they show a `BatchStore` to transformers as a cache."""

import copy
import functools
import operator
import os
import warnings
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from transformers.cache_utils import Cache, CacheLayerMixin

from .._engine.stores.base import LayerSpec, Scoring
from .._engine.stores.batch import BatchLayer, BatchStore, Pass
from .._engine.stores.visibility import Visibility
from .._engine.stores.window import WindowLayer
from .._kv.formats import KVFormat
from .._models import private
from .._models.layer_kinds import Kind, most_query_heads, require_kinds, require_single_runs, text_config, window_sizes
from .._models.view import ALLOWED_KINDS
from .._runtime import checks as check
from . import _files
from ._stored import NAME, Stored

ADVICE = "Leave it out, so that transformers makes the model's usual cache"
KINDS_IN_ANY_LOOP = Kind.FULL, Kind.WINDOW, Kind.CHUNKED
KINDS_WITH_KV = *KINDS_IN_ANY_LOOP, Kind.HYBRID


def check_config(config: Any) -> Any:
    """Returns the text model's."""
    if not hasattr(config, "get_text_config"):
        raise TypeError(f"config must be a model's configuration (model.config), got {type(config).__name__}")
    return text_config(config)


def require_attention_interface(config: Any, cache_name: str) -> None:
    text = text_config(config)
    if private.has_own_attention(text) or not most_query_heads(text):
        raise NotImplementedError(
            f"{cache_name} cannot serve {config.model_type}, which does not attend through transformers' attention "
            f"interface. {ADVICE}"
        )


class BatchCache(Cache):
    """Its length is the tokens that it has seen, whichever of them it holds, so that later ones get their positions."""

    def __init__(
        self, config: Any, make_full_layer: Callable[[], BatchLayer], spare_tokens: int, kv_format: KVFormat
    ) -> None:
        """Sliding-window layers are small. They stay on the device, with `spare_tokens` from before their window."""
        name = type(self).__name__
        self.config = check_config(config)
        self._format = kv_format
        self._kinds = require_kinds(config, ALLOWED_KINDS, name, ADVICE)
        require_single_runs(config, name, ADVICE)
        require_attention_interface(config, name)
        self._layer_numbers = [index for index, kind in enumerate(self._kinds) if kind in KINDS_WITH_KV]
        windows = [window for index, window in enumerate(window_sizes(config)) if index in self._layer_numbers]
        if not windows:
            raise NotImplementedError(
                f"{name} cannot serve {config.model_type}, which has no layer that attends. {ADVICE}"
            )
        if None not in windows:
            message = f"no layer of {self.config.model_type} has full attention, so {name} saves nothing"
            warnings.warn(message, stacklevel=3)
        layers = [make_full_layer() if window is None else WindowLayer(window, spare_tokens) for window in windows]
        self._store = BatchStore(layers)
        self._weights: str | None = None  # that filled it, if `hf.generate` did. See `snapshot.weights_digest`
        self._next_layer = 0
        super().__init__(layers=[LayerOfStore(self._store, index) for index in range(len(layers))])

    def __deepcopy__(self, memo: dict[int, Any]) -> "BatchCache":
        """The copy shares the config, which stays the model's own."""
        self._store.settle()
        memo[id(self.config)] = self.config
        twin: Any = object.__new__(type(self))
        vars(twin).update(copy.deepcopy(vars(self), memo))
        return twin

    @property
    def kv_format(self) -> str | None:
        return self._format.name

    @property
    def device_bytes(self) -> int:
        """Of the keys and values that are stored on the model's device, sliding-window layers apart."""
        self._store.settle()
        return sum(layer.device_bytes for layer in self._store.layers if layer.window is None)

    def get_seq_length(self, layer_idx: int = 0) -> int:
        return self._store.tokens

    def get_mask_sizes(self, query_length: int, layer_idx: int) -> tuple[int, int]:
        self._require_plain_layers()
        return self.layers[layer_idx].get_mask_sizes(query_length)

    def has_previous_state(self, *_: Any, **__: Any) -> bool:
        self._require_plain_layers()
        return False

    def update(self, key_states: Tensor, value_states: Tensor, layer_idx: int, *args: Any, **kwargs: Any) -> Any:
        """The tokens are stored as they are attended to, and count once the last layer has done so."""
        if layer_idx == 0 or self._next_layer == 0:  # once in a pass
            self._check_loop()
        # Under autocast, rotary embedding leaves the keys in fp32.
        k = check.as_dtype(key_states.transpose(1, 2), value_states.dtype)
        stored = Stored(functools.partial(self._attend, layer_idx, k, value_states.transpose(1, 2)))
        return stored, stored

    def reset(self) -> None:
        """Empties the cache."""
        self._store.commit(0)
        self._store.text = None
        self._weights = None

    def crop(self, tokens_to_remove: int) -> None:
        """As in transformers: a negative count removes that many tokens."""
        removed = -check.integer("tokens_to_remove", operator.index(tokens_to_remove), maximum=0)
        left = max(self._store.tokens - removed, 0)
        if removed and left and self._store.states:
            raise NotImplementedError(
                "recurrent layers cannot give tokens back. Keep a copy.deepcopy of the cache to go back to, or reset it"
            )
        if removed and 0 < left < self._store.shortest:
            raise NotImplementedError(
                f"the sliding-window layers of this cache can give back {self._store.tokens - self._store.shortest} "
                f"tokens, not {removed}. Keep a copy.deepcopy of the cache to go back to, or reset it"
            )
        if removed:
            self._store.commit(left)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes the cache to one safetensors file, for `hf.load_cache`. The file appears whole or not at all."""
        settings = self._settings()
        settings |= {"kv_format": self.kv_format, "tokens": self._store.tokens, "weights": self._weights}
        _files.write(path, type(self), self.config, settings, self._store.export())

    def reorder_cache(self, beam_idx: Tensor) -> None:
        self._store.select_rows(beam_idx)

    def batch_select_indices(self, indices: Tensor) -> None:
        self._store.select_rows(indices)

    def batch_repeat_interleave(self, repeats: int) -> None:
        self._store.settle()
        template = self._store.layers[0].template
        if template is not None:
            self._store.select_rows(torch.arange(len(template), device="cpu").repeat_interleave(repeats))

    def _settings(self) -> dict[str, Any]:
        """The arguments that make such a cache, as JSON values."""
        raise NotImplementedError

    def _drop_if_stale(self, weights: str, layers: list[LayerSpec]) -> None:
        """`hf.generate` is given the whole text, so it can read that again with the model as it is now."""
        self._store.settle()
        held_dtypes = [layer.template.dtype for layer in self._store.layers if layer.template is not None]
        dtypes = [layer.dtype for layer in layers if layer.source is None]
        if self._store.tokens and (self._weights not in (None, weights) or held_dtypes != dtypes):
            name = type(self).__name__
            message = f"this {name} was filled with other weights, adapters or another dtype, so it starts empty"
            warnings.warn(message, stacklevel=2)
            self.reset()
        self._weights = weights

    def _check_loop(self) -> None:
        name = type(self).__name__
        self._require_plain_layers()
        attention = private.attention_name(self.config)
        if attention != NAME:
            raise ValueError(f"{name} needs attn_implementation=ops.hf.register(), got {attention!r} in its config")
        if torch.compiler.is_compiling():
            raise NotImplementedError(f"{name} changes size as it runs, so torch.compile cannot trace it")

    def _require_plain_layers(self) -> None:
        for kind in self._kinds:
            if kind not in KINDS_IN_ANY_LOOP:
                raise NotImplementedError(
                    f"in transformers' own loop, {type(self).__name__} cannot serve {self.config.model_type}, which "
                    f"has {kind.value}. Pass custom_generate=ops.hf.generate"
                )

    def _attend(
        self,
        index: int,
        k: Tensor,
        v: Tensor,
        module: Any,
        q: Tensor,
        visibility: Visibility,
        scoring: Scoring,
        arguments: dict[str, Any],
    ) -> Tensor:
        store = self._store
        is_packed = visibility.cu_seqlens is not None or arguments.get("cu_seq_lens_q") is not None
        if is_packed or (visibility.kv_lens is not None and not visibility.causal):
            raise NotImplementedError(
                f"{type(self).__name__} takes neither packed sequences nor padded bidirectional attention"
            )
        if index == 0:
            self._check_pass(module, q.shape[1], visibility, arguments.get("position_ids"))
            store.move_to(k.device)
            store.text = None
            self._weights = None
        elif index != self._next_layer:
            raise NotImplementedError(
                f"this model's layer {index} attends when layer {self._next_layer} should, and the cache needs each "
                "layer to attend once, in order. Use transformers' DynamicCache"
            )
        out = store.attend(index, Pass(q, k, v, store.tokens, visibility, scoring, module))
        self._next_layer = (index + 1) % len(store.layers)
        if index == len(store.layers) - 1:
            store.commit(store.tokens + q.shape[1])
        return out

    def _check_pass(self, module: Any, tokens: int, visibility: Visibility, positions: Tensor | None) -> None:
        name = type(self).__name__
        config = getattr(module, "config", self.config)
        if config is not self.config and len(window_sizes(config)) != len(self.layers):
            raise ValueError(
                f"this {name} was made for {len(self.layers)} layers, and the model has {len(window_sizes(config))}: "
                "make it from this model's config"
            )
        held = self._store.tokens
        is_short = visibility.mask_width is not None and visibility.mask_width < held + tokens
        is_unpadded = visibility.mask_width is None and visibility.mask is None
        if held and tokens > 1 and is_unpadded and positions is not None:
            is_short = int(positions.max()) + 1 < held + tokens
        if is_short:
            raise ValueError(
                f"the {name} holds {held} tokens, so attention_mask and position_ids must reach {held + tokens} with "
                f"these {tokens}. Pass only the tokens that follow those, or reset the cache"
            )


class LayerOfStore(CacheLayerMixin):
    """Answers transformers' questions about one layer. The cache does all the rest."""

    supports_early_init = False

    def __init__(self, store: BatchStore, index: int) -> None:
        super().__init__()
        self._store = store
        self._index = index
        self.sliding_window = store.layers[index].window
        self.is_sliding = self.sliding_window is not None
        self.is_croppable = store.layers[index].shortest == 0

    def get_seq_length(self) -> int:
        return self._store.tokens

    def get_mask_sizes(self, query_length: int) -> tuple[int, int]:
        first = self._store.first_key(self._index)
        return self._store.tokens + query_length - first, first

    def get_max_length(self) -> int:
        return self.sliding_window or -1

    def lazy_initialization(self, *_: Any) -> None:
        """The store does that as it meets the first tokens."""

    def update(self, *_: Any, **__: Any) -> Any:
        raise NotImplementedError("the layers of this cache are filled through the cache's own `update`")
