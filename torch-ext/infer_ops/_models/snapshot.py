"""Notices when a model has changed since its view was made, and tells whether stored pages are still its own."""

import hashlib
import json
import operator
import types
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module

from . import private
from .layer_kinds import text_config

CONTAINERS = dict, list, set
PLAIN = bool, int, float, str, type(None)
# Settings that a view does not use, and that ordinary calls change.
UNUSED = frozenset(("generation_config", "rope_deltas", "prepare_inputs_for_generation", "name_or_path"))
# Fields of a config that change the keys and values, though they change no weight.
POSITION_FIELDS = "rope_parameters", "sliding_window", "layer_types", "max_position_embeddings"

_dtype_and_shape = operator.attrgetter("dtype", "shape")


class Snapshot:
    """Holds a shallow copy of every attribute of every module and config, so that one comparison checks them all.

    It must not keep the model alive, so it holds nothing of the model's own methods.
    """

    def __init__(self, model: Module) -> None:
        self._live: list[Any] = []
        self._copies: list[Any] = []
        self._empty: list[Any] = []  # most are tables of hooks, and testing them is quicker than comparing them
        self._seen: set[int] = set()
        self._in_part: list[tuple[dict[str, Any], dict[str, Any]]] = []  # attributes with an unused one among them
        for module in model.modules():
            attributes = vars(module)
            if module is not model and "rope_deltas" in attributes:
                self._in_part.append((attributes, _used(attributes)))
                for value in _used(attributes).values():
                    self._watch(value)
            elif module is not model:
                self._watch(attributes)
        for value in _own_attributes(model).values():
            self._watch(value)
        self._own = _own_attributes(model)
        self._classes = list({type(module) for module in model.modules()})
        self._tensors = [*model.parameters(), *model.buffers()]
        self._environment = self._read_environment()

    def matches(self, model: Module) -> bool:
        try:
            is_same = self._live == self._copies and self._own == _own_attributes(model)
            is_same = is_same and all(_used(live) == copy for live, copy in self._in_part)
        except (RuntimeError, ValueError):  # two different tensors were compared
            return False
        return is_same and not any(self._empty) and self._environment == self._read_environment()

    def _watch(self, value: Any) -> None:
        from transformers import PreTrainedConfig

        if isinstance(value, PreTrainedConfig):
            value = vars(value)
        if not isinstance(value, CONTAINERS) or id(value) in self._seen:
            return
        self._seen.add(id(value))
        if not value:
            self._empty.append(value)
            return
        self._live.append(value)
        self._copies.append(value.copy())
        for each in value.values() if isinstance(value, dict) else value:
            self._watch(each)

    def _read_environment(self) -> list[Any]:
        """Where and how the weights are stored, the code that runs on them, and torch's modes."""
        device = self._tensors[0].device.type
        return [
            list(map(Tensor.data_ptr, self._tensors)),
            list(map(_dtype_and_shape, self._tensors)),  # a converted weight may get the address of the old one
            list(map(Tensor.stride, self._tensors)),
            [(each.forward, private.global_names(each)) for each in self._classes],
            torch.is_autocast_enabled(device) and torch.get_autocast_dtype(device),
            torch.backends.cuda.matmul.fp32_precision,
            private.has_global_hooks(),
        ]


def _used(attributes: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in attributes.items() if name not in UNUSED}


def _own_attributes(model: Module) -> dict[str, Any]:
    return {name: _identity(value) if callable(value) else value for name, value in _used(vars(model)).items()}


def _identity(function: Any) -> int:
    function = private.unwrapped(function)
    return id(function.__func__ if isinstance(function, types.MethodType) else function)


def settings_digest(model: Module) -> str:
    """Of the plain attributes of all modules, and their classes. It is comparable only within one process."""
    found = []
    for module in model.modules():
        attributes = {name: value for name, value in vars(module).items() if name not in UNUSED and _is_plain(value)}
        found.append((type(module), id(type(module).forward), attributes))
    config = {name: value for name, value in vars(text_config(model.config)).items() if not name.startswith("_")}
    return hashlib.sha256(repr([found, config]).encode()).hexdigest()


def _is_plain(value: Any) -> bool:
    if isinstance(value, dict):
        return bool(value) and all(map(_is_plain, value.values()))
    if isinstance(value, list | tuple):
        return all(map(_is_plain, value))
    return isinstance(value, PLAIN)


def weights_digest(model: Module) -> str:
    """Of the weights' bits, the active adapters and the positions. It is the same in any process, and is saved.

    It reads every weight, since an edit through `.data` leaves no other trace.
    """
    sums = torch.cat([_row_sums(weight.detach()) for weight in model.parameters()])
    places = torch.arange(len(sums), device=sums.device)
    checksum = int((sums * (2 * places + 1)).sum())  # it wraps around, alike on every device
    config = text_config(model.config)
    positions = [getattr(config, name, None) for name in POSITION_FIELDS]
    text = json.dumps([checksum, positions, private.adapter_settings(model)], sort_keys=True, default=str)
    return hashlib.sha256(text.encode()).hexdigest()


def _row_sums(weight: Tensor) -> Tensor:
    if type(weight) is not Tensor:  # a quantised weight, which only its own class can read
        weight = weight.dequantize()
    data = weight.contiguous().view(-1).view(torch.uint8)
    if len(data) % 8 or data.storage_offset() % 8:
        data = torch.nn.functional.pad(data, (0, -len(data) % 8)).clone()
    words = data.view(torch.int64)
    if weight.dim() > 1 and len(words) and len(words) % len(weight) == 0:
        return words.view(len(weight), -1).sum(1)
    return words.sum(0, keepdim=True)
