"""Keeps one engine for each model between calls: its view, its graphs and a few pages.

A call takes the engine out and puts it back, so no lock is held. A call that finds it taken builds another.
"""

import contextlib
import weakref
from collections.abc import Iterator
from typing import Any

import torch
from torch.nn import Module

from ..._engine.drafters import Drafter
from ..._engine.request import Request
from ..._engine.runner import Runner
from ..._engine.scheduler import PagedScheduler
from ..._engine.stores.hybrid import paged_store
from ..._engine.stores.paged import PagedStore
from ..._models import snapshot
from ..._models.media import MediaReader
from ..._models.view import ModelView, check_model
from .._paged import Origin, PagedCache
from .progress import compiling_shown

KEPT_BYTES = 2**30  # of pages

_idle: weakref.WeakKeyDictionary[Module, "Engine"] = weakref.WeakKeyDictionary()


class Engine:
    def __init__(self, model: Any, fuse: bool) -> None:
        self.fuse = fuse
        self.snapshot = snapshot.Snapshot(model)
        self.view = ModelView(model, fuse)
        self.runner = Runner(self.view, self.view.device)
        self._own_store = paged_store(self.view.spec.paged_layers, self.view.spec.mixers, self.view.device)
        self._settings: Any = None
        self._reader: MediaReader | None = None

    def reader(self, model: Any) -> MediaReader:
        if self._reader is None:
            self._reader = MediaReader(model, self.view.spec.context)
        return self._reader

    @contextlib.contextmanager
    def pages(self, model: Any, cache: PagedCache | None) -> Iterator[PagedStore]:
        """The cache's store, or else the engine's own, which shares pages only within the call."""
        if cache is None:
            self._own_store.pages.forget()
            yield self._own_store
            return
        if self._settings is None:
            self._settings = snapshot.settings_digest(model), self.view.hooks.identities
        origin = Origin(snapshot.weights_digest(model), self._settings)
        with cache._open(self.view.spec, self.view.device, origin) as store:
            yield store

    def scheduler(
        self, store: PagedStore, requests: list[Request], chunk: int, drafter: Drafter | None, captures: bool
    ) -> PagedScheduler:
        """A hook sees every prompt, and only its real tokens, so prefill is not captured where there are hooks."""
        pads_decode = captures and self.runner.can_capture
        return PagedScheduler(store, requests, chunk, drafter, pads_decode, pads_decode and not self.view.hooks.exist)

    def trim(self) -> None:
        if self._own_store.device_bytes > KEPT_BYTES:
            self._own_store.pages.clear()


def check_model_if_new(model: Any) -> None:
    """So that a model that cannot be served is named as the cause, and not some option that its config brings."""
    if model not in _idle:
        check_model(model, model.device)


@contextlib.contextmanager
def engine_of(model: Any, fuse: bool) -> Iterator[Engine]:
    """An engine that meets an exception is dropped. So is one with hooks, since a graph would freeze their state."""
    engine = _idle.pop(model, None)
    if engine is not None and (engine.fuse != fuse or not engine.snapshot.matches(model)):
        engine = None  # frees its memory first
    engine = engine or Engine(model, fuse)
    yield engine
    engine.trim()
    if not engine.view.hooks.exist:
        _idle[model] = engine


@contextlib.contextmanager
def running_on(device: torch.device) -> Iterator[None]:
    """Buffers outlive a call, so they are never inference tensors. No work is left running at the end."""
    with torch.inference_mode(False), torch.no_grad(), compiling_shown():
        if device.type != "cuda":
            yield
            return
        with torch.cuda.device(device):
            try:
                yield
            finally:
                torch.cuda.current_stream().synchronize()


def base_model(model: Any, name: str = "model") -> Any:
    """The transformers model inside a PEFT or `torch.compile` wrapper."""
    from transformers import PreTrainedModel

    modules = model.modules() if isinstance(model, Module) else ()
    for module in modules:
        if isinstance(module, PreTrainedModel) and module.can_generate():
            return module
    raise TypeError(f"{name} must be a transformers model that can generate, got {type(model).__name__}")


def release(model: Any) -> None:
    """Frees the graphs and the pages that are kept for a model between calls. They also go when the model does."""
    _idle.pop(base_model(model), None)
