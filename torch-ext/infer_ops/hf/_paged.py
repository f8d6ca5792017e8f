"""GPU pages that outlive a call, so that a later prompt re-uses what an earlier one has computed."""

import contextlib
import os
import threading
import warnings
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple, NoReturn

import torch
from torch import Tensor
from transformers.cache_utils import Cache

from .._engine.stores.base import LayerSpec, MixerSpec
from .._engine.stores.hybrid import paged_store
from .._engine.stores.paged import PagedStore
from .._engine.stores.snapshots import saved_mixers
from .._kv import formats
from .._models.layer_kinds import is_recurrent, require_kinds
from .._models.view import ALLOWED_KINDS, ModelSpec
from .._runtime import checks as check
from . import _files
from ._cache import check_config, require_attention_interface


class Origin(NamedTuple):
    """What computed some pages. They serve only a model of which both are the same."""

    weights: str  # see `snapshot.weights_digest`
    settings: Any  # None after loading, since these are known only within one process


class PagedCache(Cache):
    """For `hf.generate` and `hf.generate_many`, which re-use the longest prefix of each prompt that it holds.

    Always pass whole prompts. The cache empties itself when the model's weights, modules, hooks or adapters change.

    Args:
        config: the model's configuration.
        budget: bytes of GPU memory. Past it, the least recently used pages go. Default: as much as is free.
        kv_format: how keys and values are stored: None for the model's dtype, "fp8" or "int4".
    """

    def __init__(self, config: Any, *, budget: int | None = None, kv_format: str | None = None) -> None:
        self.config = check_config(config)
        require_kinds(config, ALLOWED_KINDS, "PagedCache", "Use transformers' DynamicCache")
        if not is_recurrent(config):
            require_attention_interface(config, "PagedCache")
        self.budget = None if budget is None else check.integer("budget", budget, minimum=0)
        self._format = formats.named(kv_format)
        self._store: PagedStore | None = None
        self._origin: Origin | None = None
        self._is_torn = False  # a call ended in an exception, so the pools must be counted again
        self._lock = threading.Lock()
        self._holder: int | None = None  # the thread that has the lock
        super().__init__(layers=[])

    def __deepcopy__(self, memo: dict[int, Any]) -> "PagedCache":
        twin = PagedCache(self.config, budget=self.budget, kv_format=self.kv_format)
        with self._exclusive():
            twin._origin = self._origin
            if self._store is not None:
                twin._store = twin._rebuilt(self._store.layers, self._store.pages.device, self._export())
        return twin

    def __repr__(self) -> str:
        fields = f"budget={self.budget}, kv_format={self.kv_format!r}, device_bytes={self.device_bytes}"
        return f"{type(self).__name__}({fields})"

    def __bool__(self) -> bool:
        return True

    @property
    def kv_format(self) -> str | None:
        return self._format.name

    @property
    def device_bytes(self) -> int:
        """Of its pages and its slots of recurrent state, whether they are in use or not."""
        return 0 if self._store is None else self._store.device_bytes

    def reset(self) -> None:
        """Empties the cache, and frees its memory."""
        with self._exclusive():
            self._store = None

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes the cache to one safetensors file, for `hf.load_cache`. The file appears whole or not at all."""
        with self._exclusive():
            settings: dict[str, Any] = {"budget": self.budget, "kv_format": self.kv_format}
            if self._store is not None and self._origin is not None:
                settings["weights"] = self._origin.weights
                settings["layers"] = [_files.describe_layer(layer) for layer in self._store.layers]
            _files.write(path, type(self), self.config, settings, self._export())

    def update(self, *args: Any, **kwargs: Any) -> NoReturn:
        """transformers' own loop cannot use this cache."""
        raise NotImplementedError("PagedCache works only with custom_generate=ops.hf.generate, and hf.generate_many")

    @contextlib.contextmanager
    def _open(self, spec: ModelSpec, device: torch.device, origin: Origin) -> Iterator[PagedStore]:
        """The store, for one call."""
        with self._exclusive():
            self._drop_if_stale(spec, origin)
            if self._store is None:
                self._store = self._rebuilt(spec.paged_layers, device, {}, spec.mixers)
            elif self._store.pages.device != device:
                self._store = self._rebuilt(self._store.layers, device, self._export())
            self._store.mixers = spec.mixers
            self._origin = origin
            self._is_torn = True
            yield self._store
            self._is_torn = False
            self._shrink_to_budget()

    @contextlib.contextmanager
    def _exclusive(self) -> Iterator[None]:
        if self._lock.locked() and self._holder == threading.get_ident():  # it would wait for itself
            raise RuntimeError(
                "this PagedCache is in use until generate returns, so a streamer, a criterion or a hook cannot save, "
                "copy, reset or use it"
            )
        with self._lock:
            try:
                self._holder = threading.get_ident()
                if self._is_torn and self._store is not None:
                    self._store.pages.recount()
                self._is_torn = False
                yield
            finally:
                self._holder = None

    def _drop_if_stale(self, spec: ModelSpec, origin: Origin) -> None:
        """A file of version 1 has whole keys and values for latent attention, and goes on with those."""
        if self._store is None or self._origin is None:
            return
        is_loaded = self._origin.settings is None
        is_same = self._origin.weights == origin.weights and (is_loaded or self._origin.settings == origin.settings)
        if (
            is_same
            and self._store.layers in (spec.paged_layers, spec.layers)
            and _shapes(self._store.mixers) == _shapes(spec.mixers)
        ):
            return
        if is_loaded:
            message = "this PagedCache was saved from other weights, adapters or another dtype, so it starts empty"
            warnings.warn(message, stacklevel=2)
        self._store = None

    def _shrink_to_budget(self) -> None:
        """One request alone may need more than the budget, for as long as it runs."""
        store = self._store
        if store is not None and self.budget is not None and store.device_bytes > self.budget:
            tensors = store.export(self.budget)
            self._store = None
            store.pages.clear()
            self._store = self._rebuilt(store.layers, store.pages.device, tensors)

    def _export(self) -> dict[str, Tensor]:
        return {} if self._store is None else self._store.export()

    def _rebuilt(
        self,
        layers: list[LayerSpec],
        device: torch.device,
        tensors: dict[str, Tensor],
        mixers: Sequence[MixerSpec] = (),
    ) -> PagedStore:
        """Of the `tensors` that a store has exported, or else an empty one with these `mixers`."""
        mixers = saved_mixers(tensors) or list(mixers)
        with torch.inference_mode(False):
            store = paged_store(layers, mixers, device, lasting=True, budget=self.budget, kv_format=self._format)
            if tensors:
                store.restore(tensors)
        return store


def _shapes(mixers: Sequence[MixerSpec]) -> list[Any]:
    return [[(state.shape, state.dtype) for state in mixer.states] for mixer in mixers]
