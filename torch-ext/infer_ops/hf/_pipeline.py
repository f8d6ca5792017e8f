"""kvpress's pipeline: a context is compressed once, and then answers any number of questions."""

import copy
import dataclasses
import warnings
from typing import Any, NamedTuple

import torch
from transformers import AutoModelForCausalLM, DynamicCache, GenerationConfig, Pipeline
from transformers.pipelines import PIPELINE_REGISTRY

from .._models.errors import Refusal
from .._models.layer_kinds import Kind, layer_kinds, text_config
from .._models.private import is_mamba_1
from .._models.rotary import rope_rule
from .._runtime import checks as check
from ..presses import BasePress, ComposedPress, KVzipPress
from ..presses._base import as_press
from ..presses._targets import cache_keyword
from ..presses._texts import around_question, dated_start
from ._compressed import CompressedCache
from ._generate import generate
from ._generate.engines import base_model

TASK = "kv-press-text-generation"
GREEDY = {"do_sample": False, "num_beams": 1, "num_return_sequences": 1, "use_cache": True, "pad_token_id": 0}
KEPT_FIELDS = "eos_token_id", "disable_compile", "transformers_version"  # of the model's generation config
KINDS_THAT_SKIP_PADDING = Kind.FULL, Kind.STATELESS  # a window or a state would count the padding before a question


class Job(NamedTuple):
    context: list[int]
    questions: list[list[int]]
    dated_tokens: int  # so many of the context's first ones may be others on another day
    max_new_tokens: int


class KVPressTextGenerationPipeline(Pipeline):
    """Answers questions on a compressed context. `options` are those of transformers' pipelines, such as `device`."""

    def __init__(self, model: Any, tokenizer: Any, **options: Any) -> None:
        if tokenizer is None:
            raise TypeError("this pipeline needs a tokenizer")
        super().__init__(model, tokenizer, **options)

    def __call__(
        self,
        context: str | list[str],
        *,
        question: str | None = None,
        questions: list[str] | None = None,
        answer_prefix: str | None = None,
        press: Any = None,
        max_new_tokens: int = 50,
        max_context_length: int | None = None,
        enable_thinking: bool = False,
        cache: Any = None,
        kv_format: str | None = None,
    ) -> Any:
        """Returns `{"answer": text}`, or for `questions` `{"answers": [text, ...]}`. The answers are greedy.

        Args:
            context: the text to compress. A list of them gives a list of results.
            question: it follows the context in one message of a chat, and the press does not see it.
            questions: in place of `question`. They run as one batch, which shares the context's pages.
            answer_prefix: a text that each answer goes on from. It is not returned.
            press: any press. Default: none.
            max_new_tokens: the most in each answer.
            max_context_length: a longer context loses its end, with a warning. Default: the tokenizer's limit.
            enable_thinking: passed to the chat template.
            cache: a `CompressedCache`, in place of `press`. If it is empty, it is left with the compressed context,
                which later calls use and `save` writes. A `DynamicCache` goes with `press`, in transformers' loop.
            kv_format: that of the cache which is made for `press`.
        """
        if question is not None and questions is not None:
            raise ValueError("pass question or questions, not both")
        if isinstance(questions, str):
            raise TypeError("questions must be a list of strings: pass a single one as question")
        if max_context_length is None:
            max_context_length = min(self.tokenizer.model_max_length, 2**31)  # a tokenizer without a limit has 1e30
        text = {
            "questions": [question or ""] if questions is None else list(questions),
            "answer_prefix": answer_prefix or "",
            "most_tokens": check.integer("max_context_length", max_context_length, minimum=1),
            "enable_thinking": enable_thinking,
        }
        run = {"press": press, "cache": cache, "kv_format": kv_format}
        run["max_new_tokens"] = check.integer("max_new_tokens", max_new_tokens, minimum=1)
        return super().__call__(context, stages=(text, run, {"is_single": questions is None}))

    def _sanitize_parameters(self, stages: Any = ({}, {}, {}), **others: Any) -> Any:
        if others:
            raise TypeError(f"{min(others)} is not an argument of this pipeline's constructor: pass it to each call")
        return stages

    def preprocess(
        self, context: str, questions: list[str], answer_prefix: str, most_tokens: int, enable_thinking: bool
    ) -> dict[str, Any]:
        """A stage of transformers' pipelines: from texts to tokens."""
        for text in context, *questions, answer_prefix:
            if not isinstance(text, str):
                raise TypeError(f"context, questions and answer_prefix must be strings, got {type(text).__name__}")
        before, after = around_question(self.tokenizer, context, enable_thinking=enable_thinking)
        texts = [before, *(question + after + answer_prefix for question in questions)]
        tokens, *asked = self.tokenizer(texts, add_special_tokens=False, verbose=False).input_ids
        if not tokens or not all(asked):
            raise ValueError("the context and each question must have at least one token")
        if len(tokens) > most_tokens:
            warnings.warn(f"the context is cut from {len(tokens)} tokens to {most_tokens}", stacklevel=1)
        dated_tokens = 0
        if dated := dated_start(self.tokenizer, enable_thinking=enable_thinking):
            # The date's last token may merge with the next.
            dated_tokens = len(self.tokenizer.encode(dated, add_special_tokens=False)) + 1
        return {"context": tokens[:most_tokens], "questions": asked, "dated_tokens": dated_tokens}

    def postprocess(self, answers: list[list[int]], is_single: bool) -> dict[str, Any]:
        """A stage of transformers' pipelines: from tokens to texts."""
        texts = [self.tokenizer.decode(answer, skip_special_tokens=True) for answer in answers]
        return {"answer": texts[0]} if is_single else {"answers": texts}

    def _forward(
        self, tokens: dict[str, Any], press: Any, cache: Any, kv_format: str | None, max_new_tokens: int
    ) -> list[list[int]]:
        job = Job(**tokens, max_new_tokens=max_new_tokens)
        if isinstance(cache, CompressedCache):
            if press not in (None, cache._press) or kv_format not in (None, cache.kv_format):
                raise ValueError("a CompressedCache has its own press and kv_format, so pass those to it alone")
            if cache.get_seq_length() == 0:
                self._read(job, cache, custom_generate=generate)
            else:
                job = job._replace(context=_context_in(cache, job))
                cache._store.move_to(self.model.device)  # before its row is repeated, since a move unshares pages
            return self._answer_in_batches(job, cache, may_change=False)

        press = ComposedPress([]) if press is None else as_press("press", press)
        if type(press) is KVzipPress and press.tokenizer is None:
            press = dataclasses.replace(press, tokenizer=self.tokenizer)
        if cache is not None or press._decodes:
            if kv_format is not None:
                raise NotImplementedError("kv_format goes with neither a DynamicCache nor a DecodingPress")
            return self._answer_in_block(job, press, cache)

        cache = CompressedCache(self.model.config, press=press, kv_format=kv_format)
        try:
            self._read(job, cache, custom_generate=generate)
        except Refusal as refusal:
            if kv_format is not None:
                raise
            warnings.warn(f"the pipeline runs transformers' own, slower loop for {refusal.cause}", stacklevel=1)
        else:
            return self._answer_in_batches(job, cache, may_change=True)
        return self._answer_in_block(job, press, None)

    def _read(self, job: Job, cache: Any, **options: Any) -> None:
        """Fills an empty cache with the context."""
        self._generate(job._replace(max_new_tokens=1), [[]], cache, **options)

    def _answer_in_batches(self, job: Job, cache: CompressedCache, may_change: bool) -> list[list[int]]:
        may_mix_lengths = self._may_mix_lengths(job)
        batches: dict[int, list[int]] = {}
        for number, question in enumerate(job.questions):
            batches.setdefault(0 if may_mix_lengths else len(question), []).append(number)

        answers: dict[int, list[int]] = {}
        for numbers in batches.values():
            own = cache if may_change and len(batches) == 1 else copy.deepcopy(cache)
            if len(numbers) > 1:
                own.batch_repeat_interleave(len(numbers))
            questions = [job.questions[number] for number in numbers]
            rows = self._generate(job, questions, own, custom_generate=generate)
            answers.update(zip(numbers, rows, strict=True))
        return [answers[number] for number in range(len(answers))]

    def _may_mix_lengths(self, job: Job) -> bool:
        """Whether a question gets the same answer beside a longer one. A batch's longest row chooses its rotation."""
        if not all(kind in KINDS_THAT_SKIP_PADDING for kind in layer_kinds(self.model.config)):
            return False
        rope = rope_rule(base_model(self.model), text_config(self.model.config))
        longest = len(job.context) + max(map(len, job.questions), default=0) + job.max_new_tokens
        has_switched = len(job.context) > rope.original_length and not rope.is_gradual
        return has_switched or longest <= rope.original_length

    def _answer_in_block(self, job: Job, press: BasePress, cache: Any) -> list[list[int]]:
        if cache is None:
            cache = DynamicCache(config=self.model.config)
        if not isinstance(cache, DynamicCache):
            raise TypeError(f"cache must be a CompressedCache or a DynamicCache, got {type(cache).__name__}")
        if cache.get_seq_length():
            raise ValueError("a DynamicCache must be empty here. To reuse a context, use a CompressedCache")
        if any(map(is_mamba_1, self.model.modules())):
            raise NotImplementedError(
                "in transformers' own loop, Mamba 1 layers forget the context as they read a question. Use neither a "
                "DynamicCache nor a DecodingPress with this model"
            )
        with press(self.model):
            self._read(job, cache)
            return [self._generate(job, [question], copy.deepcopy(cache))[0] for question in job.questions]

    def _generate(self, job: Job, questions: list[list[int]], cache: Any, **options: Any) -> list[list[int]]:
        """Each row is the context, padding, and a question. Its answer ends with the first EOS."""
        width = max(map(len, questions))
        rows = [job.context + [-1] * (width - len(question)) + question for question in questions]
        ids = torch.tensor(rows, device=self.model.device)
        config = self.model.generation_config
        options |= _greedy_options(config)
        options["max_new_tokens"] = job.max_new_tokens
        options[cache_keyword(base_model(self.model))] = cache
        sequences = self.model.generate(ids.clamp_min(0), attention_mask=(ids >= 0).long(), **options)

        stops = config.eos_token_id if isinstance(config.eos_token_id, list) else [config.eos_token_id]
        return [_up_to_stop(row, stops) for row in sequences[:, ids.shape[1] :].tolist()]


def _greedy_options(config: GenerationConfig) -> dict[str, Any]:
    """Arguments of `generate` that undo all of a model's generation config but its EOS."""
    fields = config.to_diff_dict().keys() & vars(GenerationConfig()).keys()
    unset = [name for name in fields if name not in KEPT_FIELDS and not name.startswith("_")]
    return dict.fromkeys(unset) | GREEDY


def _up_to_stop(tokens: list[int], stops: list[int]) -> list[int]:
    for length, token in enumerate(tokens, 1):
        if token in stops:
            return tokens[:length]
    return tokens


def _context_in(cache: CompressedCache, job: Job) -> list[int]:
    """The tokens that a cache has read. They must be the job's context, apart from the date in a chat's opening."""
    keys = cache._store.text
    if keys is not None and len(keys) == 1:
        # A token's key is its id, with one salt for the adapter and the rotation that the whole text was read with.
        salt = keys[0, 0] ^ job.context[0]
        held: list[int] = (keys[0, : cache.get_seq_length()] ^ salt).tolist()
        undated = job.context[job.dated_tokens :]
        if held == job.context or (job.dated_tokens and held[-len(undated) :] == undated):
            return held
    raise ValueError("this cache holds another text than the context: pass that one, or reset the cache")


def register_pipeline() -> str:
    """Makes `transformers.pipeline("kv-press-text-generation", ...)` give ours, and returns that name."""
    PIPELINE_REGISTRY.register_pipeline(TASK, KVPressTextGenerationPipeline, pt_model=AutoModelForCausalLM)
    return TASK
