"""The decoding loop."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers.generation import GenerateDecoderOnlyOutput

from . import drafters, inputs
from .batch import Batch
from .cached import CachedModel
from .graph import Replayer
from .paged import PagedModel
from .settings import read, refuse
from .transcript import Transcript

FIRST_ROOM = 1024  # new tokens for each row. The room doubles when it runs out, which takes a new graph


class Stats(NamedTuple):
    steps: int  # forward passes of the model after the prompt
    replays: int  # those of them that were replays of a CUDA graph
    drafted: int  # draft tokens that were put to the model, over all rows
    accepted: int  # those of them that were kept
    kv_bytes: int  # of keys and values on the model's device at the end, the assistant's included


@dataclass
class Output(GenerateDecoderOnlyOutput):
    stats: Stats | None = None


@torch.no_grad()
def generate(
    model: Any,
    input_ids: Tensor,
    logits_processor: list[Any],
    stopping_criteria: list[Any],
    generation_config: Any,
    *,
    streamer: Any = None,
    assistant_model: Any = None,
    tokenizer: Any = None,
    synced_gpus: bool = False,
    **model_kwargs: Any,
) -> Tensor | Output:
    """Decodes over a paged cache, with each step a CUDA graph. Pass it to `model.generate` as `custom_generate`.

    transformers fills in the arguments, and has already used `tokenizer` for the stop strings.

    Returns:
        The prompts and their new tokens. With `return_dict_in_generate=True`, transformers' record of them, with
        `stats` added: `steps`, `replays`, `drafted`, `accepted` and `kv_bytes`.
    """
    if synced_gpus:
        refuse("synced_gpus")
    device = model.device
    for each in (model,) if assistant_model is None else (model, assistant_model):
        inputs.check_model(each, device)
    settings = read(generation_config, logits_processor, stopping_criteria, input_ids.shape[1], assistant_model)
    cache = inputs.take_cache(model_kwargs)
    prompt = inputs.read_prompt(input_ids, model_kwargs, device)

    batch, last = Batch(prompt, settings), max(prompt.lengths) + settings.max_new - 2
    transcript = Transcript(input_ids, settings, streamer, batch.done)
    target: PagedModel | CachedModel
    if cache:
        target = CachedModel(model, prompt, last, cache, settings.drafts, transcript.sequences)
    else:
        target = PagedModel(model, prompt, last)
    models: list[PagedModel | CachedModel] = [target]
    draft: Callable[[], Tensor] | None = None
    if assistant_model is not None:
        models.append(assistant := PagedModel(assistant_model, prompt, last))
        draft = functools.partial(drafters.ask, assistant, batch, settings.drafts)
    elif settings.drafts:
        draft = functools.partial(drafters.look_up, batch, settings.drafts, settings.ngram)

    def make_room(room: int) -> Replayer:
        """For steps of rows that have up to `room` new tokens."""
        for holder in batch, *models:
            holder.reserve(min(room, settings.max_new) + settings.drafts + 1)
        may_capture = not cache and not generation_config.disable_compile
        return Replayer(functools.partial(step, target, batch, draft), device, may_capture)

    room, steps, replays = FIRST_ROOM, 0, 0
    advance = make_room(room)
    logits, *_ = (each.prefill(settings.chunk) for each in models)
    transcript.extend(batch.start(logits))
    while not transcript.is_finished:
        if transcript.furthest > room:
            advance = make_room(room := max(2 * room, transcript.furthest))
        transcript.extend(advance())
        steps, replays = steps + 1, replays + (advance.graph is not None)

    if streamer is not None:
        streamer.end()
    if not generation_config.return_dict_in_generate:
        return transcript.sequences()
    stats = Stats(steps, replays, int(batch.drafted), int(batch.accepted), sum(each.kv_bytes for each in models))
    return Output(**{"sequences": transcript.sequences()} | cache, stats=stats)


def step(target: PagedModel | CachedModel, batch: Batch, draft: Callable[[], Tensor] | None) -> Tensor:
    """Extends every row, and returns the new tokens, padded with -1. The cache holds all of a row but its last."""
    last = batch.span(-1, 1)
    tokens = batch.tokens.gather(1, last)
    if draft is None:
        return batch.append(batch.draw(target.step(tokens, last)[:, 0]))
    drafts = draft()
    tokens = torch.cat([tokens, drafts.clamp_min(0)], 1)
    return batch.accept(target.step(tokens, batch.span(-1, tokens.shape[1])), drafts, target.in_lockstep)
