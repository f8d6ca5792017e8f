"""A user's code for presses, `hf` and padding. `make lint` checks its types, and nothing runs it."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module

import infer_ops as ops


@dataclass
class ValueNormPress(ops.ScorerPress):
    def score(
        self,
        module: Module,
        hidden_states: Tensor,
        keys: Tensor,
        values: Tensor,
        attentions: Any,
        kwargs: dict[str, Any],
    ) -> Tensor:
        return values.norm(dim=-1)


def compress_prompt(model: Module, ids: Tensor) -> float:
    press = ops.BlockPress(ops.SnapKVPress(compression_ratio=0.5, window_size=32), block_size=256)
    with press(model):
        model(ids)
    with ops.DecodingPress(ValueNormPress(), target_size=1024)(model):
        model(ids)
    return press.compression_ratio


def attention_implementation() -> str:
    return ops.hf.register()


def generate_under_a_budget(model: Any, ids: Tensor) -> Tensor:
    cache = ops.hf.CompressedCache(model.config, budget=512, press=ops.KnormPress(), adaptive=True)
    model.generate(ids, past_key_values=cache, custom_generate=ops.hf.generate)
    return cache.kept_positions(0)


def offloaded_bytes(model: Any) -> int:
    cache = ops.hf.OffloadedCache(model.config, budget=2**30)
    return cache.device_bytes + cache.host_bytes


def draw(ids: Tensor, logits: Tensor) -> Tensor:
    processor = ops.hf.SamplingProcessor(temperature=0.7, top_k=50)
    return processor(ids, logits)


def padding_round_trip(hidden: Tensor, mask: Tensor) -> torch.Size:
    packed: ops.Unpadded = ops.unpad(hidden, mask=mask)
    return ops.pad(packed.tokens, mask=mask).shape


def fastdeploy_padding(ids: Tensor, lengths: Tensor) -> Tensor:
    tokens, _offsets, _batch_ids, _cu_seqlens_q, _cu_seqlens_k = ops.get_padding_offset(ids, lengths, 100)
    return tokens
