"""KVzip: the press that scores a prompt by having the model repeat it."""

import contextvars
import copy
import math
from collections.abc import Iterator
from dataclasses import KW_ONLY, dataclass, field
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module

from .._models.attention_call import model_type, plain_weights
from .._runtime import checks as check
from . import _queries, _scoring, _texts
from ._base import BasePress, Budgets, ReadRows
from ._critical import output_norms
from ._layers import Inputs
from ._observed import ROW
from ._scene import Kept, Scene, best_of_all_heads
from ._scoring import Needs
from ._targets import cache_keyword, find_targets

# The requests are those of the KVzip paper.
FIRST_REQUEST = "\n\nRepeat the previous context exactly."
LATER_REQUEST = "\n\nRepeat the part of the previous context exactly, starting with"
CUE_TOKENS = 8  # from the end of the previous chunk
SCORED_QUERIES = 128  # at a time


@dataclass
class KVzipPress(BasePress):
    """Keeps the tokens that draw most attention while the model repeats the prompt, `chunk_size` tokens at a time.

    All heads of all layers share one budget, or with `layerwise` the heads of each layer. The first `n_sink` tokens
    stay. `kvzip_plus_normalization` weighs attention by its effect on the hidden state. The default `tokenizer` is
    loaded by the model's name.
    """

    compression_ratio: float = 0.0
    layerwise: bool = False
    n_sink: int = 4
    kvzip_plus_normalization: bool = False
    chunk_size: int = 2048
    _: KW_ONLY
    tokenizer: Any = field(default=None, repr=False, compare=False)

    def __post_init__(self) -> None:
        _scoring.ratio_of(self)
        self.layerwise = check.flag("layerwise", self.layerwise)
        self.n_sink = check.integer("n_sink", self.n_sink, minimum=0)
        self.kvzip_plus_normalization = check.flag("kvzip_plus_normalization", self.kvzip_plus_normalization)
        self.chunk_size = check.integer("chunk_size", self.chunk_size, minimum=1)

    @property
    def _needs(self) -> Needs:
        return Needs.HEADS

    @property
    def _budgets(self) -> Budgets:
        return Budgets.BY_HEAD

    def _keep(self, scene: Scene) -> Kept:
        if _scoring.ratio_of(self):
            raise NotImplementedError("KVzipPress runs the whole model, so it cannot compress a layer by itself")
        return Kept.of(scene)

    def _for_prompt(self, model: Module, read_rows: ReadRows) -> BasePress:
        if not _scoring.ratio_of(self):
            return self
        rows = read_rows()
        if rows is None:
            raise NotImplementedError("KVzipPress repeats the prompt, so it needs input_ids, and text alone")
        tokenizer = _tokenizer_of(model) if self.tokenizer is None else self.tokenizer
        outside_any_block = contextvars.Context()
        return Chosen([self._choose(outside_any_block.run(self._rehearse, model, tokenizer, ids)) for ids in rows])

    @torch.no_grad()
    def _rehearse(self, model: Module, tokenizer: Any, ids: Tensor) -> dict[int, Tensor]:
        """Each layer's scores `[1, Hkv, n]`."""
        from transformers import DynamicCache

        targets = find_targets(model)
        if len(ids) == 0 or not targets.attention:
            return {}
        decoder = targets.entries[-1]
        keyword = cache_keyword(decoder)
        cache = DynamicCache(config=decoder.config)
        scorer = Rehearsal(self)
        with scorer(model):
            decoder(input_ids=ids[None], use_cache=True, **{keyword: cache})
            for scorer.chunk, request in self._requests(tokenizer, ids):
                decoder(input_ids=request[None], use_cache=True, **{keyword: _twin(cache)})
        return scorer.scores

    def _requests(self, tokenizer: Any, ids: Tensor) -> Iterator[tuple[slice, Tensor]]:
        """Each chunk of the prompt, and the tokens that ask for it and give it. A chat's opening is not repeated."""

        def encode(text: str) -> Tensor:
            return ids.new_tensor(tokenizer.encode(text, add_special_tokens=False))

        before, after = _texts.around_question(tokenizer, "", enable_thinking=False)
        opening = _common_start(ids, encode(before)) if tokenizer.chat_template else 0
        for first in range(opening, len(ids), self.chunk_size):
            chunk = slice(first, min(first + self.chunk_size, len(ids)))
            cue = ids[max(first - min(CUE_TOKENS, self.chunk_size), opening) : first]
            request = encode(FIRST_REQUEST if first == opening else LATER_REQUEST)
            yield chunk, torch.cat([request, cue, encode(after), ids[chunk]])

    def _choose(self, scores: dict[int, Tensor]) -> dict[int, Tensor]:
        groups = [[layer] for layer in scores]  # each shares a budget
        if groups and not self.layerwise:
            groups = [list(scores)]
        masks: dict[int, Tensor] = {}
        for layers in groups:
            joined = torch.cat([scores[layer].to(scores[layers[0]].device) for layer in layers], 1)
            joined[..., : self.n_sink] = math.inf
            chosen = best_of_all_heads(joined, joined.numel() - int(joined.numel() * self.compression_ratio))
            masks |= dict(zip(layers, chosen.split([scores[layer].shape[1] for layer in layers], 1), strict=True))
        return masks


@dataclass
class Rehearsal(BasePress):
    """Scores a chunk of the prompt by the largest weight that its repetition gives each token."""

    press: KVzipPress
    chunk: slice = field(default_factory=lambda: slice(0))
    scores: dict[int, Tensor] = field(default_factory=dict)

    def _after_attention(self, module: Any, layer: Any, inputs: Inputs, is_prompt: bool, block: int) -> None:
        if is_prompt:
            self.scores[module.layer_idx] = layer.keys.new_zeros(layer.keys.shape[:3], dtype=torch.float32)
            return
        call = _queries.attention_call(module, inputs.hidden_states, layer.keys, inputs.kwargs)
        keys = call.attended_keys(layer.keys)
        tokens = call.queries.shape[2]
        sinks = min(self.press.n_sink, self.chunk.start)
        seen = torch.cat([keys[:, :, :sinks], keys[:, :, self.chunk], keys[:, :, -tokens:]], 2)
        earlier = seen.shape[2] - tokens

        peaks = torch.zeros((), device=keys.device)
        for first in range(0, tokens, SCORED_QUERIES):
            own = slice(first, first + SCORED_QUERIES)
            queries = call.queries[:, :, own]
            end = earlier + first + queries.shape[2]
            bias = _queries.causal_bias(queries.shape[2], end, keys.device)
            weights = plain_weights(queries, seen[:, :, :end], call.scoring, bias)[..., sinks:earlier]
            if self.press.kvzip_plus_normalization:
                weights = weights / inputs.hidden_states[:, None, own].float().norm(dim=3, keepdim=True)
            peaks = torch.maximum(peaks, weights.amax(2))
        peaks = peaks.unflatten(1, (keys.shape[1], -1))
        if self.press.kvzip_plus_normalization:
            peaks *= output_norms(module, call.attended_values(layer.values)[:, :, self.chunk], 2)
        self.scores[module.layer_idx][..., self.chunk] = _queries.for_cached_heads(peaks.amax(2), keys, layer.keys)
        layer.keys = layer.keys[:, :, :0].clone()  # this is the twin's own copy of the prompt, so it is freed
        layer.values = layer.values[:, :, :0].clone()


@dataclass
class Chosen(BasePress):
    masks: list[dict[int, Tensor]]  # [1, Hkv, n] for each row and layer

    @property
    def _budgets(self) -> Budgets:
        return Budgets.BY_HEAD

    def _keep(self, scene: Scene) -> Kept:
        """A model whose rotation changes with the length may read the prompt again, with new tokens after it."""
        mask = self.masks[scene.kwargs[ROW]][scene.module.layer_idx].to(scene.keys.device)
        if mask.shape[1] not in (1, scene.keys.shape[1]):
            raise NotImplementedError(
                f"KVzipPress cannot tell which cached head each of {model_type(scene.module)}'s attention heads reads. "
                "Use `with press(model):`"
            )
        return Kept.of(scene, torch.nn.functional.pad(mask, (0, scene.tokens - mask.shape[2]), value=True))


def _common_start(ids: Tensor, others: Tensor) -> int:
    """The number of first tokens that the two share."""
    length = min(len(ids), len(others))
    return int((ids[:length] == others[:length]).cumprod(0).sum())


def _twin(cache: Any) -> Any:
    """A copy that shares the keys and values, which a `DynamicCache` replaces and never overwrites."""
    shared = [getattr(layer, name, None) for layer in cache.layers for name in ("keys", "values")]
    return copy.deepcopy(cache, {id(tensor): tensor for tensor in shared})


def _tokenizer_of(model: Any) -> Any:
    from transformers import AutoTokenizer

    if not model.config.name_or_path:
        raise ValueError("KVzipPress needs a tokenizer, and this model has no name to load one by: pass tokenizer=")
    return AutoTokenizer.from_pretrained(model.config.name_or_path)
