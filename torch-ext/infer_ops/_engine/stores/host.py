"""A layer of a padded batch that keeps its first tokens on the model's device, and the rest in host memory.

A few queries read the host's memory directly. For many, its tokens are staged: copied to the device in chunks.
"""

import torch
from torch import Tensor

from ... import _attention
from ..._kv import formats
from ..._kv.formats import KVFormat
from ..._offload import pinned, stream
from ..._offload.link import Link
from . import parts
from .batch import BatchLayer, Frozen, Pass, saved_dtype
from .host_contents import Contents, Limits, SealedContents, TokenContents
from .visibility import Visibility

MOST_DIRECT_ROWS = 64  # queries times the heads of a group. More take several tiles, and each would read all the keys


class Ring:
    """The contents of a cache's host layers, in the order in which they read over the link."""

    def __init__(self, link: Link, kv_format: KVFormat, budget: int, heads: int) -> None:
        """`budget` is in bytes of the device's memory. `heads` counts the query heads."""
        self.link = link
        self.format = kv_format
        self.budget = budget
        self.heads = heads
        self.contents: list[Contents | None] = []

    def make_contents(self, k: Tensor, v: Tensor) -> Contents:
        # One share is spare, for the layer that is being moved to a larger tensor.
        limits = Limits(self.budget // (len(self.contents) + 1), self.link.workspace, self.heads)
        kv_format = formats.for_layer(self.format, is_latent=v.shape[3] == 0)
        if kv_format.seals:
            return SealedContents(k, v, kv_format, limits)
        return TokenContents(k, v, kv_format, limits)


class HostLayer(BatchLayer):
    def __init__(self, ring: Ring) -> None:
        self._ring = ring
        self._number = len(ring.contents)
        ring.contents.append(None)
        self._is_copying = False

    @property
    def contents(self) -> Contents | None:
        return self._ring.contents[self._number]

    @property
    def device_bytes(self) -> int:
        return 0 if self.contents is None else self.contents.device_bytes

    @property
    def host_bytes(self) -> int:
        return 0 if self.contents is None else self.contents.tensors.host_bytes

    @property
    def template(self) -> Tensor | None:
        return None if self.contents is None else self.contents.like[0]

    @property
    def shortest(self) -> int:
        return 0

    @property
    def page_size(self) -> int:
        return 1 if self.contents is None else self.contents.page_size

    @property
    def takes_latents(self) -> bool:
        return self.contents is None or self.contents.like[1].shape[3] == 0

    def look(self, inputs: Pass) -> Tensor:
        q, k, v, past, seen, scoring, *_ = inputs
        call = _attention.detached(q, k, v, q.device, scale=scoring.scale, kv_starts=seen.kv_starts)
        parts.set_options(call, seen, scoring, keys=past + k.shape[1])
        contents = self._contents_for(inputs)
        call.kv.k_factor, call.kv.v_factor = contents.scales

        is_direct = pinned.can_map(q.device) and q.shape[1] * call.group <= MOST_DIRECT_ROWS
        segments = [*contents.segments(is_direct), stream.Segment([(k, v)], on_host=False, is_scaled=False)]
        link = self._ring.link
        if is_direct:
            link.release()
        self._is_copying = True
        is_staged = any(segment.on_host for segment in segments)
        stream.attend(call, segments, contents.sizes, contents.stager(link) if is_staged else None)
        following = self._ring.contents[(self._number + 1) % len(self._ring.contents)]
        if not is_direct and following is not None and following is not contents:
            following.prefetch(link)
        self._is_copying = False
        return call.outputs.out

    def add(self, inputs: Pass) -> None:
        self._contents_for(inputs).append(inputs.k, inputs.stored_v)

    def freeze(self, tokens: int, padding: Visibility) -> Frozen:
        assert self.contents is not None
        self._ring.link.release()
        return self.contents.freeze(padding)

    def go_back_to(self, tokens: int) -> None:
        contents = self.contents
        if contents is None:
            return
        if contents.tokens != tokens or self._is_copying:  # an exception may have left the buffers in any state
            self._ring.link.release()
        contents.go_back_to(tokens)
        self._is_copying = False

    def select_rows(self, rows: Tensor) -> None:
        """Copies the whole layer."""
        old = self.contents
        assert old is not None
        tensors = old.export()
        for name in tensors.keys() - {"scales", "dtype"}:
            tensors[name] = tensors[name][rows]
        self.restore(tensors, old.tokens, old.like[0].device)

    def export(self) -> dict[str, Tensor]:
        assert self.contents is not None
        return self.contents.export()

    def restore(self, tensors: dict[str, Tensor], tokens: int, device: torch.device) -> None:
        dtype = saved_dtype(tensors)
        contents = self._ring.make_contents(*(tensors[name][:, :0].to(device, dtype) for name in ("k", "v")))
        contents.restore(tensors, tokens)
        self._ring.link.release()
        self._ring.contents[self._number] = contents

    def clear(self) -> None:
        self._ring.link.release()
        self._ring.contents[self._number] = None
        self._is_copying = False

    def _contents_for(self, inputs: Pass) -> Contents:
        contents = self.contents or self._ring.make_contents(inputs.k, inputs.stored_v)
        self._ring.contents[self._number] = contents
        return contents
