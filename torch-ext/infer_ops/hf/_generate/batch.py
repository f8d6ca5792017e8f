"""`hf.generate`: the decoding function that `model.generate` calls with a padded batch."""

import contextlib
import functools
import warnings
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..._engine.lockstep import LockstepScheduler
from ..._engine.loop import Loop
from ..._engine.media import Media
from ..._engine.padded import PaddedPrompt, PaddedText
from ..._engine.request import Request
from ..._engine.sampler import Sampler
from ..._engine.scheduler import Scheduler
from ..._models import private, snapshot
from ..._models.errors import NeedsTransformersLoop, refuse
from ..._models.view import ModelSpec
from ..._runtime import checks as check
from ...presses._hooks import is_pressed
from .._cache import BatchCache
from .._compressed import CompressedCache
from .._paged import PagedCache
from . import prompts, settings
from .columns import ColumnSampler
from .engines import Engine, check_model_if_new, engine_of, running_on
from .output import Output, Stats
from .pressing import pressing
from .settings import Settings
from .speculation import drafter_for
from .transcript import Transcript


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
    fuse: bool = True,
    **model_kwargs: Any,
) -> Tensor | Output:
    """Decodes over a paged cache, with each step a CUDA graph. Pass it to `model.generate` as `custom_generate`.

    transformers fills in the arguments, and has already used `tokenizer` for the stop strings. With `fuse=False`,
    every module of the model runs as it is, and none is replaced by the ops of `fused`.

    Returns:
        The prompts and their new tokens. With `return_dict_in_generate=True`, transformers' record of them, with
        `stats` added: `steps`, `replays`, `drafted`, `accepted`, `kv_bytes` and `fused`.
    """
    if synced_gpus:
        refuse("synced_gpus")
    if not is_pressed(model):
        check_model_if_new(model)
    assistant = model_kwargs.pop("draft_model", assistant_model)
    model_kwargs |= model_kwargs.pop("hidden_arguments", {})
    _check_assistant_tokenizer(tokenizer, model_kwargs.pop("assistant_tokenizer", None))
    chosen = settings.read(generation_config, logits_processor, stopping_criteria, input_ids.shape[1], assistant)
    call = Call(model, input_ids, generation_config, chosen, streamer, model_kwargs)
    try:
        with running_on(model.device):
            output = call.run(check.flag("fuse", fuse))
    except NeedsTransformersLoop as error:
        if not call.can_hand_over:
            raise
        warnings.warn(f"hf.generate runs transformers' own, slower loop for {error.cause}", stacklevel=2)
        arguments = logits_processor, stopping_criteria, generation_config
        result = private.run_transformers_loop(model, input_ids, *arguments, streamer=streamer, **model_kwargs)
        if isinstance(result, Tensor):
            return result
        steps = result.sequences.shape[1] - input_ids.shape[1] - 1
        return Output(**result).with_stats(Stats(steps, replays=0, drafted=0, accepted=0, kv_bytes=0))

    if streamer is not None:
        streamer.end()
    return output if generation_config.return_dict_in_generate else output.sequences


def is_filled_batch_cache(value: Any) -> bool:
    """Seeing one, transformers may prepare positions and images for only the tokens that follow those in it."""
    return isinstance(value, BatchCache) and value.get_seq_length() > 0


class Call:
    def __init__(
        self, model: Any, input_ids: Tensor, config: Any, chosen: Settings, streamer: Any, arguments: dict[str, Any]
    ) -> None:
        self.model = model
        self.input_ids = input_ids
        self.config = config
        self.settings = chosen
        self.streamer = streamer
        self.arguments = dict(arguments)
        self.cache_name, self.cache = _take_cache(self.arguments)
        self.transcript: Transcript | None = None

    @property
    def can_hand_over(self) -> bool:
        """Whether the caller has seen nothing yet, so that transformers' loop can start from the beginning."""
        if isinstance(self.cache, BatchCache | PagedCache):
            return False
        is_watched = self.streamer is not None or self.settings.criteria or self.settings.processors is not None
        return not (is_watched and self.transcript is not None and self.transcript.released)

    def run(self, fuse: bool) -> Output:
        model = self.model
        if is_pressed(model):
            raise NeedsTransformersLoop("a press around the call (hf.CompressedCache compresses inside this loop)")
        if self.cache is not None and not isinstance(self.cache, BatchCache | PagedCache):
            advice = "Pass hf.PagedCache, hf.OffloadedCache, hf.CompressedCache or none"
            refuse(f"a {type(self.cache).__name__} as {self.cache_name}", advice)

        with engine_of(model, fuse) as engine, contextlib.ExitStack() as stack:
            return self._run_on(engine, stack)

    def _run_on(self, engine: Engine, stack: contextlib.ExitStack) -> Output:
        chosen = self.settings
        prompts.check_mask_width(private.dropped_mask_width(self.config), self.input_ids, self.arguments)
        prepare = self.model.prepare_inputs_for_generation
        read_media = functools.partial(self._read_media, engine)
        prompt, media = prompts.read_prompt(self.model, prepare, self.input_ids, self.arguments, read_media)
        engine.view.batch_shape = len(prompt.tokens), prompt.width
        requests = self._requests(prompt, media, engine)
        self.transcript = transcript = Transcript(self.input_ids, requests, chosen, self.streamer)
        saves_memory = isinstance(self.cache, BatchCache)
        chunk = chosen.chunk or (settings.PREFILL_CHUNK if saves_memory else settings.default_chunk(self.model))
        captures = not self.config.disable_compile
        drafter, draft_store = stack.enter_context(
            drafter_for(chosen.speculation, engine, requests, chosen.early_stops, chunk, captures)
        )

        scheduler: Scheduler
        if isinstance(self.cache, BatchCache):
            spec = engine.view.spec
            self._check_batch_cache(self.cache, prompt, requests, spec)
            self.cache._drop_if_stale(snapshot.weights_digest(self.model), spec.layers)
            batch = self.cache._store
            batch.move_to(engine.view.device)
            text = PaddedText(prompt, requests, transcript.new_columns, chosen.pad)
            scheduler = LockstepScheduler(batch, text, spec.paged_layers, spec.mixers, chunk, drafter, captures)
            if isinstance(self.cache, CompressedCache):
                stack.enter_context(pressing(self.cache, self.model, engine, requests))
        else:
            _check_gaps(prompt, engine.view.spec)
            store = stack.enter_context(engine.pages(self.model, self.cache))
            scheduler = engine.scheduler(store, requests, chunk, drafter, captures)

        columns = None
        if chosen.processors is None:
            loop = Loop(engine.runner, scheduler, Sampler(chosen.early_stops), chosen.eos, transcript.advance)
        else:
            columns = ColumnSampler(transcript, self.config)
            loop = Loop(engine.runner, scheduler, columns, chosen.eos, columns.finish_column)
        loop.run()

        fields = {
            "sequences": transcript.sequences(),
            "scores": transcript.scores,
            "logits": None if columns is None else columns.logits,
        }
        if self.cache is not None:
            fields[self.cache_name] = self.cache
        kv_bytes = scheduler.store.needed_bytes + (draft_store.needed_bytes if draft_store else 0)
        stats = Stats(**vars(loop.counts), kv_bytes=kv_bytes)
        stats.fused = dict(engine.view.fused)
        return Output(**fields).with_stats(stats)

    def _read_media(self, engine: Engine, text: dict[str, Any], media: dict[str, Any], real: np.ndarray) -> list[Media]:
        adapters = set(self._adapter_names(len(real))) if engine.view.has_adapters else {None}
        if len(adapters) > 1:
            raise NeedsTransformersLoop("inputs other than text, with adapter_names that differ between rows")
        return engine.reader(self.model).read(text, media, real, adapters.pop())

    def _requests(self, prompt: PaddedPrompt, media: list[Media] | None, engine: Engine) -> list[Request]:
        chosen = self.settings
        requests = prompts.to_requests(
            prompts.Prompt(prompt, media),
            max_new_tokens=chosen.max_new,
            min_new_tokens=chosen.min_new,
            sampling=chosen.sampling,
            rope=engine.view.spec.rope,
        )
        if chosen.sampling.temperature:
            seeds = torch.randint(2**62, (len(requests),), device="cpu").tolist()
            for request, seed in zip(requests, seeds, strict=True):
                request.seed = seed
        furthest = int(prompt.positions.max())
        for request in requests:
            request.rope_lead = furthest + 1 - request.prompt_length
        if max(prompt.real.shape[1], furthest + 1) + chosen.max_new >= engine.view.spec.counts_padding_from:
            prompts.count_padding(requests, prompt.real)
        if engine.view.has_adapters:
            for request, name in zip(requests, self._adapter_names(len(requests)), strict=True):
                request.adapter = name
        return requests

    def _adapter_names(self, rows: int) -> list[str | None]:
        if private.has_offset_adapter(self.model):
            raise NeedsTransformersLoop("an adapter that starts at an offset in each row (aLoRA)")
        names = private.adapter_names(self.model)
        if names is None:
            return [None] * rows
        repeats = self.config.num_return_sequences or 1
        if len(names) not in (rows, rows // repeats):
            raise ValueError(f"adapter_names must have one name for each of {rows // repeats} rows, got {len(names)}")
        return [name for name in names for _ in range(rows // len(names))]

    def _check_batch_cache(
        self, cache: BatchCache, prompt: PaddedPrompt, requests: list[Request], spec: ModelSpec
    ) -> None:
        name = type(cache).__name__
        cache_windows = [layer.window for layer in cache._store.layers]
        model_windows = [layer.window for layer in spec.layers if layer.source is None]
        if cache.config is self.model.config.get_text_config(decoder=True) and cache_windows != model_windows:
            refuse(
                f"{name} with {self.model.config.model_type}, whose layers do not attend once each, as its config says"
            )
        if len(cache_windows) != len(model_windows):
            raise ValueError(
                f"this {name} was made for {len(cache_windows)} layers, and the model has {len(model_windows)}: "
                "make it from this model's config"
            )
        if cache_windows != model_windows:
            raise ValueError(f"this {name} was made for other sliding windows: make it from this model's config")
        positions = self.arguments.get("position_ids")
        if cache.get_seq_length() and positions is not None and positions.shape[:-2] == (1,):
            advice = "Pass ops.hf.generate itself as custom_generate, or a functools.partial of it"
            refuse(f"the positions that this model makes when it sees a filled {name}", advice)
        if not prompt.real[:, -1].all():
            refuse(f"padding on the right with {name}", 'Use padding_side="left"')
        if prompt.has_gaps and (spec.mixers or any(request.media for request in requests)):
            cause = "recurrent layers" if spec.mixers else "inputs other than text"
            refuse(f"padding in the middle of a row, with {name} and {cause}", "Pad only on the left")
        if len({request.adapter for request in requests}) > 1:
            refuse(f"adapter_names that differ between rows, with {name}", "Make one call for each adapter")


def _take_cache(arguments: dict[str, Any]) -> tuple[str, Any]:
    """The caller's cache, if any, and the keyword that this release of transformers has for it."""
    caches = {name: arguments.pop(name, None) for name in prompts.CACHE_NAMES}
    for name, cache in caches.items():
        if isinstance(cache, BatchCache | PagedCache) or private.is_callers_cache(cache):
            return name, cache
    return "cache", None


def _check_gaps(prompt: PaddedPrompt, spec: ModelSpec) -> None:
    """transformers counts padding towards a sliding window and lets it age a state, and our pages hold none."""
    if spec.mixers or any(layer.window for layer in spec.layers):
        starts = (prompt.real[:, 1:] & ~prompt.real[:, :-1]).sum(1) + prompt.real[:, 0]
        if (starts > 1).any():
            has = "recurrent layers" if spec.mixers else "a sliding window"
            raise NeedsTransformersLoop(f"padding in the middle of a row, on a model with {has}")


def _check_assistant_tokenizer(tokenizer: Any, assistant_tokenizer: Any) -> None:
    if tokenizer is not None and assistant_tokenizer is not None:
        own = tokenizer.get_vocab()
        other = assistant_tokenizer.get_vocab()
        if any(own.get(token, index) != index for token, index in other.items()):
            refuse("an assistant_model with another tokenizer", "Use an assistant from the model's own family")
