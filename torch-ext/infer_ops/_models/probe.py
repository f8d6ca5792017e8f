"""Runs a model on a few tokens to learn its layers, and to check what our loop assumes of it.

The loop packs requests into one row, cuts them into chunks and keeps nothing but keys, values and the states of
mixers. That is right only if everything else depends on a token and its position alone. So the probe repeats two tokens
at two positions all over a batch, lets each token see only itself, and expects every repeat to give the same result.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import Module

from .._engine.request import Variant
from .._engine.step import Step
from .._engine.stores.base import LayerSpec
from .attention_call import read_scoring
from .errors import ADVICE, FEATURE
from .interface import Expanding, Mixing, Pass, current, window_of

KEPT_COLUMNS = 4  # at each end, for logits


class Attended(NamedTuple):
    """One layer's call. The tensors are `[B, heads, T, dim]`."""

    module: Module
    q: Tensor
    k: Tensor
    v: Tensor
    window: int | None
    is_chunked: bool


class Expanded(NamedTuple):
    expander: Expanding
    keys: Tensor  # the latents and rotated keys
    k: Tensor
    v: Tensor


class ProbePass(Pass):
    def __init__(self) -> None:
        super().__init__()
        self.calls: list[Attended] = []
        self.mixers: list[Any] = []
        self._expanded: dict[int, Expanded] = {}  # by layer

    def expand(self, expander: Expanding, latents: Tensor, rotated: Tensor) -> tuple[Tensor, Tensor]:
        k, v = expander.run(latents, rotated)
        self._expanded[self.layers] = Expanded(expander, torch.cat([latents, rotated], 3), k, v)
        return k, v

    def attend(self, module: Module, q: Tensor, k: Tensor, v: Tensor, mask: Any, arguments: dict[str, Any]) -> Tensor:
        read_scoring(module, q, arguments, FEATURE, ADVICE)
        self.calls.append(Attended(module, q, k, v, window_of(module, mask), mask.is_chunked))
        self.layers += 1
        own = v[:, :, -q.shape[2] :]
        return own.repeat_interleave(q.shape[1] // v.shape[1], dim=1).transpose(1, 2).contiguous()

    def mix(self, mixer: Mixing, x: Tensor) -> list[Tensor]:
        if not hasattr(mixer, "index"):
            mixer.examine(len(self.mixers), x)
        self.mixers.append(mixer)
        outputs, _ = mixer.run(x.flatten(0, 1)[:, None], None, None)
        return [output[:, 0].unflatten(0, x.shape[:2]) for output in outputs]

    def layer_specs(self, context: int) -> list[LayerSpec]:
        """A window that the model's `context` cannot fill is none."""
        specs: list[LayerSpec] = []
        for index, call in enumerate(self.calls):
            window = call.window if call.window is not None and call.window < context else None
            sources = [
                earlier
                for earlier, other in enumerate(self.calls[:index])
                if other.k is call.k and other.v is call.v and other.window == call.window
            ]
            source = sources[0] if sources else None
            spec = LayerSpec(call.k.shape[1], call.k.shape[3], call.v.shape[3], call.v.dtype, window, source)
            specs.append(spec._replace(is_chunked=call.is_chunked and window is not None))
        return specs

    def with_latents(self, specs: list[LayerSpec]) -> list[LayerSpec]:
        """The same layers, for a store that keeps latents where it can."""
        specs = list(specs)
        sources = {spec.source for spec in specs}
        for index, (expander, keys, k, v) in self._expanded.items():
            call = self.calls[index]
            if call.k is k and call.v is v and specs[index].window is None and index not in sources:
                expander.examine(keys, k, v)
                if expander.expansion is not None:
                    specs[index] = LayerSpec(1, keys.shape[3], expander.expansion.rank, v.dtype, is_latent=True)
        return specs


def repeating_step(rows: int, width: int, vocabulary: int, device: torch.device) -> Step:
    """Two tokens alternate, as on a chessboard. Each keeps its own position wherever it stands."""
    columns = torch.arange(width, device=device)
    is_second = (columns + torch.arange(rows, device=device)[:, None]) % 2
    keep = columns[(columns < KEPT_COLUMNS) | (columns >= width - KEPT_COLUMNS)]
    return Step({"tokens": vocabulary // 3 + is_second, "positions": 1 + is_second, "keep": keep}, Variant())


def keeps_keys_of_each_call(model: Any, token: Tensor) -> bool:
    """Whether, with transformers' cache, each attention call reads the keys that it made for the previous token.

    A model that runs a layer several times may keep only those of the last run.
    """
    passes = ProbePass(), ProbePass()
    cache: dict[str, Any] = {}
    for each in passes:
        reset = current.set(each)
        try:
            out = model(input_ids=token, use_cache=True, return_dict=True, **cache)
        finally:
            current.reset(reset)
        cache = {name: out[name] for name in ("cache", "past_key_values") if name in out}
    pairs = zip(passes[0].calls, passes[1].calls, strict=True)
    return all(torch.equal(first.k, second.k[:, :, :1]) for first, second in pairs)


def results_by_token(probe: ProbePass, step: Step, logits: Tensor) -> list[list[Tensor]]:
    """For each of the two tokens, every result of every repeat of it, as `[repeats, ...]`."""
    results = []
    for position in 1, 2:
        is_repeat = step.positions == position
        own = [tensor.transpose(1, 2)[is_repeat] for call in probe.calls for tensor in (call.q, call.k, call.v)]
        results.append([*own, logits[is_repeat[:, step.keep]]])
    return results


def are_alike(*runs: list[list[Tensor]]) -> bool:
    """Whether each token gave the same results in all its repeats, over all these runs. This syncs."""
    is_far = []
    for by_run in zip(*runs, strict=True):
        for parts in zip(*by_run, strict=True):
            # Shapes that differ between runs may round differently.
            tolerance = 1e-4 if parts[0].dtype == torch.float32 else 0.01
            tolerance *= 1 if len(runs) == 1 else 10
            repeats = torch.cat(parts).flatten(1).float().nan_to_num(0, 0, 0)
            is_far.append(((repeats - repeats[0]).norm(dim=1) > tolerance * repeats[0].norm()).any())
    return not torch.stack(is_far).any()
