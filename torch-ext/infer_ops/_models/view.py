"""The model view: a copy of the user's module tree that shares its weights, and attends through a store.

The user's model and config are never changed, so other threads may use them meanwhile.
"""

import contextlib
import inspect
import sys
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._engine.request import RopeRule, Variant
from .._engine.step import Step
from .._engine.stores.base import LayerSpec, MixerSpec, Store
from . import fusions, interface, latent, media, mixers, private, probe, rotary, temperature
from .errors import ADVICE, FEATURE, NeedsTransformersLoop, refuse
from .hooks import HookEdited, Hooks
from .interface import Pass, StorePass
from .layer_kinds import Kind, is_recurrent, layer_kinds, require_kinds, text_config, window_sizes
from .tree import copy_tree

ALLOWED_KINDS = {Kind.FULL, Kind.WINDOW, Kind.CHUNKED, Kind.SHARED, Kind.STATELESS, *mixers.STATEFUL_KINDS}
OUTPUT_FLAGS = "output_attentions", "output_hidden_states", "output_router_logits"
MOST_PROBED_ROWS = 16
MOST_PROBED_TOKENS = 4096


class ModelSpec(NamedTuple):
    layers: list[LayerSpec]
    paged_layers: list[LayerSpec]  # the same, but with latents in place of the keys and values made from them
    vocabulary: int  # of the logits
    context: int  # the positions that the model declares
    rope: RopeRule
    mixers: list[MixerSpec]
    counts_padding_from: int  # from this length of a padded batch on, its padding changes the results


def check_model(model: Any, device: torch.device) -> None:
    """Refuses what can be told without running the model."""
    config = text_config(model.config)
    kind = model.config.model_type
    if not model.config.is_encoder_decoder and private.has_own_attention(config) and not is_recurrent(config):
        refuse(f"{kind}, which does not attend through transformers' attention interface")
    require_kinds(model.config, ALLOWED_KINDS, FEATURE, ADVICE)
    if not getattr(config, "is_causal", True):
        refuse(f"models that are not causal decoders ({kind})")
    devices = {str(device), *(str(weight.device) for weight in model.parameters())}
    if len(devices) > 1:
        refuse(f"weights on more than one device ({', '.join(sorted(devices))})")


class ModelView:
    def __init__(self, model: Any, fuse: bool = True) -> None:
        self.device = model.device
        check_model(model, self.device)
        interface.register()
        copies = copy_tree(model)
        self.root: Any = copies[model]
        self.kind = model.config.model_type
        self.hooks = Hooks(copies)
        self.batch_shape = 2, 8  # of the caller's prompt, which editing hooks are tried on
        self._adapters = private.AdapterSwitch(copies.values())
        self.has_adapters = self._adapters.exist
        self._variant = Variant()
        self._columns = torch.zeros(())
        self._selects_logits = "logits_to_keep" in inspect.signature(self.root.forward).parameters
        self._no_padding = torch.ones((), dtype=torch.bool, device=self.device)

        for twin in copies.values():
            self._set_config(getattr(twin, "config", None))
        config = text_config(self.root.config)
        rope = rotary.rope_rule(model, config)
        if rope != RopeRule():
            for twin in filter(rotary.is_rotary, copies.values()):
                twin.forward = rotary.RotaryForLength(twin, rope, self._rope_length)
        mixers.install(copies.values(), layer_kinds(config))
        latent.install(copies.values(), self.hooks.hooked)
        counts_padding_from = temperature.install(copies.values(), lambda: self._columns)
        if (decoder := media.decoder_of(self.root)) is not None:
            decoder.forward = media.with_media(decoder)
        self.spec = self._find_spec(config, rope, counts_padding_from)
        self._own_forwards = {twin: vars(twin).get("forward") for twin in copies.values()}
        self.fused = self._fuse() if fuse else {}  # the kind of each fusion, by its module's name

    def __call__(self, step: Step, store: Store) -> Tensor:
        """The logits `[B, kept, V]`."""
        try:
            return self._run(step, store)
        except HookEdited:
            self._check_editing_hooks()
        try:
            return self._run(step, store)
        except IndexError as error:
            raise NeedsTransformersLoop("a hook that counts on the rows or offsets of a padded batch") from error

    def forward(self, step: Step, current: Pass) -> Tensor:
        self._variant = step.variant
        self._columns = step.tensors.get("columns", step.positions)
        self._adapters.activate(step.variant.adapter)
        arguments: dict[str, Any] = {"input_ids": step.tokens}
        if step.embeds is not None:
            arguments = {"inputs_embeds": step.embeds}
        if self._selects_logits:
            arguments["logits_to_keep"] = 0 if step.keep is None else step.keep
        # Without a mask, transformers would search the positions for packed sequences, and sync.
        arguments["attention_mask"] = self._no_padding.expand_as(step.tokens)

        token = interface.current.set(current)
        try:
            logits = self.root(**arguments, position_ids=step.positions, use_cache=False, return_dict=True).logits
        finally:
            interface.current.reset(token)
        if self._selects_logits or step.keep is None:
            return logits
        return logits[:, step.keep]

    @contextlib.contextmanager
    def unfused(self) -> Iterator[None]:
        """Inside, every module runs as it is."""
        modules = [self.root.get_submodule(name) for name in self.fused]
        fused_forwards = [module.forward for module in modules]
        try:
            for module in modules:
                del module.forward
                if self._own_forwards[module] is not None:
                    module.forward = self._own_forwards[module]
            yield
        finally:
            for module, forward in zip(modules, fused_forwards, strict=True):
                module.forward = forward

    def _run(self, step: Step, store: Store) -> Tensor:
        current = StorePass(step, store)
        logits = self.forward(step, current)
        if current.layers != len(self.spec.layers):
            refuse(f"{self.kind}, whose layers do not attend the same way in each forward pass")
        return logits

    def _rope_length(self) -> int:
        return self._variant.rope_length

    def _set_config(self, config: Any) -> None:
        from transformers import PreTrainedConfig

        if isinstance(config, PreTrainedConfig) and private.attention_name(config) != interface.NAME:
            for flag in OUTPUT_FLAGS:
                if getattr(config, flag, False):
                    setattr(config, flag, False)
            private.set_attention_name(config, interface.NAME)
            for name in config.sub_configs:
                self._set_config(getattr(config, name, None))

    def _repeating_step(self, rows: int, width: int) -> Step:
        vocabulary = getattr(text_config(self.root.config), "vocab_size", 0)
        return probe.repeating_step(rows, width, vocabulary, self.device)

    def _fuse(self) -> dict[str, str]:
        """A global hook watches every module, and autocast changes what each computes."""
        if private.has_global_hooks() or torch.is_autocast_enabled(self.device.type):
            return {}
        self.hooks.are_muted = True
        try:
            return fusions.fuse(self.root, self.hooks.hooked, self._repeating_step(2, 3), self.forward)
        finally:
            self.hooks.are_muted = False

    def _probe(self, rows: int, width: int) -> tuple[probe.ProbePass, list[list[Tensor]]]:
        step = self._repeating_step(rows, width)
        current = probe.ProbePass()
        logits = self.forward(step, current)
        return current, probe.results_by_token(current, step, logits)

    def _find_spec(self, config: Any, rope: RopeRule, counts_padding_from: int) -> ModelSpec:
        self.hooks.are_muted = True
        try:
            probed, results = self._probe(2, 3)
        except (NotImplementedError, torch.OutOfMemoryError):
            raise
        except Exception as error:
            cause = f"{type(error).__name__}: {error}"
            refuse(f"{self.kind}, which cannot run on text alone and without a cache of transformers' ({cause})")
        finally:
            self.hooks.are_muted = False

        if not probed.mixers and not set(mixers.STATEFUL_KINDS).isdisjoint(layer_kinds(config)):
            refuse(f"{self.kind}, whose recurrent layers keep their state outside transformers' cache")
        if len(set(probed.mixers)) < len(probed.mixers):
            refuse(f"{self.kind}, which runs a layer more than once, and keeps a recurrent state for it")
        if not probed.calls and not probed.mixers:
            refuse(f"{self.kind}, which does not attend through transformers' attention interface")
        if not probe.are_alike(results):
            if self.root.training:
                refuse("dropout, or another random layer", "Call model.eval()")
            refuse(f"{self.kind}, which mixes tokens outside attention, or takes no positions from position_ids")
        context = getattr(config, "max_position_embeddings", None) or sys.maxsize
        layers = probed.layer_specs(context)
        if layers and not getattr(config, "rope_parameters", None) and private.chooses_own_positions(self.root):
            raise NeedsTransformersLoop(f"{self.kind}, which numbers its positions itself")
        if any(window_sizes(config)) and not any(layer.window for layer in layers):
            raise NeedsTransformersLoop(f"{self.kind}, whose sliding window is in its cache and not in its mask")
        if len({call.module for call in probed.calls}) < len(layers):
            self._check_repeated_layers()
        return ModelSpec(
            layers=layers,
            paged_layers=probed.with_latents(layers),
            vocabulary=results[0][-1].shape[1],
            context=context,
            rope=rope,
            mixers=[mixer.spec for mixer in probed.mixers],
            counts_padding_from=counts_padding_from,
        )

    def _check_repeated_layers(self) -> None:
        token = torch.ones(1, 1, dtype=torch.int64, device=self.device)
        self.hooks.are_muted = True
        try:
            keeps_keys = probe.keeps_keys_of_each_call(self.root, token)
        finally:
            self.hooks.are_muted = False
        if not keeps_keys:
            raise NeedsTransformersLoop(f"{self.kind}, which runs a layer more than once and caches only one run")

    def _check_editing_hooks(self) -> None:
        """Raises unless they treat every token alike, in a prompt and in a decode step."""
        rows = min(max(self.batch_shape[0], 2), MOST_PROBED_ROWS)
        width = min(max(self.batch_shape[1], 3), MOST_PROBED_TOKENS // rows)
        editors = set(self.hooks.editors)
        self.hooks.editors.clear()
        self.hooks.may_edit = True
        try:
            _, in_prompt = self._probe(rows, width)
            _, in_step = self._probe(rows, 1)
            is_tokenwise = (
                probe.are_alike(in_prompt) and probe.are_alike(in_step) and probe.are_alike(in_prompt, in_step)
            )
        except (IndexError, RuntimeError):
            is_tokenwise = False
        if not is_tokenwise or not editors <= self.hooks.editors:
            self.hooks.may_edit = False
            raise NeedsTransformersLoop("a hook whose edit depends on a token's row or offset")
