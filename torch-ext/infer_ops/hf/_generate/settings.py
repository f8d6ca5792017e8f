"""Reads a generation config, and refuses by name whatever the loop lacks."""

import numbers
from typing import Any, NamedTuple, NoReturn

from transformers import EosTokenCriteria, MaxLengthCriteria

PREFILL_CHUNK = 8192
MAX_DRAFTS = 255  # of `verify`
# transformers fills in the first, for drafts that end when the assistant is unsure. Ours have a fixed length.
THEIR_ASSISTANT_TOKENS, ASSISTANT_TOKENS = 20, 5

# Options that the loop lacks, each with the values besides None that turn it off.
LACKING: dict[str, tuple[Any, ...]] = {
    **dict.fromkeys(("constraints", "force_words_ids", "dola_layers", "bad_words_ids", "sequence_bias"), ()),
    **dict.fromkeys(("suppress_tokens", "begin_suppress_tokens"), ([],)),
    **dict.fromkeys(("forced_bos_token_id", "forced_eos_token_id"), ()),
    **dict.fromkeys(("exponential_decay_length_penalty", "watermarking_config", "compile_config", "cache_config"), ()),
    **dict.fromkeys(("assistant_early_exit", "assistant_ensemble_weight", "speculation_type", "max_cache_len"), ()),
    **dict.fromkeys(("no_repeat_ngram_size", "encoder_no_repeat_ngram_size", "penalty_alpha"), (0,)),
    **dict.fromkeys(("guidance_scale", "encoder_repetition_penalty"), (1,)),
    **dict.fromkeys(("output_scores", "output_logits", "output_attentions", "output_hidden_states"), (False,)),
    **dict.fromkeys(("use_mtp", "token_healing", "remove_invalid_values", "renormalize_logits"), (False,)),
    "use_cache": (True,),
    "cache_implementation": ("dynamic",),
}
LACKING_IN_SAMPLING = {"typical_p": (1,), "epsilon_cutoff": (0,), "eta_cutoff": (0,), "top_h": ()}
LACKING_WITH_ASSISTANT = {"num_assistant_tokens_schedule": ("constant",), "assistant_confidence_threshold": (0, 0.4)}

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
# Those that a config with an empty list makes, and where they keep it.
SUPPRESSING = {
    "SuppressTokensLogitsProcessor": "suppress_tokens",
    "SuppressTokensAtBeginLogitsProcessor": "begin_suppress_tokens",
}


class Settings(NamedTuple):
    sampler: dict[str, Any]  # options of `sample` and `verify`
    max_new: int
    min_new: int
    too_early: list[int]  # tokens that may not be among the first `min_new`
    eos: list[int]
    pad: int | None  # what follows a row's end. None if no token ends a row: all then run until all have stopped
    criteria: list[Any]  # the stopping criteria that the fields above do not cover
    drafts: int  # for each row and step; 0 without speculation
    ngram: int
    chunk: int


def refuse(what: str) -> NoReturn:
    raise NotImplementedError(f"infer-ops' generate does not support {what}")


def read(config: Any, processors: list[Any], criteria: list[Any], width: int, assistant: Any) -> Settings:
    """`width` is the prompt's, padding included, which transformers' lengths count."""
    _refuse_options(config, assistant)
    _refuse_processors(config, processors)
    names = ["repetition_penalty", *(("temperature", "top_k", "top_p", "min_p") if config.do_sample else ())]
    given = {name: getattr(config, name) for name in names if getattr(config, name) is not None}
    max_length = min(each.max_length for each in criteria if isinstance(each, MaxLengthCriteria))
    eos = [token for each in criteria if type(each) is EosTokenCriteria for token in _ids(each.eos_token_id)]
    return Settings(
        sampler={"temperature": float(bool(config.do_sample)), "repetition_penalty": 1.0} | given,
        max_new=max(min(max_length, 2**62) - width, 1),
        min_new=max(min(config.min_length or 0, 2**62) - width, 0),
        too_early=_ids(config._eos_token_tensor),
        eos=eos,
        pad=[*_ids(config._pad_token_tensor), *eos][0] if eos else None,
        criteria=[each for each in criteria if type(each) not in (MaxLengthCriteria, EosTokenCriteria)],
        drafts=_drafts(config, assistant),
        ngram=_count("max_matching_ngram_size", config.max_matching_ngram_size, 2),
        chunk=_count("prefill_chunk_size", config.prefill_chunk_size, PREFILL_CHUNK),
    )


def _refuse_options(config: Any, assistant: Any) -> None:
    if (config.num_beams or 1) > 1:
        refuse(f"beam search (num_beams={config.num_beams})")
    lacking = LACKING | (LACKING_IN_SAMPLING if config.do_sample else {})
    for name, off in (lacking | (LACKING_WITH_ASSISTANT if assistant is not None else {})).items():
        if (value := getattr(config, name, None)) is not None and value not in off:
            refuse(f"{name}={value!r}")


def _refuse_processors(config: Any, processors: list[Any]) -> None:
    """The caller's own come mixed with those that transformers made from the config."""
    remaining = dict(REPLACED)
    for processor in processors:
        name = getattr(processor, "__name__", type(processor).__name__)
        if name in SUPPRESSING and not getattr(processor, SUPPRESSING[name]).numel():
            continue
        if name == "PrefixConstrainedLogitsProcessor":
            refuse("prefix_allowed_tokens_fn")
        option, attribute = remaining.pop(name, ("", ""))
        if not option or getattr(processor, attribute) != getattr(config, option):
            refuse(f"a logits_processor ({name}): it samples as the generation config says")


def _drafts(config: Any, assistant: Any) -> int:
    if assistant is None:
        return _count("prompt_lookup_num_tokens", config.prompt_lookup_num_tokens, 0, MAX_DRAFTS)
    if config.prompt_lookup_num_tokens is not None:
        refuse("prompt_lookup_num_tokens together with assistant_model")
    count = config.num_assistant_tokens
    if count in (None, THEIR_ASSISTANT_TOKENS):
        count = assistant.generation_config.num_assistant_tokens
    return _count("num_assistant_tokens", count, ASSISTANT_TOKENS, MAX_DRAFTS)


def _count(name: str, value: Any, default: int, most: int | None = None) -> int:
    if value is None:
        return default
    if not isinstance(value, numbers.Integral) or int(value) < 1 or (most is not None and int(value) > most):
        raise ValueError(f"{name} must be an integer {f'from 1 to {most}' if most else 'of 1 or more'}, got {value!r}")
    return int(value)


def _ids(tokens: Any) -> list[int]:
    return [] if tokens is None else tokens.flatten().tolist()
