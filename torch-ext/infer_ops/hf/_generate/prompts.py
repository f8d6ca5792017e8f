"""Checks the tensors of a call, and turns them into the prompt that the model would really read."""

from array import array
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from ..._engine.media import Media
from ..._engine.padded import PaddedPrompt
from ..._engine.request import NO_TOKEN, Request
from ..._models import private
from ..._models.errors import NeedsTransformersLoop, refuse
from ..._models.layer_kinds import is_recurrent
from ..._runtime import checks as check
from . import salts

READ = "attention_mask", "position_ids", "inputs_embeds"
IGNORED = "use_cache", "logits_to_keep", "num_logits_to_keep", "is_first_iteration", "next_sequence_length"
TYPE_IDS = "token_type_ids", "mm_token_type_ids", "moe_mm_token_type_ids"  # all zero for text
CACHE_NAMES = "cache", "past_key_values", "cache_params"


class Prompt(NamedTuple):
    padded: PaddedPrompt
    media: list[Media] | None  # for each row


# Takes the model's arguments for the text, those for the media, and which tokens are not padding.
ReadMedia = Callable[[dict[str, Any], dict[str, Any], np.ndarray], list[Media]]


def read_prompt(
    model: Any, prepare: Any, input_ids: Tensor, arguments: dict[str, Any], read_media: ReadMedia
) -> Prompt:
    """`arguments` are those for the model, less the cache. `prepare` is its `prepare_inputs_for_generation`."""
    check.tensor("input_ids", input_ids, (*check.INDICES, torch.int16, torch.uint8), dims=(2,))
    media = _media_arguments(model, arguments)
    embeds = arguments.get("inputs_embeds")
    if embeds is not None:
        check.tensor("inputs_embeds", embeds, check.FLOATS, dims=(3,))
    else:
        check_token_ids(model, "input_ids", input_ids.cpu().numpy(), has_media=bool(media))
    mask = arguments.get("attention_mask")
    if mask is not None:
        _check_mask_shape(list(mask.shape), input_ids, arguments)

    inputs = {"input_ids": input_ids, **{name: arguments.get(name) for name in READ}}
    if (name := private.foreign_override(model)) is not None:
        raise NeedsTransformersLoop(f"a model whose {name} has been replaced")
    is_wrapped = getattr(private.unwrapped(prepare), "__self__", None) is not model
    if media or is_wrapped or private.overrides_preparation(model):
        inputs = _prepared(model, prepare, inputs, media)
    padded = _padded(input_ids, inputs, model.device)
    return _with_media(model, padded, inputs, read_media) if media else Prompt(padded, None)


def check_token_ids(model: Any, name: str, tokens: np.ndarray, has_media: bool = False) -> None:
    """An id outside the table would end in a device-side assertion, after which the GPU cannot be used."""
    if has_media:  # the ids that stand for them may lie outside it
        placeholders = [getattr(model.config, f"{kind}_token_id", None) for kind in ("image", "video", "audio")]
        tokens = tokens[~np.isin(tokens, [each for each in placeholders if each is not None])]
    size = getattr(model.get_input_embeddings(), "num_embeddings", None)
    if size is not None and tokens.size and not 0 <= tokens.min() <= tokens.max() < size:
        wrong = tokens.min() if tokens.min() < 0 else tokens.max()
        raise ValueError(f"{name} must hold token ids from 0 to {size - 1}, got {wrong}")


def to_requests(prompt: Prompt, **fields: Any) -> list[Request]:
    """One for each row, without its padding."""
    padded, media = prompt
    requests = []
    for row, real in enumerate(padded.real):
        tokens = padded.tokens[row, real]
        request = Request(array("q", tokens.tobytes()), media=media[row] if media else None, **fields)
        positions = padded.positions[..., row, real]
        if (positions != np.arange(len(tokens))).any():
            request.prompt_positions = positions
        salt = padded.keys[row, real] ^ tokens
        if salt.any():
            request.prompt_salt = salt
        if padded.embeds is not None:
            request.embeds = padded.embeds[row] if real.all() else padded.embeds[row, torch.from_numpy(real)]
        requests.append(request)
    return requests


def count_padding(requests: list[Request], real: np.ndarray) -> None:
    """For a model whose results depend on each token's column in the padded batch."""
    for request, first_column in zip(requests, real.argmax(1).tolist(), strict=True):
        request.first_column = first_column
        if request.prompt_salt is None:
            request.prompt_salt = np.zeros(request.prompt_length, np.int64)
        request.prompt_salt[:1] ^= salts.mix(np.array([first_column << 32]))


def _media_arguments(model: Any, arguments: dict[str, Any]) -> dict[str, Any]:
    """All but the text, unless that is only type ids that mark nothing. Refuses what a model of text cannot take."""
    others = {name: value for name, value in arguments.items() if name not in (*READ, *IGNORED)}
    others = {name: value for name, value in others.items() if not _is_empty(value)}
    for name in others:
        if not model.config.sub_configs or name.startswith("output_") or name == "labels":
            refuse(name)
    if not _reads_zero_types(model) and all(name in TYPE_IDS and not value.any() for name, value in others.items()):
        return {}
    return others


def _with_media(model: Any, padded: PaddedPrompt, inputs: dict[str, Any], read_media: ReadMedia) -> Prompt:
    text = {name: inputs.get(name) for name in ("input_ids", "inputs_embeds", "position_ids")}
    text["attention_mask"] = torch.from_numpy(padded.real).to(model.device, torch.int64)
    media = {name: value for name, value in inputs.items() if name not in (*text, *IGNORED) and value is not None}
    rows = read_media(text, media, padded.real)

    size = model.get_input_embeddings().num_embeddings
    tokens = np.where(padded.tokens < size, padded.tokens, NO_TOKEN)
    keys = padded.keys.copy()
    for row, (own, real) in enumerate(zip(rows, padded.real, strict=True)):
        keys[row, real] = salts.join_blocks(keys[row, real] ^ salts.of_media(own, real.sum()), own)
    return Prompt(padded._replace(tokens=tokens, keys=keys), rows)


def _is_empty(value: Any) -> bool:
    if isinstance(value, dict):
        return all(part is None for part in value.values())
    return value is None or value is False


def _reads_zero_types(model: Any) -> bool:
    """PaliGemma attends both ways within type 0. Other models only mark their images."""
    return bool(model.config.model_type == "paligemma")


def check_mask_width(width: int | None, input_ids: Tensor, arguments: dict[str, Any]) -> None:
    """For a mask that is known only by its width."""
    if width is not None:
        _check_mask_shape([len(input_ids), width], input_ids, arguments)


def _check_mask_shape(shape: list[int], input_ids: Tensor, arguments: dict[str, Any]) -> None:
    embeds = arguments.get("inputs_embeds")
    expected = list((input_ids if embeds is None else embeds).shape[:2])
    if shape != expected:
        raise ValueError(f"attention_mask must have the shape of the prompt, {expected}; got {shape}")


def _prepared(model: Any, prepare: Any, inputs: dict[str, Any], media: dict[str, Any]) -> dict[str, Any]:
    """What transformers or PEFT makes of the prompt for the first forward pass, such as a tuned prompt before it."""
    given = {name: value.to(model.device) for name, value in inputs.items() if value is not None}
    given |= {name: value.to(model.device) if isinstance(value, Tensor) else value for name, value in media.items()}
    prepared = dict(prepare(given.pop("input_ids"), **given, use_cache=True, is_first_iteration=True))
    for name, value in prepared.items():
        if name in CACHE_NAMES and value is not None:
            raise NeedsTransformersLoop("a prompt that starts in a cache, as with prefix tuning")
        if name not in (*inputs, *IGNORED) and not media and not _is_empty(value):
            raise NeedsTransformersLoop(f"a model whose prepare_inputs_for_generation adds {name}")

    counts_itself = prepared.get("position_ids") is None and not is_recurrent(model.config)
    if counts_itself and media:
        raise NeedsTransformersLoop("inputs other than text, on a model that numbers its positions itself")
    if counts_itself:
        mask = prepared.get("attention_mask")
        if mask is not None and not getattr(model.config.get_text_config(), "rope_parameters", None) and not mask.all():
            raise NeedsTransformersLoop("a padded batch without position_ids, on a model without rotary embedding")
        if mask is not None:
            prepared["position_ids"] = torch.arange(mask.shape[1], device=model.device)[None]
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
    keys = tokens ^ salts.of_positions(positions, real)
    if embeds is not None:
        keys ^= salts.of_vectors(embeds.flatten(0, 1)).reshape(keys.shape)
    return PaddedPrompt(tokens, real, positions, keys, embeds)


def _positions(position_ids: Tensor, real: np.ndarray) -> np.ndarray:
    """`[B, T]`, or `[axes, B, T]` where they differ between axes, as those of an image do."""
    if position_ids.is_floating_point() and torch.equal(position_ids, position_ids.round()):
        position_ids = position_ids.long()  # Qwen3-Omni counts them in floats
    elif position_ids.is_floating_point() and position_ids.dim() == 3:
        raise NeedsTransformersLoop("positions that are not whole numbers, as some models give the frames of a video")
    given = check.tensor("position_ids", position_ids, check.INDICES, dims=(2, 3)).cpu().numpy().astype(np.int64)
    if given.shape[-1] != real.shape[1] or given.shape[-2] not in (1, len(real)):
        raise ValueError(f"position_ids must have the shape of the prompt, {list(real.shape)}; got {list(given.shape)}")
    axes = np.where(real, given.reshape(-1, *given.shape[-2:]), 0)
    if axes.min() < 0:
        raise ValueError(f"position_ids must not be negative, got {axes.min()}")
    return axes[0] if (axes == axes[0]).all() else axes
