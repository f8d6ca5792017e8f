"""Checks the models and the tensors of a call."""

from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers.cache_utils import DynamicCache, DynamicLayer, DynamicSlidingWindowLayer

from .. import CompressedCache, OffloadedCache
from .settings import refuse


class Prompt(NamedTuple):
    ids: Tensor  # [B, width], on the model's device
    mask: Tensor  # False for padding
    lengths: list[int]  # each row's real tokens


def check_model(model: Any, device: torch.device) -> None:
    config, kind = model.config.get_text_config(decoder=True), model.config.model_type
    if model.config.is_encoder_decoder or not getattr(config, "is_causal", True):
        refuse(f"models that are not causal decoders ({kind})")
    if getattr(config, "attention_chunk_size", None):
        refuse(f"chunked attention ({kind})")
    for layer in DynamicCache(config=config).layers:
        if type(layer) not in (DynamicLayer, DynamicSlidingWindowLayer):
            refuse(f"layers whose state is not keys and values of their own ({kind} needs a {type(layer).__name__})")
    if len(devices := {str(device), *(str(weight.device) for weight in model.parameters())}) > 1:
        refuse(f"weights on more than one device ({', '.join(sorted(devices))})")


def take_cache(arguments: dict[str, Any]) -> dict[str, Any]:
    """The caller's cache, if any, under the keyword that this release of transformers has for it."""
    caches = {name: arguments.pop(name, None) for name in ("cache", "past_key_values")}
    for name, cache in caches.items():
        if isinstance(cache, OffloadedCache | CompressedCache):
            return {name: cache}
        if getattr(cache, "_is_user_defined", False):  # any other is the empty one that transformers makes
            refuse(f"a {type(cache).__name__} as {name}: pass hf.OffloadedCache, hf.CompressedCache or none")
    return {}


def read_prompt(input_ids: Tensor, arguments: dict[str, Any], device: torch.device) -> Prompt:
    """`arguments` are those for the model, less the cache."""
    for name, value in arguments.items():
        is_empty = value is None or (isinstance(value, dict) and all(part is None for part in value.values()))
        if not is_empty and name not in ("attention_mask", "position_ids", "use_cache", "logits_to_keep"):
            refuse(name)
    ids, mask = input_ids.to(device, torch.int64), arguments.get("attention_mask")
    mask = torch.ones_like(ids, dtype=torch.bool) if mask is None else mask.to(device) != 0
    if mask.shape != ids.shape:
        raise ValueError(f"attention_mask must have the shape of input_ids, {list(ids.shape)}; got {list(mask.shape)}")
    lengths = mask.sum(1).tolist()
    if not lengths or 0 in lengths:
        which = f"row {lengths.index(0)} has none" if lengths else "it has no rows"
        raise ValueError(f"input_ids needs a token in each row that attention_mask does not hide, but {which}")
    if (positions := arguments.get("position_ids")) is not None:
        fits = positions.dim() == 2 and positions.shape[1] == ids.shape[1]
        if not fits or ((positions.to(device) != mask.cumsum(1) - 1) & mask).any():
            refuse("position_ids that do not count each row's real tokens in input_ids from 0")
    return Prompt(ids, mask, lengths)
