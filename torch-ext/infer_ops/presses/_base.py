"""What every press has, and the press that keeps the tokens with the best scores."""

from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module

from .._runtime import checks as check
from ..compress import compress_kv
from ._hooks import hooked
from ._layers import Inputs, compress_layer

Kwargs = dict[str, Any]


@dataclass
class BasePress:
    """A subclass is a dataclass that defines `compress`, and keeps equally many tokens in each layer."""

    def __call__(self, model: Module) -> AbstractContextManager[None]:
        """Inside the block, the model compresses each layer's cache after that layer has read a first prompt."""
        return hooked(self, model)

    def post_init_from_model(self, model: Module) -> None:
        """Called as a block begins."""

    def compress(
        self, module: Module, hidden_states: Tensor, keys: Tensor, values: Tensor, attentions: Any, kwargs: Kwargs
    ) -> tuple[Tensor, Tensor]:
        """The keys and values `[B, Hkv, n, D]` to keep, in position order."""
        raise NotImplementedError(f"{type(self).__name__} must define compress")

    def _after_attention(self, module: Module, layer: Any, inputs: Inputs, is_prompt: bool, block: int) -> None:
        """`block` tells one `with` block from another."""
        if is_prompt:
            compress_layer(self.compress, module, layer, inputs)


@dataclass
class ScorerPress(BasePress):
    """Removes the share `compression_ratio` of each head's tokens. A subclass is a dataclass that defines `score`."""

    compression_ratio: float = 0.0

    def __post_init__(self) -> None:
        self._ratio()

    def score(
        self, module: Module, hidden_states: Tensor, keys: Tensor, values: Tensor, attentions: Any, kwargs: Kwargs
    ) -> Tensor:
        """`[B, Hkv, n]`, higher for tokens that are worth more.

        Args:
            module: the layer's attention.
            hidden_states: `[B, n, hidden]`, its input.
            keys: `[B, Hkv, n, D]`, after rotary embedding.
            values: `[B, Hkv, n, Dv]`.
            attentions: `[B, H, n, n]` under eager attention, else None.
            kwargs: the keywords that the attention was called with. `query_states` is added: the `[B, H, n, D]`
                queries that the layer really attended with.
        """
        raise NotImplementedError(f"{type(self).__name__} must define score")

    def compress(
        self, module: Module, hidden_states: Tensor, keys: Tensor, values: Tensor, attentions: Any, kwargs: Kwargs
    ) -> tuple[Tensor, Tensor]:
        kept = self._kept(keys.shape[2])
        if kept == keys.shape[2]:
            return keys, values
        scores = self._scores(module, hidden_states, keys, values, attentions, kwargs)
        result = compress_kv(keys.transpose(1, 2), values.transpose(1, 2), scores, kept)
        return result.k.transpose(1, 2).contiguous(), result.v.transpose(1, 2).contiguous()

    @property
    def recent_queries(self) -> int:
        """How many of the latest queries `score` reads from `kwargs["query_states"]` in `hf.CompressedCache`."""
        return 0

    def _ratio(self) -> float:
        ratio = check.number("compression_ratio", self.compression_ratio)
        if not 0 <= ratio < 1:
            raise ValueError(f"compression_ratio must be at least 0 and below 1, got {self.compression_ratio}")
        return ratio

    def _kept(self, tokens: int) -> int:
        share = int(tokens * (1 - self._ratio()))
        return min(max(share, 1), tokens)

    def _scores(self, module: Module, hidden_states: Any, keys: Tensor, *rest: Any) -> Tensor:
        scores = self.score(module, hidden_states, keys, *rest)
        name = f"the result of {type(self).__name__}.score"
        check.tensor(name, scores, (*check.FLOATS, torch.float64, *check.INDICES, torch.bool), keys.device)
        check.shape(name, scores, keys.shape[:3], "[batch, KV heads, tokens]")
        return scores.float()
