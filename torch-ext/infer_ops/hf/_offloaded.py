"""A transformers cache that keeps each layer's first tokens on the GPU and the rest in host memory."""

import functools
import operator
from typing import Any

import torch
from torch import Tensor

from .. import _attention
from .._attention.call import UNBOUNDED
from .._offload import plan, stream
from .._offload.link import Link
from .._offload.pages import HostPages
from .._offload.staging import Stager, key_bytes
from .._offload.stream import Segment
from .._runtime import checks as check
from .._runtime.gradients import refuse_gradients
from . import _stored
from ._cache import StoringCache, StoringLayer
from ._masks import Visibility
from ._stored import Stored

NAME = "OffloadedCache"


class OffloadedCache(StoringCache):
    """For a model whose `attn_implementation` is `hf.register()`. Attention over it is exact.

    Args:
        config: the model's configuration.
        budget: bytes of GPU memory for keys and values that stay there. Sliding-window layers stay besides.
        workspace: bytes of GPU memory for reading the rest, as the `budget` of `offloaded_attention`.
    """

    def __init__(self, config: Any, budget: int = 0, *, workspace: int = 2**29) -> None:
        budget, workspace = check.integer("budget", budget, minimum=0), check.integer("workspace", workspace, minimum=1)
        self.link = Link(workspace)
        super().__init__(config, lambda: OffloadedLayer(self.link))
        self.offloaded = [layer for layer in self.layers if isinstance(layer, OffloadedLayer)]
        for layer in self.offloaded:
            # One share is spare, for the layer that is being moved to a larger tensor.
            layer.budget, layer.heads = budget // (len(self.offloaded) + 1), self.config.num_attention_heads

    def update(self, key_states: Tensor, value_states: Tensor, layer_idx: int, *args: Any, **kwargs: Any) -> Any:
        if isinstance(layer := self.layers[layer_idx], OffloadedLayer):
            kwargs = {"following": self.offloaded[(self.offloaded.index(layer) + 1) % len(self.offloaded)]}
        return super().update(key_states, value_states, layer_idx, *args, **kwargs)

    @property
    def device_bytes(self) -> int:
        """Of the keys and values that are stored on the model's device, sliding-window layers apart."""
        return sum(x.nbytes for layer in self.offloaded for x in layer.resident)

    @property
    def host_bytes(self) -> int:
        """Of the pages in host memory."""
        return sum(len(layer.host.pages) * layer.host.page_bytes for layer in self.offloaded if layer.is_initialized)


class OffloadedLayer(StoringLayer):
    is_croppable = True

    def __init__(self, link: Link) -> None:
        super().__init__()
        self.link, self.budget, self.heads, self.tokens = link, 0, 0, 0
        self.resident: list[Tensor] = []  # keys and values [B, capacity, Hkv, D]

    def lazy_initialization(self, key_states: Tensor, value_states: Tensor) -> None:
        k, v = key_states.transpose(1, 2), value_states.transpose(1, 2)
        self.host, rows = HostPages(k, v), k.shape[0]
        self.token_bytes = max(sum(self.host.token_bytes), 1)
        sizes = plan.query_bytes(self.heads, v.shape[3]), key_bytes(k, v)
        self.plans = {
            is_decoding: plan.choose("workspace", self.link.workspace, rows, queries, UNBOUNDED, *sizes, all_rows=True)
            for is_decoding, queries in ((False, UNBOUNDED), (True, plan.TILE))
        }
        self.resident = [x.new_empty(rows, 0, *x.shape[2:]) for x in (k, v)]
        self.room, self.is_initialized = self.budget // self.token_bytes, True

    def update(
        self, key_states: Tensor, value_states: Tensor, *_: Any, following: "OffloadedLayer | None" = None
    ) -> tuple[Stored, Stored]:
        """The tokens are stored as they are attended to, once that call has been checked."""
        if not self.is_initialized:
            self.lazy_initialization(key_states, value_states)
        k, v = (check.unit_stride(x.detach().transpose(1, 2).to(self.host.dtype)) for x in (key_states, value_states))
        expected = self.resident[0].shape[0], k.shape[1], *self.resident[0].shape[2:]
        check.shape("the new keys", k, expected, "the rows and heads that the cache holds")
        stored = Stored(functools.partial(self._attend, k, v, following))
        return stored, stored

    @property
    def sizes(self) -> plan.Plan:
        return self.plans[self.link.is_decoding]

    def _held(self) -> tuple[Tensor, Tensor]:
        first = min(self.tokens, self.room)
        return self.resident[0][:, :first], self.resident[1][:, :first]

    def _store(self, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
        """Returns the tokens that went to the host."""
        staying = max(min(self.room - self.tokens, k.shape[1]), 0)
        if staying:
            end = self.tokens + staying
            for index, new in enumerate((k, v)):
                old = self.resident[index]
                if old.shape[1] < end:
                    grown = old.new_empty(old.shape[0], min(end + end // 4 + plan.TILE, self.room), *old.shape[2:])
                    grown[:, : self.tokens], self.resident[index] = old[:, : self.tokens], grown
                self.resident[index][:, self.tokens : end] = new[:, :staying]
        if staying < k.shape[1]:
            self._stager()  # the link settles only the devices that have one
            self.host.append(k[:, staying:], v[:, staying:])
        self.tokens += k.shape[1]
        return k[:, staying:], v[:, staying:]

    def _stager(self) -> Stager:
        return self.link.stager(self.host.device, self.sizes.keys * self.token_bytes)

    def _attend(
        self,
        k: Tensor,
        v: Tensor,
        following: "OffloadedLayer | None",
        module: Any,
        q: Tensor,
        seen: Visibility,
        scale: float | None,
        softcap: float | None,
        sinks: Tensor | None,
    ) -> Tensor:
        _stored.check_visibility(seen, NAME)
        whole = _attention.detached(
            q.to(k.dtype), k, v, q.device, scale=scale, kv_starts=seen.kv_starts, out_dtype=q.dtype
        )
        _attention.set_window(whole, seen.causal, seen.window)
        _attention.set_biases(whole, softcap, sinks)
        _attention.set_mask(whole, seen.mask, keys=self.tokens + k.shape[1])
        self.link.switch(is_decoding=q.shape[1] <= plan.TILE)
        with torch.inference_mode():
            on_host, leaving = self.host.segment(), self._store(k, v)
            segments = [Segment([self._held()], False), on_host, Segment([leaving], False)]
            stream.attend(whole, segments, self.sizes, self._stager() if on_host.pages else None)
            if following is not None:
                following.prefetch()
        refuse_gradients([whole.outputs.out], [q])
        return whole.outputs.out

    def prefetch(self) -> None:
        if self.is_initialized and self.host.tokens:
            rows = slice(0, self.sizes.rows)
            steps = stream.steps([self.host.segment()], rows, 0, self.host.tokens, self.sizes.keys)
            self._stager().prefetch(step.chunk for step in steps)

    def reset(self) -> None:
        self.link.settle()
        self.resident, self.tokens, self.is_initialized = [], 0, False
        self.__dict__.pop("host", None)

    def crop(self, tokens_to_remove: int) -> None:
        """As in transformers: a negative count removes that many tokens."""
        removed = -check.integer("tokens_to_remove", operator.index(tokens_to_remove), maximum=0)
        if removed and self.is_initialized:
            self.link.settle()
            self.tokens = max(self.tokens - removed, 0)
            self.host.tokens = max(self.tokens - self.room, 0)

    def batch_select_indices(self, indices: Tensor) -> None:
        """Copies the whole layer."""
        if not self.is_initialized:
            return
        self.link.settle()
        rebuilt = OffloadedLayer(self.link)
        rebuilt.budget, rebuilt.heads = self.budget, self.heads
        for piece in self._held(), *self.host.segment().pages:
            k, v = (x[torch.as_tensor(indices, device=x.device)].to(self.host.device) for x in piece)
            if not rebuilt.is_initialized:
                rebuilt.lazy_initialization(k.transpose(1, 2), v.transpose(1, 2))
            rebuilt._store(k, v)
        self.__dict__.update(rebuilt.__dict__)

    def batch_repeat_interleave(self, repeats: int) -> None:
        if self.is_initialized:
            self.batch_select_indices(torch.arange(len(self.resident[0]), device="cpu").repeat_interleave(repeats))
