"""Hooks a model while any thread has a press on it. The hooks hold no state, and act only for such a thread."""

import contextlib
import functools
import inspect
import threading
import warnings
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from torch.nn import Module

from ._block import Block, block_of, open_blocks
from ._targets import Targets, find_targets

# With these, a first forward pass is not the whole prompt, or is more than that.
UNSUPPORTED = "prefill_chunk_size", "assistant_model", "prompt_lookup_num_tokens", "assistant_early_exit"


@dataclass
class Installation:
    hooks: contextlib.ExitStack
    blocks: list[Block]


_lock = threading.Lock()
_installations: dict[Module, Installation] = {}  # by the innermost of the model's entries


@contextlib.contextmanager
def hooked(press: Any, model: Any) -> Iterator[None]:
    targets = find_targets(model)
    if any(block_of(module) for module in targets.attention):
        raise ValueError("this model is already inside a press's block, and presses do not nest")
    press.post_init_from_model(model)
    if not targets.attention:
        yield
        return

    block = Block(press, targets)
    decoder = targets.entries[-1]
    with _lock:
        if decoder not in _installations:
            _installations[decoder] = Installation(_install(targets), [])
        _installations[decoder].blocks.append(block)
    open_blocks.set((*open_blocks.get(), block))
    try:
        yield
    finally:
        open_blocks.set(tuple(other for other in open_blocks.get() if other is not block))
        with _lock:
            _installations[decoder].blocks.remove(block)
            if not _installations[decoder].blocks:
                installation = _installations.pop(decoder)
                installation.hooks.close()


def is_pressed(model: Module) -> bool:
    """Whether this thread is inside a block on this model."""
    if not open_blocks.get():
        return False
    return any(block_of(module) for module in model.modules())


def _install(targets: Targets) -> contextlib.ExitStack:
    hooks = contextlib.ExitStack()
    for module, rotary in zip(targets.attention, targets.rotary, strict=True):
        hooks.enter_context(module.register_forward_hook(_after_attention, with_kwargs=True))
        if not hasattr(module, "rotary_emb"):
            hooks.enter_context(own_attribute(module, "rotary_emb", rotary))
    wrappers = {
        "forward": _wrap_forward,
        "generate": _wrap_generate,
        "prepare_inputs_for_generation": _wrap_preparation,
        "init_continuous_batching": _wrap_continuous_batching,
    }
    for entry in targets.entries:
        for name, wrap in wrappers.items():
            if hasattr(entry, name):
                method = getattr(entry, name)
                wrapper = _in_block_only(entry, targets.entries[-1], method, wrap)
                hooks.enter_context(own_attribute(entry, name, wrapper))
    return hooks


def _after_attention(module: Module, args: tuple[Any, ...], kwargs: dict[str, Any], output: Any) -> None:
    block = block_of(module)
    if block is not None:
        block.after_attention(module, args, kwargs, output)


def _in_block_only(entry: Module, decoder: Module, method: Any, wrap: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(method)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        block = block_of(decoder)
        if block is not None:
            return wrap(block, entry, method, args, kwargs)
        _warn_if_started_in_a_block(decoder)
        return method(*args, **kwargs)

    wrapper.without_press = method  # type: ignore[attr-defined]
    return wrapper


def _warn_if_started_in_a_block(decoder: Module) -> None:
    installation = _installations.get(decoder)
    if installation is None:
        return
    blocks = list(installation.blocks)  # other threads may enter and leave meanwhile
    if any(threading.current_thread() not in block.earlier_threads for block in blocks):
        warnings.warn(
            "a press acts only in the thread that entered its block, so this call is not compressed. To compress it, "
            "put `with press(model):` inside the function that this thread runs",
            stacklevel=1,
        )


def _wrap_forward(block: Block, entry: Any, forward: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    if block.in_forward:
        return forward(*args, **kwargs)
    names = inspect.signature(forward).parameters
    positional = dict(zip(names, args, strict=False))
    return block.forward(forward, positional | kwargs)


def _wrap_generate(block: Block, entry: Any, generate: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    config = args[1] if len(args) > 1 else kwargs.get("generation_config")
    config = config or entry.generation_config
    for name in UNSUPPORTED:
        if kwargs.get(name, getattr(config, name, None)) is not None:
            advice = ": use hf.CompressedCache" if name == "prefill_chunk_size" else ""
            raise NotImplementedError(f"a press does not go with {name}{advice}")
    if kwargs.get("use_cache", config.use_cache) is False:
        raise NotImplementedError("a press compresses the cache, so it does not go with use_cache=False")
    with block.running():
        return generate(*args, **kwargs)


def _wrap_preparation(block: Block, entry: Any, prepare: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    with block.running():
        return prepare(*args, **kwargs)


def _wrap_continuous_batching(*_: Any) -> Any:
    raise NotImplementedError("a press does not go with continuous batching (generate_batch): use generate")


@contextlib.contextmanager
def own_attribute(owner: Any, name: str, value: Any) -> Iterator[None]:
    """Set on the instance itself, so that a module does not adopt another as its child."""
    own = vars(owner)
    earlier = {name: own[name]} if name in own else {}
    own[name] = value
    try:
        yield
    finally:
        own.pop(name, None)
        own.update(earlier)
