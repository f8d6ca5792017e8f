"""Opens a saved cache."""

import os
from typing import Any

import torch

from .. import presses
from ..presses._saved import rebuild
from . import _files
from ._cache import check_config
from ._compressed import CompressedCache
from ._offloaded import OffloadedCache
from ._paged import Origin, PagedCache

CPU = torch.device("cpu")


def load_cache(path: str | os.PathLike[str], config: Any, *, press: Any = None) -> Any:
    """Returns the `PagedCache`, `OffloadedCache` or `CompressedCache` that `save` wrote, with the same settings.

    It stays on the CPU until a model uses it, and then moves to that model's device.

    Args:
        path: the file.
        config: the model's configuration, which must have the shape that the cache was saved from.
        press: for a `CompressedCache` whose press is a class of your own, which a file cannot hold.
    """
    kind, settings, tensors = _files.read(path, check_config(config))
    if press is not None and kind != "CompressedCache":
        raise ValueError(f"press is for a CompressedCache, and {path} holds a {kind}")
    if kind == "PagedCache":
        paged = PagedCache(config, budget=settings["budget"], kv_format=settings.get("kv_format"))
        if tensors:
            paged._store = paged._rebuilt([_files.read_layer(layer) for layer in settings["layers"]], CPU, tensors)
            paged._origin = Origin(settings["weights"], None)
        return paged

    tokens = settings.pop("tokens")
    weights = settings.pop("weights", None)
    cache: OffloadedCache | CompressedCache
    if kind == "OffloadedCache":
        cache = OffloadedCache(config, **settings)
    else:
        saved_press = settings.pop("press")
        if press is None:
            press = rebuild(saved_press, {name: getattr(presses, name) for name in presses.__all__}, path)
        cache = CompressedCache(config, press=press, **settings)
    cache._store.restore(tensors, tokens, CPU)
    cache._weights = weights
    return cache
