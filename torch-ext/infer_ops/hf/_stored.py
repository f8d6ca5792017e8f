"""What our caches hand to a model in place of keys and values, and what they need from its configuration."""

from collections.abc import Callable
from typing import Any, NoReturn

import torch
from torch import Tensor

from ._masks import Visibility

NAME = "infer_ops"


class Stored:
    """Passes from `cache.update` through the model's layer to our attention function, which calls `attend`.

    `attend(module, q, seen, scale=, softcap=, sinks=)` takes and returns `[B, T, H, D]`.
    """

    def __init__(self, attend: Callable[..., Tensor]) -> None:
        self.attend = attend

    def __getattr__(self, name: str) -> NoReturn:
        if name.startswith("__"):
            raise AttributeError(name)
        _refuse(name)

    def __getitem__(self, index: Any) -> NoReturn:
        _refuse("indexing")

    @classmethod
    def __torch_function__(cls, function: Any, *_: Any, **__: Any) -> NoReturn:
        _refuse(function.__name__)


def _refuse(use: str) -> NoReturn:
    raise NotImplementedError(
        f"this model uses its cached keys or values outside attention ({use}), which infer-ops' caches do not allow"
    )


def decoder_config(config: Any, cache: str) -> Any:
    if not hasattr(config, "get_text_config"):
        raise TypeError(f"config must be a model's configuration (model.config), got {type(config).__name__}")
    if config.is_encoder_decoder:
        raise NotImplementedError(f"{cache} serves decoder-only models, and {config.model_type} has an encoder")
    return config.get_text_config(decoder=True)


def replace_full_layers(config: Any, cache: str, make: Callable[[], Any]) -> list[Any]:
    """transformers' own cache layers, with `make()` for each that has full attention. Sliding ones are small."""
    from transformers import DynamicCache
    from transformers.cache_utils import DynamicLayer, DynamicSlidingWindowLayer

    layers = DynamicCache(config=config).layers
    if others := [type(x).__name__ for x in layers if type(x) not in (DynamicLayer, DynamicSlidingWindowLayer)]:
        raise NotImplementedError(
            f"{cache} serves full and sliding-window attention, and {config.model_type} needs a {others[0]}"
        )
    return [make() if type(layer) is DynamicLayer else layer for layer in layers]


def check_call(config: Any, cache: str) -> None:
    if config._attn_implementation != NAME:
        raise ValueError(
            f"{cache} needs attn_implementation=ops.hf.register(), got {config._attn_implementation!r} in its config"
        )
    if torch.compiler.is_compiling():
        raise NotImplementedError(f"{cache} changes size as it runs, so torch.compile cannot trace it")


def check_visibility(seen: Visibility, cache: str) -> None:
    if seen.cu_seqlens is not None or (seen.kv_lens is not None and not seen.causal):
        raise NotImplementedError(f"{cache} takes neither packed sequences nor padded bidirectional attention")
