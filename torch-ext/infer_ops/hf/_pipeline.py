"""kvpress's pipeline: a context is compressed once, and then answers any number of questions."""

import copy
import dataclasses
import warnings
from typing import Any, NamedTuple

import numpy as np
import torch
from transformers import AutoModelForCausalLM, DynamicCache, Pipeline
from transformers.pipelines import PIPELINE_REGISTRY

from .._models.layer_kinds import Kind, layer_kinds
from .._runtime import checks as check
from ..presses import BasePress, ComposedPress, KVzipPress
from ..presses._base import as_press
from ..presses._targets import cache_keyword
from ..presses._texts import around_question
from ._compressed import CompressedCache
from ._generate import generate
from ._generate.engines import base_model

TASK = "kv-press-text-generation"
GREEDY = {"do_sample": False, "num_beams": 1, "repetition_penalty": 1.0, "return_dict_in_generate": False}
KINDS_THAT_SKIP_PADDING = Kind.FULL, Kind.STATELESS  # a window or a state would count the padding before a question


class Job(NamedTuple):
    context: list[int]
    questions: list[list[int]]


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
            max_context_length = self.tokenizer.model_max_length
        text = {
            "questions": [question or ""] if questions is None else list(questions),
            "answer_prefix": answer_prefix or "",
            "most_tokens": check.integer("max_context_length", min(max_context_length, 2**31), minimum=1),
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
        before, after = around_question(self.tokenizer, context, enable_thinking)
        texts = [before, *(question + after + answer_prefix for question in questions)]
        tokens, *asked = self.tokenizer(texts, add_special_tokens=False, verbose=False).input_ids
        if not tokens or not all(asked):
            raise ValueError("the context and each question must have at least one token")
        if len(tokens) > most_tokens:
            warnings.warn(f"the context is cut from {len(tokens)} tokens to {most_tokens}", stacklevel=1)
        return {"context": tokens[:most_tokens], "questions": asked}

    def postprocess(self, answers: list[list[int]], is_single: bool) -> dict[str, Any]:
        """A stage of transformers' pipelines: from tokens to texts."""
        texts = [self.tokenizer.decode(answer, skip_special_tokens=True) for answer in answers]
        return {"answer": texts[0]} if is_single else {"answers": texts}

    def _forward(
        self, tokens: dict[str, Any], press: Any, cache: Any, kv_format: str | None, max_new_tokens: int
    ) -> list[list[int]]:
        job = Job(**tokens)
        if isinstance(cache, CompressedCache):
            if press not in (None, cache._press) or kv_format not in (None, cache.kv_format):
                raise ValueError("a CompressedCache has its own press and kv_format, so pass those to it alone")
            self._read(job.context, cache)
            return self._answer_in_batches(job, cache, max_new_tokens, may_change=False)

        press = ComposedPress([]) if press is None else as_press("press", press)
        if type(press) is KVzipPress and press.tokenizer is None:
            press = dataclasses.replace(press, tokenizer=self.tokenizer)
        if cache is None and not press._decodes:
            cache = CompressedCache(self.model.config, press=press, kv_format=kv_format)
            self._read(job.context, cache)
            return self._answer_in_batches(job, cache, max_new_tokens, may_change=True)
        if kv_format is not None:
            raise NotImplementedError("kv_format goes with neither a DynamicCache nor a DecodingPress")
        return self._answer_in_block(job, press, cache, max_new_tokens)

    def _read(self, context: list[int], cache: CompressedCache) -> None:
        if cache.get_seq_length() == 0:
            self._generate(context, [[]], cache, 1, custom_generate=generate)
            return
        # A token's key is its id, with one salt for the adapter and the rotation that the whole text was read with.
        keys = cache._store.text
        is_as_long = keys is not None and len(keys) == 1 and cache.get_seq_length() == len(context)
        if not is_as_long or len(np.unique(keys[0, : len(context)] ^ context)) > 1:  # type: ignore[index]
            raise ValueError("this cache holds another text than the context: pass that one, or reset the cache")
        cache._store.move_to(self.model.device)  # before its row is repeated, since a move unshares pages

    def _answer_in_batches(self, job: Job, cache: CompressedCache, most: int, may_change: bool) -> list[list[int]]:
        may_pad = all(kind in KINDS_THAT_SKIP_PADDING for kind in layer_kinds(self.model.config))
        batches: dict[int, list[int]] = {}
        for number, question in enumerate(job.questions):
            batches.setdefault(0 if may_pad else len(question), []).append(number)

        answers: dict[int, list[int]] = {}
        for numbers in batches.values():
            own = cache if may_change and len(batches) == 1 else copy.deepcopy(cache)
            if len(numbers) > 1:
                own.batch_repeat_interleave(len(numbers))
            questions = [job.questions[number] for number in numbers]
            rows = self._generate(job.context, questions, own, most, custom_generate=generate)
            answers.update(zip(numbers, rows, strict=True))
        return [answers[number] for number in range(len(answers))]

    def _answer_in_block(self, job: Job, press: BasePress, cache: Any, most: int) -> list[list[int]]:
        if cache is None:
            cache = DynamicCache(config=self.model.config)
        if not isinstance(cache, DynamicCache):
            raise TypeError(f"cache must be a CompressedCache or a DynamicCache, got {type(cache).__name__}")
        if cache.get_seq_length():
            raise ValueError("a DynamicCache must be empty here. To reuse a context, use a CompressedCache")
        with press(self.model):
            self._generate(job.context, [[]], cache, 1)
            return [self._generate(job.context, [own], copy.deepcopy(cache), most)[0] for own in job.questions]

    def _generate(
        self, context: list[int], questions: list[list[int]], cache: Any, most: int, **options: Any
    ) -> list[list[int]]:
        """Each row is the context, padding, and a question. Its answer ends with the first EOS."""
        width = max(map(len, questions))
        rows = [context + [-1] * (width - len(question)) + question for question in questions]
        ids = torch.tensor(rows, device=self.model.device)
        options |= {cache_keyword(base_model(self.model)): cache, "attention_mask": (ids >= 0).long(), **GREEDY}
        sequences = self.model.generate(ids.clamp_min(0), max_new_tokens=most, pad_token_id=0, **options)

        eos = self.model.generation_config.eos_token_id
        stops = eos if isinstance(eos, list) else [eos]
        answers = sequences[:, ids.shape[1] :].tolist()
        return [row[: next((end for end, token in enumerate(row, 1) if token in stops), most)] for row in answers]


def register_pipeline() -> str:
    """Makes `transformers.pipeline("kv-press-text-generation", ...)` give ours, and returns that name."""
    PIPELINE_REGISTRY.register_pipeline(TASK, KVPressTextGenerationPipeline, pt_model=AutoModelForCausalLM)
    return TASK
