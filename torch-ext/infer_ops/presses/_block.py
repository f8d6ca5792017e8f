"""One `with press(model):` block. It belongs to the thread that entered it."""

import contextlib
import itertools
import threading
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module

from .._models.attention_call import model_type
from . import _masked
from ._layers import Inputs, Record, record
from ._observed import Observed, listening
from ._scene import with_call
from ._targets import Targets

TEXT_ARGUMENTS = "input_ids", "attention_mask", "position_ids", "cache_position", "labels", "logits_to_keep"

_numbers = itertools.count()
open_blocks: ContextVar[tuple["Block", ...]] = ContextVar("infer_ops_press_blocks", default=())


def is_model_running() -> bool:
    """Whether this thread is inside a call of a model that it has put a press on."""
    return any(block.depth for block in open_blocks.get())


def block_of(module: Module) -> "Block | None":
    """This thread's block on the model that has this module among its targets."""
    for block in open_blocks.get():
        if module in block.targets.entries or module in block.targets.attention:
            return block
    return None


class Block:
    def __init__(self, press: Any, targets: Targets) -> None:
        self.press = press
        self.acting = press  # what the press has made of itself for the latest prompt
        self.targets = targets
        self.number = next(_numbers)
        self.earlier_threads = set(threading.enumerate())
        self.depth = 0  # of nested calls of the model
        # These describe the current forward pass.
        self.in_forward = False
        self.real: Tensor | None = None  # False for padding in the layers' keys
        self.uneven_cache: Any = None  # the cache, if the model's mask does not fit all its layers
        self.given: Tensor | None = None  # the caller's mask
        self.positions: Tensor | None = None
        self.observed: dict[Module, Observed] = {}
        self.finished: set[Module] = set()

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        self.depth += 1
        try:
            yield
        finally:
            self.depth -= 1

    def forward(self, forward: Callable[..., Any], arguments: dict[str, Any]) -> Any:
        """Runs the outermost forward call."""
        arguments = self._line_up(arguments)
        self.in_forward = True
        try:
            with self.running(), listening(self._at_attention):
                return forward(**arguments)
        finally:
            self.in_forward = False
            self.uneven_cache = None
            self.acting = self.press
            self.observed.clear()
            self.finished.clear()

    @torch.no_grad()
    def after_attention(self, module: Any, args: tuple[Any, ...], kwargs: dict[str, Any], output: Any) -> None:
        observed = self.observed.pop(module, None)
        cache = _find_cache([*args, *kwargs.values()])
        if cache is None:
            return
        if module in self.finished:
            raise NotImplementedError(
                f"a press cannot serve {model_type(module)}, which runs a layer more than once in each forward pass. "
                "Run it without one"
            )
        if self.in_forward:
            self.finished.add(module)
        layer = _own_layers(cache, [module.layer_idx])[0]
        hidden_states = args[0] if args else kwargs["hidden_states"]
        tokens = hidden_states.shape[1]
        attentions = None
        if isinstance(output[1], Tensor) and output[1].dim() == 4:
            attentions = output[1]

        if kwargs.get("position_ids") is None:
            kwargs = kwargs | {"position_ids": self.positions}
        if observed is not None:
            if observed.keys is layer.keys:
                observed = observed._replace(keys=None, values=None)
            kwargs = with_call(kwargs, observed)
        elif self.acting._budgets:
            raise NotImplementedError(
                f"{type(self.press).__name__} cannot serve {model_type(module)}, which does not attend through "
                "transformers' attention interface. Use a press that keeps equally many tokens everywhere"
            )
        real = self.real
        if self.uneven_cache is not None:
            real = self._real_keys(record(layer), _held(layer), layer.keys)
        real_inputs = None
        if real is not None:
            real_inputs = real[..., -tokens:] if real.dim() == 2 else real[:, 0, -tokens:]
        inputs = Inputs(hidden_states, attentions, kwargs, real, real_inputs)
        is_prompt = _held(layer) == tokens and not record(layer).removed
        self.acting._after_attention(module, layer, inputs, is_prompt, self.number)

    def _at_attention(self, module: Any, observed: Observed) -> Tensor | None:
        if module not in self.targets.attention:
            return None
        if self.uneven_cache is None:
            self.observed.setdefault(module, observed)
            return None
        self.observed.setdefault(module, observed._replace(mask_rows=None))
        layer = self.uneven_cache.layers[module.layer_idx]
        return _masked.attend(module, observed, self._real_keys(record(layer), _held(layer), layer.keys))

    def _real_keys(self, past: Record, keys: int, like: Tensor) -> Tensor:
        """For a layer that has so many keys in this pass. It is shaped like the record's."""
        rows = like.shape[:1] if past.real is None else past.real.shape[:-1]
        real = torch.ones(*rows, keys, dtype=torch.bool, device=like.device)
        if self.given is not None:
            later = self.given[:, past.kept - keys :]
            real[..., past.kept :] = later if real.dim() == 2 else later[:, None]
        if past.real is not None:
            real[..., : past.kept] = past.real
        return real

    def _line_up(self, arguments: dict[str, Any]) -> dict[str, Any]:
        """Compression moves a row's padding, so the caller's mask no longer fits the keys that the cache holds."""
        inputs = arguments.get("input_ids")
        if inputs is None:
            inputs = arguments.get("inputs_embeds")
        if inputs is None:
            return arguments
        tokens = inputs.shape[1]
        cache = _find_cache(arguments.values())
        layer = self._first_layer(cache)
        past = record(layer)
        keys = _held(layer) + tokens
        self.positions = arguments.get("position_ids")
        if self.positions is None:
            self.positions = torch.arange(keys - tokens, keys, device=inputs.device)[None] + past.removed

        self.given = given = _padding_mask(arguments.get("attention_mask"), keys, past.removed)
        if cache is not None and any(record(each).is_uneven for each in cache.layers):
            if given is not None and given.shape[1] != keys + past.removed:
                raise ValueError(f"attention_mask must cover all {keys + past.removed} tokens so far, got {keys}")
            self.uneven_cache = cache
            return arguments
        real = self._real_keys(past, keys, inputs)
        self.real = None if real.all() else real
        if self.real is not None and self.targets.has_windows:
            raise NotImplementedError(
                "a press cannot line padding up for both full and sliding-window layers: use hf.CompressedCache"
            )
        if keys == tokens:
            self.acting = self.press._for_prompt(self.targets.entries[0], lambda: _rows_of_text(arguments, real))
        if not past.kept or (given is None and self.real is None):
            return arguments

        # The model skips the columns of the removed tokens, but some models count them to find positions.
        removed = real.new_ones(len(inputs), past.removed)
        if given is not None and given.shape[1] > keys:
            removed_real = given.to(real.device).sum(1, keepdim=True) - real.sum(1, keepdim=True)
            removed = torch.arange(past.removed, 0, -1, device=real.device) <= removed_real
        mask = torch.cat([removed, real], 1).long()
        return arguments | {"attention_mask": mask}

    def _first_layer(self, cache: Any) -> Any:
        """The first layer that the press works on, if it exists yet."""
        if cache is None:
            return None
        own = _own_layers(cache, [module.layer_idx for module in self.targets.attention])
        if self.targets.has_windows and cache.layer_class_to_replicate is not None:
            raise ValueError("this model has sliding-window layers, so pass DynamicCache(config=model.config)")
        lengths = sorted({_held(layer) for layer in own})
        if len(lengths) > 1 and not any(record(layer).is_uneven for layer in own):
            raise NotImplementedError(f"one mask serves all layers, so they must be equally long; got {lengths}")
        return own[0] if own else None


def _rows_of_text(arguments: dict[str, Any], real: Tensor) -> list[Tensor] | None:
    others = [value for name, value in arguments.items() if name not in TEXT_ARGUMENTS and isinstance(value, Tensor)]
    if arguments.get("input_ids") is None or any(other.any() for other in others):  # type ids are zero for text
        return None
    return [ids[own] for ids, own in zip(arguments["input_ids"], real, strict=True)]


def _find_cache(values: Any) -> Any:
    from transformers import Cache

    return next((value for value in values if isinstance(value, Cache)), None)


def _own_layers(cache: Any, indices: list[int]) -> list[Any]:
    from transformers.cache_utils import DynamicLayer

    from ._pressed import PressedLayer

    layers = getattr(cache, "layers", None)
    if layers is None or cache.offloading:
        raise NotImplementedError(f"a press needs a DynamicCache without offloading, got {type(cache).__name__}")
    own = [layers[index] for index in indices if index < len(layers)]
    if any(type(layer) not in (DynamicLayer, PressedLayer) for layer in own):
        raise NotImplementedError(f"a press needs a DynamicCache, got {type(cache).__name__}")
    return own


def _held(layer: Any) -> int:
    if layer is None or layer.keys is None or layer.keys.numel() == 0:
        return 0
    return layer.keys.shape[2]


def _padding_mask(mask: Any, keys: int, removed: int) -> Tensor | None:
    if mask is None:
        return None
    if not isinstance(mask, Tensor) or mask.dim() != 2:
        raise NotImplementedError("a press takes only a two-dimensional attention_mask")
    if mask.shape[1] not in (keys + removed, keys):
        raise ValueError(f"attention_mask must cover all {keys + removed} tokens so far, got {mask.shape[1]}")
    return mask.bool()
