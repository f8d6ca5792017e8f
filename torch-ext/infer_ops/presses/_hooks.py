"""Hooks a press into a model, and keeps positions and masks right while the cache is shorter than the text."""

import contextlib
import functools
import inspect
import itertools
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module

from ._layers import Inputs, open_blocks, record
from ._models import find_attention

# With these, a first forward pass is not the whole prompt, or is more than that.
UNSUPPORTED = "prefill_chunk_size", "assistant_model", "prompt_lookup_num_tokens", "assistant_early_exit"

_blocks = itertools.count()


@contextlib.contextmanager
def hooked(press: Any, model: Any) -> Iterator[None]:
    decoder, modules = find_attention(model)
    if decoder in open_blocks:
        raise ValueError("this model is already inside a press's block, and presses do not nest")
    press.post_init_from_model(model)
    hooks = Hooks(press, decoder, modules)
    with contextlib.ExitStack() as stack:
        open_blocks.add(decoder)
        stack.callback(open_blocks.discard, decoder)
        stack.enter_context(decoder.register_forward_pre_hook(hooks.before_model, with_kwargs=True))
        for module in modules:
            stack.enter_context(module.register_forward_hook(hooks.after_attention, with_kwargs=True))
            if not hasattr(module, "rotary_emb"):
                stack.enter_context(_attribute(module, "rotary_emb", getattr(decoder, "rotary_emb", None)))
        if hasattr(model, "generate") and modules:
            for name in "generate", "prepare_inputs_for_generation":
                stack.enter_context(_attribute(model, name, hooks.with_whole_lengths(getattr(model, name))))
            stack.enter_context(_attribute(model, "generate", _checked(model, model.generate)))
        yield


class Hooks:
    def __init__(self, press: Any, decoder: Any, modules: list[Any]) -> None:
        self.press, self.indices = press, [module.layer_idx for module in modules]
        self.has_windows = len(modules) < len(decoder.layers)
        self.names = list(inspect.signature(decoder.forward).parameters)
        self.block = next(_blocks)
        self.real: Tensor | None = None  # of the current forward pass: False for padding in the layers' keys

    def before_model(self, decoder: Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if not self.indices:
            return None
        kwargs = dict(zip(self.names, args, strict=False)) | kwargs
        inputs = kwargs.get("inputs_embeds") if kwargs.get("input_ids") is None else kwargs["input_ids"]
        if inputs is None:
            return None
        layer, tokens = self._first_layer(_cache(kwargs)), inputs.shape[1]
        stored, past = 0 if layer is None else layer.get_seq_length(), record(layer)
        mask = _padding(kwargs.get("attention_mask"), stored + tokens, past.removed)
        if past.kept:
            later = inputs.new_ones(len(inputs), stored + tokens - past.kept, dtype=torch.bool)
            earlier = later.new_ones(len(inputs), past.kept) if past.real is None else past.real.to(later.device)
            later = later if mask is None else mask[:, past.kept - stored - tokens :].to(later.device)
            mask = torch.cat([earlier, later], 1)
        self.real = None if mask is None or bool(mask.all()) else mask
        if self.real is not None and self.has_windows:
            raise NotImplementedError(
                "a press cannot line padding up for both full and sliding-window layers: use hf.CompressedCache"
            )
        if past.kept:
            kwargs["attention_mask"] = self.real
            if kwargs.get("position_ids") is None:
                kwargs["position_ids"] = torch.arange(tokens, device=inputs.device)[None] + (stored + past.removed)
        return (), kwargs

    @torch.no_grad()
    def after_attention(self, module: Any, args: tuple[Any, ...], kwargs: dict[str, Any], output: Any) -> None:
        cache = _cache(kwargs)
        if cache is None:
            return
        layer, hidden_states = cache.layers[module.layer_idx], args[0] if args else kwargs["hidden_states"]
        tokens = hidden_states.shape[1]
        attentions = output[1] if isinstance(output[1], Tensor) and output[1].dim() == 4 else None
        inputs = Inputs(
            hidden_states, attentions, kwargs, self.real, None if self.real is None else self.real[:, -tokens:]
        )
        self.press._after_attention(module, layer, inputs, layer.get_seq_length() == tokens, self.block)

    def with_whole_lengths(self, method: Any) -> Any:
        """`generate` takes a cache's length for the tokens that it has seen, and would feed the rest again."""

        @functools.wraps(method)
        def wrapped(*args: Any, **kwargs: Any) -> Any:
            cache = _cache(kwargs)
            if cache is None or not record(self._first_layer(cache)).removed:
                return method(*args, **kwargs)
            layers = cache.layers
            with (
                _attribute(cache, "get_query_offset", lambda layer_idx=0: layers[layer_idx].get_seq_length()),
                _attribute(cache, "get_seq_length", lambda layer_idx=0: _seen(layers[layer_idx])),
            ):
                return method(*args, **kwargs)

        return wrapped

    def _first_layer(self, cache: Any) -> Any:
        """The first layer that the press works on, if it exists yet."""
        from transformers.cache_utils import DynamicLayer

        from ._pressed import PressedLayer

        if cache is None:
            return None
        layers = getattr(cache, "layers", None)
        if layers is None or getattr(cache, "offloading", False):
            raise NotImplementedError(f"a press needs a DynamicCache without offloading, got {type(cache).__name__}")
        if self.has_windows and getattr(cache, "layer_class_to_replicate", None) is not None:
            raise ValueError("this model has sliding-window layers, so pass DynamicCache(config=model.config)")
        own = [layers[index] for index in self.indices if index < len(layers)]
        for layer in own:
            if type(layer) not in (DynamicLayer, PressedLayer):
                raise NotImplementedError(
                    f"a press needs a DynamicCache, got {type(cache).__name__} with a {type(layer).__name__}"
                )
        if len(lengths := {layer.get_seq_length() for layer in own}) > 1:
            raise NotImplementedError(
                f"one mask serves all layers, so they must be equally long; got {sorted(lengths)}"
            )
        return own[0] if own else None


def _checked(model: Any, generate: Any) -> Any:
    @functools.wraps(generate)
    def wrapped(*args: Any, **kwargs: Any) -> Any:
        config = (args[1] if len(args) > 1 else kwargs.get("generation_config")) or model.generation_config
        for name in UNSUPPORTED:
            if kwargs.get(name, getattr(config, name, None)) is not None:
                advice = ": use hf.CompressedCache" if name == "prefill_chunk_size" else ""
                raise NotImplementedError(f"a press does not go with {name}{advice}")
        return generate(*args, **kwargs)

    return wrapped


def _cache(kwargs: dict[str, Any]) -> Any:
    return kwargs.get("past_key_values") if kwargs.get("cache") is None else kwargs["cache"]


def _seen(layer: Any) -> int:
    return layer.get_seq_length() + record(layer).removed


def _padding(mask: Any, keys: int, removed: int) -> Tensor | None:
    if mask is None:
        return None
    if not isinstance(mask, Tensor) or mask.dim() != 2:
        raise NotImplementedError("a press takes only a two-dimensional attention_mask")
    if mask.shape[1] not in (keys + removed, keys):
        raise ValueError(f"attention_mask must cover all {keys + removed} tokens so far, got {mask.shape[1]}")
    return mask.bool()


@contextlib.contextmanager
def _attribute(owner: Any, name: str, value: Any) -> Iterator[None]:
    """Set on the instance itself, so that a module does not adopt another as its child."""
    own = vars(owner)
    earlier = {name: own[name]} if name in own else {}
    own[name] = value
    try:
        yield
    finally:
        own.pop(name, None)
        own.update(earlier)
