"""`hf.generate_many`: any number of prompts, each with its own limit and options."""

import contextlib
import numbers
from array import array
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias, TypeVar

import numpy as np
import torch
from tqdm.auto import tqdm
from transformers import GenerationConfig

from ..._engine.loop import Loop
from ..._engine.media import Media
from ..._engine.request import Request, SamplingOptions
from ..._engine.sampler import Sampler
from ..._models import private
from ..._models.errors import NeedsTransformersLoop
from ..._runtime import checks as check
from ...presses._hooks import is_pressed
from ...sampling import sample
from .._paged import PagedCache
from . import prompts as prompt_reader
from . import settings
from .engines import Engine, base_model, engine_of, running_on
from .speculation import drafter_for

MEDIA_ON_DEVICE_BYTES = 2**30  # the encoded images of further prompts wait in host memory

Value = TypeVar("Value")
OneOrEach: TypeAlias = Value | Sequence[Value]


class Completion(NamedTuple):
    tokens: list[int]  # the new ones, with the EOS that ended them
    logprobs: list[float]  # of each, under the model's own distribution: before penalties, temperature and filters
    finish_reason: str  # "stop" after an EOS, or "length"


def generate_many(
    model: Any,
    prompts: Sequence[Sequence[int] | Mapping[str, Any]],
    *,
    max_new_tokens: OneOrEach[int],
    cache: PagedCache | None = None,
    progress: bool = True,
    min_new_tokens: OneOrEach[int] = 0,
    temperature: OneOrEach[float] = 0.0,
    top_k: OneOrEach[int] = 0,
    top_p: OneOrEach[float] = 1.0,
    min_p: OneOrEach[float] = 0.0,
    repetition_penalty: OneOrEach[float] = 1.0,
    frequency_penalty: OneOrEach[float] = 0.0,
    presence_penalty: OneOrEach[float] = 0.0,
    seed: OneOrEach[int] | None = None,
    adapter_names: OneOrEach[str] | None = None,
    eos_token_id: int | Sequence[int] | None = None,
    prompt_lookup_num_tokens: int | None = None,
    assistant_model: Any = None,
    num_assistant_tokens: int | None = None,
    prefill_chunk_size: int | None = None,
    fuse: bool = True,
) -> list[Completion]:
    """Continues each prompt as if it were alone, and returns one `Completion` for each, in order.

    As many run together as fit. One that ends makes room for the next, and equal prefixes are computed once.
    The arguments from `max_new_tokens` to `adapter_names` are one value, or one for each prompt.

    Args:
        model: a transformers model, or a PEFT model around one. Of its generation config, only the EOS is used.
        prompts: lists of token ids, without padding. For one with images or video, pass what the model's processor
            returns for that prompt alone, as tensors.
        max_new_tokens: the most to generate.
        cache: a `PagedCache`, to re-use prefixes from one call to the next.
        progress: show a progress bar.
        min_new_tokens: no EOS comes before this many.
        temperature: 0 is greedy. This and the next six are as for `sample`.
        seed: fixes a prompt's noise, however the prompts are scheduled. One int gives prompt i the seed `seed + i`.
            Default: drawn from torch's generator.
        adapter_names: the PEFT adapter to use, or `"__base__"` for none. Default: the active one.
        eos_token_id: the tokens that end any completion, or `[]` for none. Default: the model's.
        prompt_lookup_num_tokens: this and the last four are as for `hf.generate`.
    """
    base = base_model(model)
    if cache is not None and not isinstance(cache, PagedCache):
        raise TypeError(f"cache must be an hf.PagedCache, got {type(cache).__name__}")
    if is_pressed(base):
        raise NeedsTransformersLoop("a press around generate_many")
    rows = _read_prompts(base, prompts)
    count = len(rows)
    limits = [check.integer("max_new_tokens", each, 1) for each in _for_each("max_new_tokens", max_new_tokens, count)]
    leasts = [check.integer("min_new_tokens", each, 0) for each in _for_each("min_new_tokens", min_new_tokens, count)]
    values = temperature, top_k, top_p, min_p, repetition_penalty, frequency_penalty, presence_penalty
    options = _sampling_options(values, count)
    seeds = _seeds(seed, options)
    adapters = _adapters(base, adapter_names, count)
    stops = _stop_tokens(base, eos_token_id)
    config = GenerationConfig()
    config.prompt_lookup_num_tokens = prompt_lookup_num_tokens
    config.num_assistant_tokens = num_assistant_tokens
    speculation = settings.read_speculation(config, assistant_model)
    chunk = settings.read_chunk(prefill_chunk_size) or settings.default_chunk(base)
    fuse = check.flag("fuse", fuse)
    if not rows:
        return []

    with running_on(base.device), engine_of(base, fuse) as engine, contextlib.ExitStack() as stack:
        requests = []
        media_bytes = 0
        for index, row in enumerate(rows):
            fields = {"max_new_tokens": limits[index], "min_new_tokens": leasts[index], "sampling": options[index]}
            fields |= {"seed": seeds[index], "adapter": adapters[index], "rope": engine.view.spec.rope}
            request = _request(model, base, engine, row, fields)
            requests.append(request)
            media_bytes += request.media.nbytes if request.media else 0
            if request.media and media_bytes > MEDIA_ON_DEVICE_BYTES:
                request.media = request.media.to("cpu")
        drafter, _ = stack.enter_context(drafter_for(speculation, engine, requests, stops, chunk, captures=True))
        store = stack.enter_context(engine.pages(base, cache))
        scheduler = engine.scheduler(store, requests, chunk, drafter, captures=True)
        bar = stack.enter_context(tqdm(total=count, desc="Generating", unit="prompt", disable=not progress))

        def show_progress() -> None:
            bar.update(scheduler.finished - bar.n)

        Loop(engine.runner, scheduler, Sampler(stops, wants_logprobs=True), stops, show_progress).run()
        show_progress()
    return [Completion(request.new_tokens, request.logprobs, request.finish_reason or "length") for request in requests]


class Row(NamedTuple):
    tokens: np.ndarray
    arguments: dict[str, Any]  # the rest of a processor's result


def _read_prompts(model: Any, prompts: Any) -> list[Row]:
    if isinstance(prompts, str) or not isinstance(prompts, Sequence | np.ndarray | torch.Tensor):
        raise TypeError(f"prompts must be a list of lists of token ids, got {type(prompts).__name__}")
    rows = []
    for index, prompt in enumerate(prompts):
        arguments: dict[str, Any] = {}
        if isinstance(prompt, Mapping):
            prompt, arguments = _split_processed(prompt, index)
        row = np.asarray(prompt.cpu() if isinstance(prompt, torch.Tensor) else prompt)
        if row.ndim == 1 and len(row) == 0:
            raise ValueError(f"prompts[{index}] is empty")
        if row.ndim != 1 or row.dtype.kind not in "iu":
            raise TypeError(
                f"prompts[{index}] must be a list of token ids, as in tokenizer(texts).input_ids; got {prompt!r:.60}"
            )
        prompt_reader.check_token_ids(model, f"prompts[{index}]", row, has_media=bool(arguments))
        rows.append(Row(row.astype(np.int64), arguments))
    return rows


def _split_processed(prompt: Mapping[str, Any], index: int) -> tuple[torch.Tensor, dict[str, Any]]:
    arguments = dict(prompt)
    ids = arguments.pop("input_ids", None)
    if not isinstance(ids, torch.Tensor) or ids.dim() != 2 or len(ids) != 1:
        raise TypeError(
            f'prompts[{index}] must have input_ids of shape [1, tokens], as a processor gives with return_tensors="pt"'
        )
    mask = arguments.pop("attention_mask", None)
    if mask is not None and not mask.all():
        raise ValueError(f"prompts[{index}] has padding: process each prompt alone")
    return ids[0], arguments


def _request(model: Any, base: Any, engine: Engine, row: Row, fields: dict[str, Any]) -> Request:
    is_plain = model is base and not private.overrides_preparation(base) and private.foreign_override(base) is None
    if is_plain and not row.arguments:
        return Request(array("q", row.tokens.tobytes()), **fields)
    ids = torch.from_numpy(row.tokens)[None].to(base.device if row.arguments else "cpu")
    arguments = private.tree_map_only(torch.Tensor, lambda tensor: tensor.to(base.device), row.arguments)
    arguments["attention_mask"] = torch.ones_like(ids)
    if row.arguments and base.config.sub_configs and "position_ids" not in arguments:
        arguments["position_ids"] = private.position_ids_for(engine.reader(base).root, ids, arguments)
    arguments.setdefault("position_ids", torch.arange(len(row.tokens), device="cpu")[None])

    def read_media(text: dict[str, Any], media: dict[str, Any], real: np.ndarray) -> list[Media]:
        return engine.reader(base).read(text, media, real, fields["adapter"])

    prompt = prompt_reader.read_prompt(base, model.prepare_inputs_for_generation, ids, arguments, read_media)
    return prompt_reader.to_requests(prompt, **fields)[0]


def _for_each(name: str, value: Any, count: int) -> list[Any]:
    if isinstance(value, np.ndarray | torch.Tensor):
        value = value.tolist()
    if isinstance(value, str) or not isinstance(value, Sequence):
        return [value] * count
    if len(value) != count:
        raise ValueError(f"{name} must be one value, or one for each of the {count} prompts; got {len(value)}")
    return list(value)


def _sampling_options(values: tuple[Any, ...], count: int) -> list[SamplingOptions]:
    columns = [_for_each(name, value, count) for name, value in zip(SamplingOptions._fields, values, strict=True)]
    for name, column in zip(SamplingOptions._fields, columns, strict=True):
        for value in column:
            check.number(name, value)
    options = [SamplingOptions(*row) for row in zip(*columns, strict=True)]
    no_rows = torch.zeros(0, 2, device="cpu")
    for each in set(options):  # `sample` knows their ranges
        sample(no_rows, **each._asdict(), output_tokens=no_rows.long(), seed=0)
    return options


def _seeds(seed: Any, options: list[SamplingOptions]) -> list[int]:
    count = len(options)
    if seed is None:
        is_random = any(each.temperature for each in options)
        return torch.randint(2**62, (count,), device="cpu").tolist() if is_random else [0] * count
    if isinstance(seed, numbers.Integral):
        seed = range(int(seed), int(seed) + count)
    return [check.integer("seed", each) % 2**63 for each in _for_each("seed", seed, count)]


def _adapters(model: Any, names: Any, count: int) -> list[str | None]:
    adapters = _for_each("adapter_names", names, count)
    known = {None, private.AdapterSwitch.BASE, *getattr(model, "peft_config", ())}
    for name in adapters:
        if name not in known:
            raise ValueError(f"adapter_names has {name!r}, and the model has no such adapter")
    return adapters


def _stop_tokens(model: Any, eos_token_id: Any) -> list[int]:
    if eos_token_id is None:
        eos_token_id = model.generation_config.eos_token_id
    if eos_token_id is None:
        return []
    if isinstance(eos_token_id, np.ndarray | torch.Tensor):
        eos_token_id = eos_token_id.tolist()
    tokens = eos_token_id if isinstance(eos_token_id, Sequence) else [eos_token_id]
    return [check.integer("eos_token_id", token) for token in tokens]
