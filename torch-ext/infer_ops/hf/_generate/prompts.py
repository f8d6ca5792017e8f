"""Checks the tensors of a call, and turns them into the prompt that the model would really read."""

from array import array
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..._engine.lockstep import PaddedPrompt
from ..._engine.request import NO_TOKEN, Request
from ..._models import private
from ..._models.errors import NeedsTransformersLoop, refuse
from ..._models.layer_kinds import is_recurrent
from ..._runtime import checks as check

READ = "attention_mask", "position_ids", "inputs_embeds"
IGNORED = "use_cache", "logits_to_keep", "num_logits_to_keep", "is_first_iteration", "next_sequence_length"
TYPE_IDS = "token_type_ids", "mm_token_type_ids", "moe_mm_token_type_ids"  # all zero for text
CACHE_NAMES = "cache", "past_key_values", "cache_params"


def read_prompt(model: Any, prepare: Any, input_ids: Tensor, arguments: dict[str, Any]) -> PaddedPrompt:
    """`arguments` are those for the model, less the cache. `prepare` is its `prepare_inputs_for_generation`."""
    check.tensor("input_ids", input_ids, (*check.INDICES, torch.int16, torch.uint8), dims=(2,))
    _refuse_unknown(model, arguments)
    embeds = arguments.get("inputs_embeds")
    if embeds is not None:
        check.tensor("inputs_embeds", embeds, check.FLOATS, dims=(3,))
    else:
        check_token_ids(model, "input_ids", input_ids.cpu().numpy())
    mask = arguments.get("attention_mask")
    if mask is not None:
        _check_mask_shape(list(mask.shape), input_ids, arguments)

    inputs = {"input_ids": input_ids, **{name: arguments.get(name) for name in READ}}
    if (name := private.foreign_override(model)) is not None:
        raise NeedsTransformersLoop(f"a model whose {name} has been replaced")
    if private.overrides_preparation(model) or getattr(private.unwrapped(prepare), "__self__", None) is not model:
        inputs = _prepared(model, prepare, inputs)
    return _padded(input_ids, inputs, model.device)


def check_token_ids(model: Any, name: str, tokens: np.ndarray) -> None:
    """An id outside the table would end in a device-side assertion, after which the GPU cannot be used."""
    size = getattr(model.get_input_embeddings(), "num_embeddings", None)
    if size is not None and tokens.size and not 0 <= tokens.min() <= tokens.max() < size:
        wrong = tokens.min() if tokens.min() < 0 else tokens.max()
        raise ValueError(f"{name} must hold token ids from 0 to {size - 1}, got {wrong}")


def to_requests(prompt: PaddedPrompt, **fields: Any) -> list[Request]:
    """One for each row, without its padding."""
    requests = []
    for row, real in enumerate(prompt.real):
        tokens = prompt.tokens[row, real]
        request = Request(array("q", tokens.tobytes()), **fields)
        positions = prompt.positions[row, real]
        if (positions != np.arange(len(positions))).any():
            request.prompt_positions = positions
        salt = prompt.keys[row, real] ^ tokens
        if salt.any():
            request.prompt_salt = salt
        if prompt.embeds is not None:
            request.embeds = prompt.embeds[row] if real.all() else prompt.embeds[row, torch.from_numpy(real)]
        requests.append(request)
    return requests


def _refuse_unknown(model: Any, arguments: dict[str, Any]) -> None:
    for name, value in arguments.items():
        if name in READ or name in IGNORED or _is_empty(value):
            continue
        if name in TYPE_IDS and not _reads_zero_types(model) and not value.any():
            continue
        refuse(name)


def _is_empty(value: Any) -> bool:
    if isinstance(value, dict):
        return all(part is None for part in value.values())
    return value is None or value is False


def _reads_zero_types(model: Any) -> bool:
    """GPT-2 adds an embedding for type 0, and PaliGemma attends both ways within it. Others only mark images."""
    return not model.config.sub_configs or model.config.model_type == "paligemma"


def check_mask_width(width: int | None, input_ids: Tensor, arguments: dict[str, Any]) -> None:
    """For a mask that is known only by its width."""
    if width is not None:
        _check_mask_shape([len(input_ids), width], input_ids, arguments)


def _check_mask_shape(shape: list[int], input_ids: Tensor, arguments: dict[str, Any]) -> None:
    embeds = arguments.get("inputs_embeds")
    expected = list((input_ids if embeds is None else embeds).shape[:2])
    if shape != expected:
        raise ValueError(f"attention_mask must have the shape of the prompt, {expected}; got {shape}")


def _prepared(model: Any, prepare: Any, inputs: dict[str, Any]) -> dict[str, Any]:
    """What transformers or PEFT makes of the prompt for the first forward pass, such as a tuned prompt before it."""
    given = {name: value.to(model.device) for name, value in inputs.items() if value is not None}
    prepared = dict(prepare(given.pop("input_ids"), **given, use_cache=True, is_first_iteration=True))
    for name, value in prepared.items():
        if name in CACHE_NAMES and value is not None:
            raise NeedsTransformersLoop("a prompt that starts in a cache, as with prefix tuning")
        if name not in (*inputs, *IGNORED) and not _is_empty(value):
            raise NeedsTransformersLoop(f"a model whose prepare_inputs_for_generation adds {name}")

    if prepared.get("position_ids") is None and not is_recurrent(
        model.config
    ):  # the model would then choose them itself
        mask = prepared.get("attention_mask")
        if mask is not None and not getattr(model.config.get_text_config(), "rope_parameters", None) and not mask.all():
            raise NeedsTransformersLoop("a padded batch without position_ids, on a model without rotary embedding")
        if mask is not None:
            prepared["position_ids"] = torch.arange(mask.shape[1], device="cpu")[None]
    return prepared


def _padded(input_ids: Tensor, inputs: dict[str, Any], device: torch.device) -> PaddedPrompt:
    embeds = inputs.get("inputs_embeds")
    if embeds is None:
        tokens = inputs["input_ids"].cpu().numpy().astype(np.int64)
    else:  # the ids that are known still count for penalties and drafts
        embeds = embeds.detach().to(device)
        tokens = np.full(embeds.shape[:2], NO_TOKEN, np.int64)
        known = min(input_ids.shape[1], tokens.shape[1])
        tokens[:, tokens.shape[1] - known :] = input_ids[:, input_ids.shape[1] - known :].cpu().numpy()

    mask = inputs.get("attention_mask")
    real = np.ones(tokens.shape, bool) if mask is None else (mask != 0).cpu().numpy()
    lengths = real.sum(1).tolist()
    if not lengths or 0 in lengths:
        which = f"row {lengths.index(0)} has none" if lengths else "it has no rows"
        raise ValueError(f"input_ids needs a token in each row that attention_mask does not hide, but {which}")

    counted = (real.cumsum(1) - 1).clip(min=0)
    positions = counted if inputs.get("position_ids") is None else _positions(inputs["position_ids"], real)
    keys = tokens ^ _mix(np.where(real, positions - counted, 0))
    if embeds is not None:
        keys ^= _hashes(embeds)
    return PaddedPrompt(tokens, real, positions, keys, embeds)


def _positions(position_ids: Tensor, real: np.ndarray) -> np.ndarray:
    """Models with several axes of positions give text the same one on each."""
    if position_ids.is_floating_point() and torch.equal(position_ids, position_ids.round()):
        position_ids = position_ids.long()  # Qwen3-Omni counts them in floats
    given = check.tensor("position_ids", position_ids, check.INDICES, dims=(2, 3)).cpu().numpy().astype(np.int64)
    if given.shape[-1] != real.shape[1] or given.shape[-2] not in (1, len(real)):
        raise ValueError(f"position_ids must have the shape of the prompt, {list(real.shape)}; got {list(given.shape)}")
    axes = np.where(real, given.reshape(-1, *given.shape[-2:]), 0)
    if (axes != axes[0]).any():
        refuse("position_ids that differ between axes, as images have")
    if axes.min() < 0:
        raise ValueError(f"position_ids must not be negative, got {axes.min()}")
    return axes[0]


def _mix(values: np.ndarray) -> np.ndarray:
    """Spreads each value over all 64 bits, and keeps 0."""
    return (values.astype(np.uint64) * np.uint64(0x9E3779B97F4A7C15)).view(np.int64)


def _hashes(embeds: Tensor) -> np.ndarray:
    """Of the bits of each token's embedding."""
    places = _mix(np.arange(1, embeds.shape[2] + 1)).view(np.uint64)
    factors = torch.from_numpy(_mix(places ^ (places >> np.uint64(31))) | 1).to(embeds.device)
    words = check.as_words(embeds.contiguous()).flatten(0, 1)
    sums = [(part.long() * factors).sum(1) for part in words.split(4096)]
    return torch.cat(sums).view(embeds.shape[:2]).cpu().numpy()
