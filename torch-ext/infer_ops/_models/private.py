"""Every private name of transformers, PEFT, kernels and torch that the adapters use, and every patch on them.

A new release may change any of these. `tests/hf/test_model_private.py` checks each.
"""

import contextlib
import functools
import inspect
import sys
import threading
import warnings
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor
from torch.nn import Module
from torch.utils import _pytree

AttentionFunction = Callable[..., Any]
Function = TypeVar("Function", bound=Callable[..., Any])

# These walk through nested tuples, lists and dicts.
tree_leaves = _pytree.tree_leaves
tree_map = _pytree.tree_map
tree_map_only = _pytree.tree_map_only


def constant_when_compiled(function: Function) -> Function:
    """`torch.compiler.assume_constant_result`, without the seconds that importing the compiler takes."""
    vars(function)["_dynamo_marked_constant"] = True
    return function


def marked_function(layer_class: Any) -> Any:
    """The function around which `kernels` has made this module class, or None."""
    forward = layer_class.forward
    if not getattr(forward, "__globals__", {}).get("__name__", "").startswith("kernels."):
        return None
    return inspect.getclosurevars(forward).nonlocals.get("func")


def attention_name(config: Any) -> str | None:
    return config._attn_implementation


def set_attention_name(config: Any, name: str) -> None:
    """Of this config alone, not of its sub-configs."""
    config._attn_implementation_internal = name


def uses_attention_interface(module_class: Any) -> bool:
    """Whether this class's own `forward` looks its attention function up."""
    return "ALL_ATTENTION_FUNCTIONS" in global_names(module_class)


def has_own_attention(config: Any) -> bool:
    """Whether the model of this config is known never to look an attention function up."""
    source = _modeling_module(config)
    return source is not None and not hasattr(source, "ALL_ATTENTION_FUNCTIONS")


def is_mamba_1(module: Module) -> bool:
    """Only that kind of mixer has a projection for its step sizes."""
    return hasattr(module, "dt_proj")


def eager_attention_of(module_class: Any) -> AttentionFunction | None:
    """The function that this class falls back on, which defines what its attention means."""
    for name, value in global_names(module_class).items():
        if name.endswith("eager_attention_forward"):
            return value
    return None


def global_names(module_class: Any) -> dict[str, Any]:
    """What the class's `forward` takes from its file."""
    forward = inspect.unwrap(getattr(module_class, "forward", object))
    if not inspect.isfunction(forward):
        return {}
    return {name: forward.__globals__[name] for name in forward.__code__.co_names if name in forward.__globals__}


def _modeling_module(config: Any) -> Any:
    name = type(config).__module__.replace(".configuration_", ".modeling_")
    return sys.modules.get(name) if ".modeling_" in name else None


@functools.cache
def refuse_unloadable_models(name: str, refuse: Callable[[Any], None]) -> None:
    """Some models pick an attention class from a table of their own, and would fail with a KeyError on our `name`.

    An image encoder of that kind keeps its default attention, so that the language model beside it can have ours.
    """
    from transformers import PreTrainedModel

    original = PreTrainedModel.get_correct_attn_implementation

    @functools.wraps(original)
    def checked(model: Any, requested_attention: Any, is_init_check: bool = False) -> Any:
        config = model.config
        if is_init_check and requested_attention == name and _has_attention_table(type(model)):
            reads_text = hasattr(config, "vocab_size")
            if has_own_attention(config) or (reads_text and config.sub_configs):
                refuse(config)
            if not reads_text and not config.sub_configs:
                message = f"{type(model).__name__} computes attention itself, so it does not use infer-ops"
                warnings.warn(message, stacklevel=1)
                requested_attention = None
        return original(model, requested_attention, is_init_check)

    PreTrainedModel.get_correct_attn_implementation = checked


def _has_attention_table(model_class: type) -> bool:
    source = sys.modules.get(model_class.__module__)
    return source is not None and any(key.endswith("ATTENTION_CLASSES") for key in vars(source))


def mask_terms(function: Callable[..., Any]) -> list[tuple[str, dict[str, Any]]]:
    """The conditions that a mask function joins with "and": the name of what made each, and the values it captured.

    Blocks of image tokens are listed too, although transformers joins them with "or". Their `beside` names
    the conditions on the other side of that.
    """
    if getattr(function, "__module__", None) != "transformers.masking_utils":
        return [("", {})]
    maker = function.__qualname__.partition(".")[0]
    cells = zip(function.__code__.co_freevars, function.__closure__ or (), strict=True)
    captured = {name: cell.cell_contents for name, cell in cells}
    if maker == "and_masks":
        return [term for part in captured["mask_functions"] for term in mask_terms(part)]
    if maker == "or_masks" and len(captured["mask_functions"]) == 2:
        base, overlay = map(mask_terms, captured["mask_functions"])
        if [name for name, _ in overlay] == ["blockwise_overlay"]:
            return [*base, (overlay[0][0], overlay[0][1] | {"beside": [name for name, _ in base]})]
    if maker == "remap_positions_for_packed_sequence":  # within a sequence, positions and indices differ by a constant
        return mask_terms(captured["mask_function"])
    return [(maker, captured)]


class AttentionWrapper:
    """While any thread is inside `installed()`, each attention function that a model looks up passes through `wrap`."""

    def __init__(self, wrap: Callable[[AttentionFunction], AttentionFunction]) -> None:
        self._wrap = wrap
        self._lock = threading.Lock()
        self._users = 0
        self._original: Any = None

    @contextlib.contextmanager
    def installed(self) -> Iterator[None]:
        from transformers import AttentionInterface

        with self._lock:
            if self._users == 0:
                original = AttentionInterface.get_interface
                self._original = original
                AttentionInterface.get_interface = lambda *args, **kwargs: self._wrap(original(*args, **kwargs))
            self._users += 1
        try:
            yield
        finally:
            with self._lock:
                self._users -= 1
                if self._users == 0:
                    AttentionInterface.get_interface = self._original


@functools.cache
def pass_usual_arguments_to(function: Callable[..., Any], is_hidden: Callable[[Any], bool] = lambda _: False) -> None:
    """transformers drops `streamer`, `assistant_model` and `tokenizer` when `custom_generate` is a function.

    `stop_strings` then fails for want of a tokenizer before that function runs, so it cannot mend this itself. Calls
    with any other `custom_generate`, or with none, are left as they are. The assistant travels as `draft_model`, since
    transformers would refuse one whose vocabulary is padded differently. Release 5.17 would also refuse drafts for
    a model with recurrent state, which only its own loop cannot take back. The keywords whose values pass `is_hidden`
    travel unseen by transformers, in a dict named `hidden_arguments`.
    """
    from transformers import GenerationMixin
    from transformers.generation import GenerationMode

    original = GenerationMixin._extract_generation_mode_kwargs
    original_validate = GenerationMixin._validate_generation_mode

    class OwnArguments(dict[str, Any]):
        pass

    @functools.wraps(original_validate)
    def validate(model: Any, mode: Any, config: Any, arguments: dict[str, Any]) -> Any:
        is_stateful = getattr(model, "_is_stateful", False)
        if isinstance(arguments, OwnArguments) and mode == GenerationMode.ASSISTED_GENERATION and is_stateful:
            mode = GenerationMode.SAMPLE if config.do_sample else GenerationMode.GREEDY_SEARCH
        return original_validate(model, mode, config, arguments)

    @functools.wraps(original)
    def extract(model: Any, custom_generate: Any, kwargs: dict[str, Any], *args: Any, **others: Any) -> Any:
        if getattr(custom_generate, "func", custom_generate) is not function:  # `func` is that of a partial
            return original(model, custom_generate, kwargs, *args, **others)
        arguments = original(model, None, kwargs, *args, **others)
        if "fuse" in kwargs:
            arguments["fuse"] = kwargs.pop("fuse")
        if "assistant_model" in arguments:
            arguments["draft_model"] = arguments.pop("assistant_model")
        if names := [name for name, value in kwargs.items() if is_hidden(value)]:
            arguments["hidden_arguments"] = {name: kwargs.pop(name) for name in names}
        return OwnArguments(arguments)

    GenerationMixin._extract_generation_mode_kwargs = extract
    GenerationMixin._validate_generation_mode = validate


def special_tokens(generation_config: Any) -> tuple[list[int], list[int]]:
    """The ids of EOS and of padding, as `generate` has prepared them."""
    return _ids(generation_config._eos_token_tensor), _ids(generation_config._pad_token_tensor)


def _ids(tensor: Any) -> list[int]:
    return [] if tensor is None else tensor.flatten().tolist()


def dropped_mask_width(generation_config: Any) -> int | None:
    """`generate` may drop an attention mask that is all ones."""
    return getattr(generation_config, "_mask_length", None)


def is_callers_cache(cache: Any) -> bool:
    """Any other is the empty one that `generate` makes."""
    return getattr(cache, "_is_user_defined", False)


def run_transformers_loop(model: Any, *args: Any, **kwargs: Any) -> Any:
    return type(model)._sample(model, *args, **kwargs)


def overrides_preparation(model: Any) -> bool:
    """Whether the model's class prepares the inputs of a step in a way of its own."""
    from transformers import GenerationMixin

    return type(model).prepare_inputs_for_generation is not GenerationMixin.prepare_inputs_for_generation


def chooses_own_positions(model: Any) -> bool:
    """Whether transformers' loop gives this model no `position_ids`."""
    model_class = type(model)
    if "position_ids" not in inspect.signature(model_class.forward).parameters:
        return True
    if not overrides_preparation(model) or foreign_override(model) is not None:
        return False
    zero = torch.zeros(1, 1, dtype=torch.int64, device=model.device)
    prepared = model_class.prepare_inputs_for_generation(model, zero, position_ids=zero, is_first_iteration=True)
    return prepared.get("position_ids") is None


def position_ids_for(model: Any, input_ids: Tensor, arguments: dict[str, Any]) -> Tensor:
    """Those that `generate` would give this prompt. It may change the model's `rope_deltas`."""
    positions: Tensor = model._prepare_position_ids_for_generation(input_ids, dict(arguments))
    return positions


def foreign_override(model: Any) -> str | None:
    """The name of a method that shapes each step, if code other than transformers' and PEFT's has replaced it."""
    for name in "prepare_inputs_for_generation", "_update_model_kwargs_for_generation":
        for method in unwrapped(getattr(model, name)), getattr(type(model), name):
            # A wrapper may have copied its original's `__module__`, but it keeps its own globals.
            source = getattr(getattr(method, "__func__", method), "__globals__", {}).get("__name__", "")
            if source.partition(".")[0] not in ("transformers", "peft"):
                return name
    return None


def unwrapped(function: Any) -> Any:
    """What `torch.compile` or a press has wrapped."""
    for name in "without_press", "_torchdynamo_orig_callable":
        if inspect.isfunction(function) and name in vars(function):
            return unwrapped(vars(function)[name])
    return function


class Hook(NamedTuple):
    function: Any
    key: int
    table: dict[int, Any]  # which holds it until it is removed
    is_before: bool
    takes_kwargs: bool

    @property
    def source(self) -> str:
        return getattr(getattr(self.function, "func", self.function), "__module__", None) or ""

    @property
    def is_torchs_own(self) -> bool:
        return self.source.startswith("torch.nn.utils")


def _hooks(module: Module) -> Iterator[Hook]:
    for key, function in list(module._forward_pre_hooks.items()):
        yield Hook(function, key, module._forward_pre_hooks, True, key in module._forward_pre_hooks_with_kwargs)
    for key, function in list(module._forward_hooks.items()):
        yield Hook(function, key, module._forward_hooks, False, key in module._forward_hooks_with_kwargs)


def user_hooks(module: Module) -> list[Hook]:
    """Without those of presses, of transformers' output capture, and of PEFT's `adapter_names`."""
    others = "transformers.utils.output_capturing", f"{__name__.rsplit('.', 2)[0]}.presses"
    return [hook for hook in _hooks(module) if not hook.source.startswith(others) and _adapter_names(hook) is None]


def add_hook(module: Module, like: Hook, function: Callable[..., Any]) -> None:
    register = module.register_forward_pre_hook if like.is_before else module.register_forward_hook
    register(function, with_kwargs=like.takes_kwargs)


def has_global_hooks() -> bool:
    return bool(torch.nn.modules.module._global_forward_hooks or torch.nn.modules.module._global_forward_pre_hooks)


def detach_copy(module: Module) -> None:
    """Takes from a module's copy the hooks and the compiled call that it came with."""
    for name, value in vars(module).items():
        if name.startswith(("_forward_", "_backward_")) and isinstance(value, dict):
            value.clear()
    vars(module).pop("_compiled_call_impl", None)
    vars(module).pop("_output_capturing_hooks_installed", None)  # so that transformers adds its own again
    vars(module).pop("prepare_inputs_for_generation", None)


def versions(tensors: list[Tensor]) -> list[int]:
    """They grow with each change in place."""
    return [tensor._version for tensor in tensors if not tensor.is_inference()]


def adapter_names(model: Module) -> list[str] | None:
    """Those that PEFT was given for the rows of this call. It passes them to its layers in hooks."""
    if "peft" not in sys.modules:
        return None
    for module in model.modules():
        for hook in _hooks(module) if module._forward_pre_hooks else ():
            if (names := _adapter_names(hook)) is not None:
                return names
    return None


def has_offset_adapter(model: Module) -> bool:
    """Whether PEFT turns an adapter on from some offset in each row, as for aLoRA."""
    hooks = (hook for module in model.modules() if module._forward_pre_hooks for hook in _hooks(module))
    return any(hook.source.startswith("peft") and _adapter_names(hook) is None for hook in hooks)


def _adapter_names(hook: Hook) -> list[str] | None:
    if hook.source.startswith("peft") and isinstance(hook.function, functools.partial):
        return hook.function.keywords.get("adapter_names")
    return None


def is_adapter_layer(module: Module) -> bool:
    return "_disable_adapters" in vars(module) and "_active_adapter" in vars(module)


def adapter_settings(model: Module) -> list[Any]:
    if "peft" not in sys.modules:
        return []
    layers: list[Any] = list(filter(is_adapter_layer, model.modules()))
    return [(layer.active_adapters, layer.disable_adapters, getattr(layer, "scaling", None)) for layer in layers]


class AdapterSwitch:
    """Sets the PEFT layers of a model's copy to one adapter. PEFT's own switch would also change the shared weights."""

    BASE = "__base__"

    def __init__(self, modules: Iterable[Module]) -> None:
        layers: list[Any] = list(filter(is_adapter_layer, modules))
        self._own_settings = {layer: (layer._active_adapter, layer._disable_adapters) for layer in layers}
        self._active: str | None = None
        self.exist = bool(layers)

    def activate(self, name: str | None) -> None:
        """None is the model's own setting."""
        if name == self._active:
            return
        self._active = "while it changes"
        for layer, settings in self._own_settings.items():
            if name is not None:
                if getattr(layer, "merged", False):
                    raise ValueError("adapter_names does not go with merged adapters: call unmerge_adapter() first")
                is_missing = name not in getattr(layer, "_adapters", [name])
                settings = [name], name == self.BASE or is_missing or settings[1]
            layer._active_adapter, layer._disable_adapters = settings
        self._active = name
