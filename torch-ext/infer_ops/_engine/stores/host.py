"""A layer of a padded batch that keeps its first tokens on the model's device, and the rest in host memory."""

import torch
from torch import Tensor

from ... import _attention
from ..._attention.call import UNBOUNDED
from ..._offload import plan, stream
from ..._offload.link import Link
from ..._offload.pages import HostPages
from ..._offload.staging import Stager, key_bytes
from ..._offload.stream import Segment
from .batch import BatchLayer, Pass


class HostLayer(BatchLayer):
    def __init__(self, link: Link, budget: int, heads: int) -> None:
        """`budget` is in bytes of the device's memory. `heads` counts the query heads."""
        self.link = link
        self.budget = budget
        self.heads = heads
        self.following = self  # the layer that reads over the link next
        self.contents: Contents | None = None
        self._is_copying = False

    @property
    def device_bytes(self) -> int:
        return 0 if self.contents is None else sum(tensor.nbytes for tensor in self.contents.resident)

    @property
    def host_bytes(self) -> int:
        return 0 if self.contents is None else len(self.contents.host.pages) * self.contents.host.page_bytes

    @property
    def template(self) -> Tensor | None:
        return None if self.contents is None else self.contents.resident[0]

    @property
    def shortest(self) -> int:
        return 0

    def attend(self, inputs: Pass) -> Tensor:
        q, k, v, past, seen, scoring, _ = inputs
        call = _attention.detached(q, k, v, q.device, scale=scoring.scale, kv_starts=seen.kv_starts)
        _attention.set_window(call, seen.causal, seen.window)
        _attention.set_biases(call, scoring.softcap, scoring.sinks)
        _attention.set_mask(call, seen.mask, keys=past + k.shape[1])
        if self.contents is None:
            self.contents = Contents(self, k, v)
        contents = self.contents

        self._is_copying = True
        self.link.switch(is_decoding=q.shape[1] <= plan.TILE)
        on_host = contents.host.segment()
        leaving = contents.append(k, v)
        segments = [Segment([contents.on_device()], on_host=False), on_host, Segment([leaving], on_host=False)]
        stream.attend(call, segments, contents.sizes, contents.stager() if on_host.pages else None)
        if self.following.contents is not None:
            self.following.contents.prefetch()
        self._is_copying = False
        return call.outputs.out

    def go_back_to(self, tokens: int) -> None:
        contents = self.contents
        if contents is None or (contents.tokens == tokens and not self._is_copying):
            return
        self._end_copies()
        contents.host.tokens = max(tokens - contents.room, 0)
        contents.tokens = tokens
        self._is_copying = False

    def select_rows(self, rows: Tensor) -> None:
        """Copies the whole layer."""
        assert self.contents is not None
        device = self.contents.host.device
        self._fill([(k[rows].to(device), v[rows].to(device)) for k, v in self._pieces()])

    def export(self) -> dict[str, Tensor]:
        keys, values = zip(*self._pieces(), strict=True)
        return {"k": torch.cat([k.cpu() for k in keys], 1), "v": torch.cat([v.cpu() for v in values], 1)}

    def restore(self, tensors: dict[str, Tensor], tokens: int, device: torch.device) -> None:
        self._fill([(tensors["k"].to(device), tensors["v"].to(device))])

    def clear(self) -> None:
        self._end_copies()
        self.contents = None
        self._is_copying = False

    def _pieces(self) -> list[tuple[Tensor, Tensor]]:
        assert self.contents is not None
        self.link.settle()
        return [self.contents.on_device(), *self.contents.host.segment().pages]

    def _fill(self, pieces: list[tuple[Tensor, Tensor]]) -> None:
        contents = Contents(self, *pieces[0])
        for k, v in pieces:
            contents.append(k, v)
        self.contents = contents

    def _end_copies(self) -> None:
        self.link.settle()
        if self._is_copying:  # an exception may have left the staging buffers in any state
            self.link.stagers = {}


class Contents:
    """What a layer holds, once it has seen the shape of its keys and values."""

    def __init__(self, layer: HostLayer, k: Tensor, v: Tensor) -> None:
        rows = len(k)
        self.link = layer.link
        self.host = HostPages(k, v)
        self.resident = [tensor.new_empty(rows, 0, *tensor.shape[2:]) for tensor in (k, v)]  # [B, capacity, Hkv, D]
        self.token_bytes = max(sum(self.host.token_bytes), 1)
        self.room = layer.budget // self.token_bytes
        self.tokens = 0

        def choose(queries: int) -> plan.Plan:
            costs = plan.query_bytes(layer.heads, v.shape[3]), key_bytes(k, v)
            return plan.choose("workspace", self.link.workspace, rows, queries, UNBOUNDED, *costs, all_rows=True)

        self._prefill_sizes = choose(UNBOUNDED)
        self._decode_sizes = choose(plan.TILE)

    @property
    def sizes(self) -> plan.Plan:
        return self._decode_sizes if self.link.is_decoding else self._prefill_sizes

    def on_device(self) -> tuple[Tensor, Tensor]:
        count = min(self.tokens, self.room)
        return self.resident[0][:, :count], self.resident[1][:, :count]

    def append(self, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
        """Returns the tokens that went to the host."""
        staying = max(min(self.room - self.tokens, k.shape[1]), 0)
        if staying:
            self._keep(0, k[:, :staying])
            self._keep(1, v[:, :staying])
        if staying < k.shape[1]:
            self.stager()  # the link settles only the devices that have one
            self.host.append(k[:, staying:], v[:, staying:])
        self.tokens += k.shape[1]
        return k[:, staying:], v[:, staying:]

    def stager(self) -> Stager:
        return self.link.stager(self.host.device, self.sizes.keys * self.token_bytes)

    def prefetch(self) -> None:
        if self.host.tokens:
            rows = slice(0, self.sizes.rows)
            steps = stream.steps([self.host.segment()], rows, 0, self.host.tokens, self.sizes.keys)
            self.stager().prefetch(step.chunk for step in steps)

    def _keep(self, index: int, new: Tensor) -> None:
        old = self.resident[index]
        end = self.tokens + new.shape[1]
        if old.shape[1] < end:
            capacity = min(end + end // 4 + plan.TILE, self.room)
            grown = old.new_empty(len(old), capacity, *old.shape[2:])
            grown[:, : self.tokens] = old[:, : self.tokens]
            self.resident[index] = grown
        self.resident[index][:, self.tokens : end] = new
