"""Every private name of transformers and PEFT that the package uses, and every patch that it puts on them.

A new release may change any of these. `tests/hf/test_model_private.py` checks each.
"""

import contextlib
import functools
import inspect
import sys
import threading
from collections.abc import Callable, Iterator
from typing import Any

AttentionFunction = Callable[..., Any]


def attention_name(config: Any) -> str | None:
    return config._attn_implementation


def set_attention_name(config: Any, name: str) -> None:
    """Of this config alone, not of its sub-configs."""
    config._attn_implementation = {"": name}


def uses_attention_interface(module_class: Any) -> bool:
    """Whether this class's own `forward` looks its attention function up."""
    return "ALL_ATTENTION_FUNCTIONS" in global_names(module_class)


def has_own_attention(config: Any) -> bool:
    """Whether the model of this config is known never to look an attention function up."""
    source = _modeling_module(config)
    return source is not None and not hasattr(source, "ALL_ATTENTION_FUNCTIONS")


def eager_attention_of(module_class: Any) -> AttentionFunction | None:
    """The function that this class falls back on, which defines what its attention means."""
    for name, value in global_names(module_class).items():
        if name.endswith("eager_attention_forward"):
            return value
    return None


def global_names(module_class: Any) -> dict[str, Any]:
    """What the class's `forward` takes from its file."""
    forward = inspect.unwrap(module_class.forward)
    if not inspect.isfunction(forward):
        return {}
    return {name: forward.__globals__[name] for name in forward.__code__.co_names if name in forward.__globals__}


def _modeling_module(config: Any) -> Any:
    name = type(config).__module__.replace(".configuration_", ".modeling_")
    return sys.modules.get(name) if ".modeling_" in name else None


@functools.cache
def refuse_unloadable_models(name: str, refuse: Callable[[Any], None]) -> None:
    """Some models pick an attention class from a table of their own, and would fail with a KeyError on our `name`."""
    from transformers import PreTrainedModel

    original = PreTrainedModel.get_correct_attn_implementation

    @functools.wraps(original)
    def checked(model: Any, requested_attention: Any, is_init_check: bool = False) -> Any:
        source = sys.modules.get(type(model).__module__)
        has_table = source is not None and any(key.endswith("ATTENTION_CLASSES") for key in vars(source))
        would_use_it = has_own_attention(model.config) or bool(model.config.sub_configs)
        if is_init_check and requested_attention == name and has_table and would_use_it:
            refuse(model.config)
        return original(model, requested_attention, is_init_check)

    PreTrainedModel.get_correct_attn_implementation = checked


def mask_terms(function: Callable[..., Any]) -> list[tuple[str, dict[str, Any]]]:
    """The conditions that a mask function joins with "and": the name of what made each, and the values it captured."""
    if getattr(function, "__module__", None) != "transformers.masking_utils":
        return [("", {})]
    maker = function.__qualname__.partition(".")[0]
    cells = zip(function.__code__.co_freevars, function.__closure__ or (), strict=True)
    captured = {name: cell.cell_contents for name, cell in cells}
    if maker == "and_masks":
        return [term for part in captured["mask_functions"] for term in mask_terms(part)]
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
                original = self._original = AttentionInterface.get_interface
                AttentionInterface.get_interface = lambda *args, **kwargs: self._wrap(original(*args, **kwargs))
            self._users += 1
        try:
            yield
        finally:
            with self._lock:
                self._users -= 1
                if self._users == 0:
                    AttentionInterface.get_interface = self._original
