"""Reads a prompt's images, video and sound with the model's own code, and hands them to its decoder step by step.

A multimodal model encodes its media, and calls a text decoder on the result. The *reader* runs a copy of the model on
the whole prompt, and stops it at the decoder's first layer. It does so with the media and without, and keeps what the
decoder was given wherever the two differ. Steps then run as text, and `with_media` puts those inputs back.
"""

import inspect
from collections.abc import Callable
from typing import Any, NamedTuple, NoReturn

import numpy as np
import torch
from torch import Tensor
from torch.nn import Module

from .._engine.media import Inputs, Media, TokenValues
from .._engine.step import upload
from . import interface, private
from .errors import NeedsTransformersLoop
from .hooks import Hooks
from .interface import Pass, StorePass, WindowMask
from .layer_kinds import text_config
from .patterns import Pattern, block_spans
from .tree import copy_tree, own_forward


class InputName(NamedTuple):
    argument: str  # of the decoder
    item: int | str | None  # within that list or dict. None for a tensor
    is_listed: bool  # it has a row for each token that a mask marks, as in DeepStack, and not for all tokens


def decoder_of(root: Any) -> Module | None:
    """None if the model has no text decoder apart from itself."""
    decoder = root.get_decoder() if root.config.sub_configs else None
    return None if decoder is root or decoder is root.base_model or not isinstance(decoder, Module) else decoder


def with_media(decoder: Module) -> Callable[..., Any]:
    """A `forward` for the decoder of a view."""
    forward = own_forward(decoder)

    def forward_with_media(*args: Any, **kwargs: Any) -> Any:
        current = interface.current.get()
        if isinstance(current, StorePass) and current.step.media:
            kwargs = _with_inputs(kwargs, current.step.media, current.step.tokens)
        return forward(*args, **kwargs)

    return forward_with_media


def _with_inputs(arguments: dict[str, Any], inputs: Inputs, tokens: Tensor) -> dict[str, Any]:
    changed: dict[str, Any] = {}
    for name, (places, values) in inputs.items():
        assert isinstance(name, InputName)
        value = values.to(tokens.device)
        if not name.is_listed:
            of_text = _leaves(arguments.get(name.argument)).get(name.item)
            if of_text is None:
                of_text = value.new_zeros(*tokens.shape, *value.shape[1:])
            columns = upload({"columns": places}, tokens.device)["columns"]
            value = of_text.flatten(0, 1).index_copy(0, columns, value).view(of_text.shape)
        if name.item is None:
            changed[name.argument] = value
        elif isinstance(name.item, int):
            changed.setdefault(name.argument, []).append(value)
        else:
            changed.setdefault(name.argument, {})[_key_of(name.item)] = value
    return arguments | changed


def _leaves(value: Any) -> dict[int | str | None, Any]:
    if isinstance(value, dict):
        return {str(key): each for key, each in value.items()}
    if isinstance(value, list | tuple):
        return dict(enumerate(value))
    return {} if value is None else {None: value}


def _key_of(item: str) -> int | str:
    """Some models have a dict from the numbers of layers."""
    return int(item) if item.isdigit() else item


class Stopped(Exception):
    pass


def _stop(*_: Any, **__: Any) -> NoReturn:
    raise Stopped


class ReadingPass(Pass):
    reads_blocks = True

    def __init__(self) -> None:
        super().__init__()
        self.patterns: list[Pattern] = []
        self.arguments: dict[str, Any] | None = None  # of the decoder

    def note_mask(self, pattern: Pattern) -> None:
        self.patterns.append(pattern)

    def attend(self, module: Module, q: Tensor, k: Tensor, v: Tensor, mask: Any, arguments: dict[str, Any]) -> Tensor:
        raise Stopped


class MediaReader:
    def __init__(self, model: Any, context: int) -> None:
        """The encoders keep the user's attention, and are not fused. A window of `context` or more is none."""
        from transformers.modeling_layers import GradientCheckpointingLayer

        copies = copy_tree(model)
        self.root: Any = copies[model]
        self._kind = model.config.model_type
        self._context = context
        self._adapters = private.AdapterSwitch(copies.values())
        decoder = decoder_of(self.root)
        if decoder is None:
            self._hand_over("has no text decoder apart from its encoders")
        self._decoder_names = set(inspect.signature(decoder.forward).parameters)

        # The hooks around the decoder run in the steps.
        Hooks({module: twin for module, twin in copies.items() if decoder not in twin.modules()}).may_edit = True
        for twin in copies.values():
            config = getattr(twin, "config", None)
            if type(config) in (type(model.config), type(text_config(model.config))):
                private.set_attention_name(config, interface.NAME)
                private.set_attention_name(text_config(config), interface.NAME)
        for layer in decoder.modules():
            if isinstance(layer, GradientCheckpointingLayer):
                layer.forward = _stop
        decoder.forward = _recording(decoder)

    def read(
        self, text: dict[str, Any], media: dict[str, Any], real: np.ndarray, adapter: str | None = None
    ) -> list[Media]:
        """One for each row, without its padding. `text` and `media` are arguments of the model."""
        self._adapters.activate(adapter)
        with_media = self._run(text | media)
        if text.get("input_ids") is not None:
            size = self.root.get_input_embeddings().num_embeddings
            text = text | {"input_ids": text["input_ids"] * (text["input_ids"] < size)}
        without = self._run(text)
        assert with_media.arguments is not None and without.arguments is not None

        inputs = self._differences(with_media.arguments, without.arguments, media, real.shape)
        block_ids, block_windows = self._blocks(with_media.patterns, real.shape)
        rows = []
        for row, is_real in enumerate(real):
            own = {name: _of_row(values, row, is_real) for name, values in inputs.items()}
            rows.append(Media(own, self._spans(block_ids[row, is_real]), block_windows))
        return rows

    def _run(self, arguments: dict[str, Any]) -> ReadingPass:
        current = ReadingPass()
        token = interface.current.set(current)
        try:
            self.root(**arguments, use_cache=False, return_dict=True)
        except Stopped:
            pass
        finally:
            interface.current.reset(token)
        if current.arguments is None or current.arguments.get("inputs_embeds") is None or not current.patterns:
            self._hand_over("does not give its decoder embeddings and a mask")
        return current

    def _differences(
        self, given: dict[str, Any], of_text: dict[str, Any], media: dict[str, Any], shape: tuple[int, ...]
    ) -> Inputs:
        """Places count through all rows of the padded batch."""
        if given["inputs_embeds"].shape[:2] != shape:
            self._hand_over("changes the length of the prompt")
        inputs: Inputs = {}
        others = {}
        for argument in sorted({*given, *of_text}):
            value, text_value = given.get(argument), of_text.get(argument)
            if _are_equal(value, text_value):
                continue
            leaves, text_leaves = _leaves(value), _leaves(text_value)
            if argument in ("attention_mask", "position_ids") or not text_leaves.keys() <= leaves.keys():
                self._hand_over(f"gives its decoder another {argument} for them")
            if all(isinstance(leaf, Tensor) and leaf.shape[:2] == shape for leaf in leaves.values()):
                places = _changed_places(leaves, text_leaves)
                for item, leaf in leaves.items():
                    inputs[InputName(argument, item, False)] = TokenValues(places, leaf.flatten(0, 1)[places])
            elif argument in self._decoder_names or argument not in media:  # any other only passes through
                others[argument] = leaves

        marked = [places for places, values in inputs.values() if values.dtype == torch.bool]
        for argument, leaves in others.items():
            for item, leaf in leaves.items():
                if len(marked) != 1 or not isinstance(leaf, Tensor) or leaf.shape[:1] != marked[0].shape:
                    self._hand_over(f"gives its decoder {argument}, which has no part for each token")
                inputs[InputName(argument, item, True)] = TokenValues(marked[0], leaf)
        return inputs

    def _blocks(self, patterns: list[Pattern], shape: tuple[int, ...]) -> tuple[np.ndarray, dict[int | None, bool]]:
        """The block of each token, and `Media.block_windows`."""
        rules: dict[int | None, set[bool | None]] = {}
        for pattern in patterns:
            window = pattern.window if pattern.window is not None and pattern.window < self._context else None
            is_bounded = None if pattern.block_ids is None else pattern.window_bounds_blocks and window is not None
            rules.setdefault(window, set()).add(is_bounded)
        ids = [pattern.block_ids for pattern in patterns if pattern.block_ids is not None]
        if any(len(each) > 1 for each in rules.values()) or not all(torch.equal(each, ids[0]) for each in ids):
            self._hand_over("has other blocks of tokens in each layer")
        block_windows = {window: rule for window, (rule,) in rules.items() if rule is not None}
        return (ids[0].cpu().numpy() if ids else np.full(shape, -1)), block_windows

    def _spans(self, block_ids: np.ndarray) -> np.ndarray:
        spans = block_spans(torch.from_numpy(block_ids)[None])
        if spans is None:
            self._hand_over("has blocks of tokens that are not in one piece")
        return np.unique(spans[0].numpy()[block_ids >= 0], axis=0)

    def _hand_over(self, cause: str) -> NoReturn:
        raise NeedsTransformersLoop(f"inputs other than text on {self._kind}, which {cause}")


def _recording(decoder: Module) -> Callable[..., Any]:
    forward = own_forward(decoder)

    def record(*args: Any, **kwargs: Any) -> Any:
        current = interface.current.get()
        assert isinstance(current, ReadingPass)
        current.arguments = kwargs
        return forward(*args, **kwargs)

    return record


def _are_equal(first: Any, second: Any) -> bool:
    """Masks that were described are compared later, by their patterns."""
    first_leaves, second_leaves = _leaves(first), _leaves(second)
    if any(isinstance(leaf, WindowMask) for leaf in first_leaves.values()):
        return all(leaf is None or isinstance(leaf, WindowMask) or leaf.dim() == 2 for leaf in first_leaves.values())
    if first_leaves.keys() != second_leaves.keys():
        return False
    for item, leaf in first_leaves.items():
        other = second_leaves[item]
        if isinstance(leaf, Tensor) and isinstance(other, Tensor):
            if not torch.equal(leaf, other):
                return False
        elif leaf is not other and (type(leaf) not in (int, float, str) or leaf != other):
            return False
    return True


def _changed_places(leaves: dict[Any, Tensor], text_leaves: dict[Any, Tensor]) -> np.ndarray:
    """An input that text does not have counts as zeros there."""
    changes = [(leaf != text_leaves.get(item, 0)).reshape(leaf.shape[:2].numel(), -1) for item, leaf in leaves.items()]
    return np.flatnonzero(torch.stack([change.any(1) for change in changes]).any(0).cpu().numpy())


def _of_row(inputs: TokenValues, row: int, is_real: np.ndarray) -> TokenValues:
    rows, columns = np.divmod(inputs.places, len(is_real))
    own = np.flatnonzero((rows == row) & is_real[columns])
    return TokenValues((is_real.cumsum() - 1)[columns[own]], inputs.values[own])
