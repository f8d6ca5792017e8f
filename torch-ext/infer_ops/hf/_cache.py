"""What our transformers caches have in common."""

import warnings
from abc import abstractmethod
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from transformers.cache_utils import Cache, CacheLayerMixin, DynamicCache, DynamicLayer, DynamicSlidingWindowLayer

from ._stored import NAME


class StoringCache(Cache):
    """transformers' own layers, with `make()` in place of each that has full attention. Sliding ones are small.

    Our layers change their tensors in inference mode, which alone may write to those made both in and outside it.
    """

    def __init__(self, config: Any, make: Callable[[], Any]) -> None:
        name = type(self).__name__
        if not hasattr(config, "get_text_config"):
            raise TypeError(f"config must be a model's configuration (model.config), got {type(config).__name__}")
        if config.is_encoder_decoder:
            raise NotImplementedError(f"{name} serves decoder-only models, and {config.model_type} has an encoder")
        self.config = config = config.get_text_config(decoder=True)
        layers = DynamicCache(config=config).layers
        if others := [type(x).__name__ for x in layers if type(x) not in (DynamicLayer, DynamicSlidingWindowLayer)]:
            raise NotImplementedError(
                f"{name} serves full and sliding-window attention, and {config.model_type} needs a {others[0]}"
            )
        if not any(_is_full(layer, config) for layer in layers):
            warnings.warn(f"no layer of {config.model_type} has full attention, so {name} saves nothing", stacklevel=3)
        super().__init__(layers=[make() if _is_full(layer, config) else layer for layer in layers])

    def update(self, key_states: Tensor, value_states: Tensor, layer_idx: int, *args: Any, **kwargs: Any) -> Any:
        name, attention = type(self).__name__, self.config._attn_implementation
        if attention != NAME:
            raise ValueError(f"{name} needs attn_implementation=ops.hf.register(), got {attention!r} in its config")
        if torch.compiler.is_compiling():
            raise NotImplementedError(f"{name} changes size as it runs, so torch.compile cannot trace it")
        # Under autocast, rotary embedding leaves the keys in fp32.
        return self.layers[layer_idx].update(key_states.to(value_states.dtype), value_states, *args, **kwargs)

    def reset(self) -> None:
        """Sliding layers are made anew, since transformers 5.17 only fills them with zeros."""
        for index, fresh in enumerate(DynamicCache(config=self.config).layers):
            if isinstance(self.layers[index], DynamicSlidingWindowLayer):
                self.layers[index] = fresh
            else:
                self.layers[index].reset()


class StoringLayer(CacheLayerMixin):
    """Its length is the tokens that it has seen, whichever of them it holds, so that later ones get their positions."""

    is_sliding, supports_early_init = False, False
    tokens = 0

    def get_seq_length(self) -> int:
        return self.tokens

    def get_mask_sizes(self, query_length: int) -> tuple[int, int]:
        return self.tokens + query_length, 0

    def get_max_length(self) -> int:
        return -1

    @abstractmethod
    def batch_select_indices(self, indices: Tensor) -> None: ...

    def reorder_cache(self, beam_idx: Tensor) -> None:
        self.batch_select_indices(beam_idx)


def _is_full(layer: Any, config: Any) -> bool:
    """Some models declare a window that their longest context does not fill."""
    longest = getattr(config, "max_position_embeddings", None)
    return not layer.is_sliding or (longest is not None and layer.sliding_window >= longest)
