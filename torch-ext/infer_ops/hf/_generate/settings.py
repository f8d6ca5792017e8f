"""Reads a generation config. Each of its fields is honoured, or is refused by name."""

import numbers
from typing import Any, NamedTuple

from transformers import EosTokenCriteria, GenerationConfig, MaxLengthCriteria

from ..._engine.request import SamplingOptions
from ..._models import private
from ..._models.errors import refuse
from ..._models.layer_kinds import text_config
from .engines import base_model

PREFILL_CHUNK = 8192  # tokens, for a model of WIDE_MODEL's hidden size or more
WIDE_MODEL = 4096
MOST_CHUNK_FACTOR = 4
MAX_DRAFTS = 255  # of `verify`
LONGEST = 2**62
# transformers fills in the first, for drafts that end when the assistant is unsure. Ours have a fixed length.
THEIR_ASSISTANT_TOKENS = 20
ASSISTANT_TOKENS = 5

# The fields that this file reads, that reach us as a processor or a criterion, or that matter only to a refused mode.
HONOURED = frozenset(
    """max_length max_new_tokens min_length min_new_tokens max_time stop_strings do_sample temperature top_k top_p min_p
    top_h typical_p epsilon_cutoff eta_cutoff repetition_penalty encoder_repetition_penalty no_repeat_ngram_size
    encoder_no_repeat_ngram_size bad_words_ids sequence_bias suppress_tokens begin_suppress_tokens forced_bos_token_id
    forced_eos_token_id exponential_decay_length_penalty remove_invalid_values renormalize_logits guidance_scale
    watermarking_config token_healing num_return_sequences output_scores output_logits return_dict_in_generate
    pad_token_id bos_token_id eos_token_id decoder_start_token_id prompt_lookup_num_tokens max_matching_ngram_size
    num_assistant_tokens num_assistant_tokens_schedule assistant_confidence_threshold assistant_lookbehind
    target_lookbehind prefill_chunk_size disable_compile early_stopping length_penalty diversity_penalty
    num_beam_groups low_memory continuous_batching_config transformers_version""".split()
)
# Any other field must be None, False, or this.
NEUTRAL = {"num_beams": 1, "use_cache": True, "cache_implementation": "dynamic", "penalty_alpha": 0}
NEUTRAL_WITH_ASSISTANT = {"num_assistant_tokens_schedule": ("constant",), "assistant_confidence_threshold": (0, 0.4)}
OTHER_FIELDS = sorted(name for name in vars(GenerationConfig()) if name not in HONOURED and not name.startswith("_"))

# The processors whose work the sampler does: the option that makes each, and where it keeps that option's value.
REPLACED = {
    "RepetitionPenaltyLogitsProcessor": ("repetition_penalty", "penalty"),
    "MinLengthLogitsProcessor": ("min_length", "min_length"),
    "MinNewTokensLengthLogitsProcessor": ("min_new_tokens", "min_new_tokens"),
    "TemperatureLogitsWarper": ("temperature", "temperature"),
    "TopKLogitsWarper": ("top_k", "top_k"),
    "TopPLogitsWarper": ("top_p", "top_p"),
    "MinPLogitsWarper": ("min_p", "min_p"),
}
FILTERS = "temperature", "top_k", "top_p", "min_p"
# Those that a config with an empty list makes, and where they keep it.
SUPPRESSING = {
    "SuppressTokensLogitsProcessor": "suppress_tokens",
    "SuppressTokensAtBeginLogitsProcessor": "begin_suppress_tokens",
}


class Speculation(NamedTuple):
    drafts: int = 0  # for each row and step
    ngram: int = 2
    assistant: Any = None


class Settings(NamedTuple):
    sampling: SamplingOptions
    processors: Any  # transformers' own list, where it must run or its scores are wanted. Otherwise None
    max_new: int
    min_new: int
    early_stops: list[int]  # tokens that may not be among the first `min_new`
    eos: list[int]
    pad: int | None  # what follows a row's end. None if no token ends a row: all then run until all have stopped
    criteria: list[Any]  # the stopping criteria that the fields above do not cover
    speculation: Speculation
    chunk: int | None  # None if the caller has not chosen one


def read(config: Any, processors: Any, criteria: list[Any], width: int, assistant: Any) -> Settings:
    """`width` is the prompt's, padding included, which transformers' lengths count."""
    _refuse_other_modes(config, assistant)
    max_length = min(each.max_length for each in criteria if isinstance(each, MaxLengthCriteria))
    if not isinstance(max_length, numbers.Integral):
        name = "max_length" if config.max_new_tokens is None else "max_new_tokens"
        raise TypeError(f"{name} must be an integer, got {getattr(config, name)!r}")
    eos = [
        token for each in criteria if type(each) is EosTokenCriteria for token in each.eos_token_id.flatten().tolist()
    ]
    early_stops, pad = private.special_tokens(config)
    speculation = read_speculation(config, assistant)

    wants_scores = config.return_dict_in_generate and (config.output_scores or config.output_logits)
    if wants_scores or not _sampler_does_all(config, processors):
        # A processor sees one token at a time, so no draft is made.
        sampling = SamplingOptions(temperature=1.0 if config.do_sample else 0.0)
        speculation = Speculation()
    else:
        sampling = _sampling_options(config)
        processors = None
    return Settings(
        sampling=sampling,
        processors=processors,
        max_new=max(min(int(max_length), LONGEST) - width, 1),
        min_new=max(min(config.min_length or 0, LONGEST) - width, 0),
        early_stops=early_stops,
        eos=eos,
        pad=[*pad, *eos][0] if eos else None,
        criteria=[each for each in criteria if type(each) not in (MaxLengthCriteria, EosTokenCriteria)],
        speculation=speculation,
        chunk=read_chunk(config.prefill_chunk_size),
    )


def read_chunk(value: Any) -> int | None:
    return None if value is None else count("prefill_chunk_size", value, PREFILL_CHUNK)


def default_chunk(model: Any) -> int:
    """A narrow model reads more tokens at once in as much memory, and must, or the GPU would wait for Python."""
    hidden = getattr(text_config(model.config), "hidden_size", WIDE_MODEL)
    factor = min(max(WIDE_MODEL // hidden, 1), MOST_CHUNK_FACTOR)
    return PREFILL_CHUNK * factor if model.device.type == "cuda" else PREFILL_CHUNK


def read_speculation(config: Any, assistant: Any) -> Speculation:
    ngram = count("max_matching_ngram_size", config.max_matching_ngram_size, 2)
    if assistant is None:
        return Speculation(count("prompt_lookup_num_tokens", config.prompt_lookup_num_tokens, 0, MAX_DRAFTS), ngram)
    if config.prompt_lookup_num_tokens is not None:
        refuse("prompt_lookup_num_tokens together with assistant_model", "Pass one of them")
    assistant = base_model(assistant, "assistant_model")
    drafts = config.num_assistant_tokens
    if drafts in (None, THEIR_ASSISTANT_TOKENS):
        drafts = assistant.generation_config.num_assistant_tokens
    return Speculation(count("num_assistant_tokens", drafts, ASSISTANT_TOKENS, MAX_DRAFTS), ngram, assistant)


def count(name: str, value: Any, default: int, most: int | None = None) -> int:
    if value is None:
        return default
    if not isinstance(value, numbers.Integral) or int(value) < 1 or (most is not None and int(value) > most):
        allowed = f"from 1 to {most}" if most else "of 1 or more"
        raise ValueError(f"{name} must be an integer {allowed}, got {value!r}")
    return int(value)


def _refuse_other_modes(config: Any, assistant: Any) -> None:
    for name in OTHER_FIELDS:
        value = getattr(config, name, None)
        if value is not None and value != NEUTRAL.get(name, False):
            if name == "use_cache":
                refuse("use_cache=False", "Pass use_cache=True")
            refuse(f"beam search (num_beams={value})" if name == "num_beams" else f"{name}={value!r}")
    if assistant is not None:
        for name, neutral in NEUTRAL_WITH_ASSISTANT.items():
            value = getattr(config, name, None)
            if value is not None and value not in neutral:
                refuse(f"{name}={value!r}", "Leave it out: drafts have a fixed length here")


def _sampling_options(config: Any) -> SamplingOptions:
    names = ["repetition_penalty", *FILTERS] if config.do_sample else ["repetition_penalty"]
    given = {name: getattr(config, name) for name in names if getattr(config, name) is not None}
    return SamplingOptions(temperature=1.0 if config.do_sample else 0.0)._replace(**given)


def _sampler_does_all(config: Any, processors: list[Any]) -> bool:
    """The caller's own come mixed with those that transformers made from the config."""
    remaining = dict(REPLACED)
    for processor in processors:
        name = type(processor).__name__
        if name in SUPPRESSING and not getattr(processor, SUPPRESSING[name]).numel():
            continue
        if name not in remaining or not type(processor).__module__.startswith("transformers."):
            return False
        option, attribute = remaining.pop(name)
        if getattr(processor, attribute) != getattr(config, option) or (option in FILTERS and not config.do_sample):
            return False
    return True
