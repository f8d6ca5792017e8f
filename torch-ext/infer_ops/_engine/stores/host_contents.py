"""What a host layer holds in each format, once it has seen the shape of its keys and values."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from ..._attention.call import UNBOUNDED
from ..._kv.formats import PLAIN, Heads, KVFormat
from ..._kv.formats.int4 import PAGE
from ..._offload import pinned, plan, sealed, stream
from ..._offload.link import Link
from ..._offload.pages import TieredTensors
from ..._offload.staging import Stager, key_bytes
from ..._offload.stream import Segment
from ..._runtime.sizes import power_of_two
from .batch import Frozen, export_scales, saved_scales
from .parts import Part
from .visibility import Visibility
from .window import Tail


class Limits(NamedTuple):
    budget: int  # bytes of the layer's that stay on the device
    workspace: int
    heads: int  # of the queries


class Place(NamedTuple):
    """Some of the stored entries, which are tokens or sealed pages."""

    tensors: list[Tensor]  # they may have room for more
    first: int
    length: int


class Contents(ABC):
    page_size = 1  # the tokens in an entry of `tensors`
    tensors: TieredTensors

    def __init__(self, k: Tensor, v: Tensor, kv_format: KVFormat, limits: Limits) -> None:
        self.format = kv_format
        self.like = [tensor.new_empty(len(tensor), 0, *tensor.shape[2:]) for tensor in (k, v)]
        self.heads = Heads(k.shape[2], k.shape[3], v.shape[3], k.dtype)
        self.scales = kv_format.choose_scales(k, v if v.shape[3] else k)

        # Staged in a smaller format, the chunks leave room for one that is expanded. That takes sums of its own.
        per_query = plan.query_bytes(limits.heads, v.shape[3] or k.shape[3])
        if kv_format is not PLAIN:
            per_query *= 2
        per_key = key_bytes(k, v)
        sizes = plan.choose(
            "workspace", limits.workspace, len(k), UNBOUNDED, UNBOUNDED, per_query, per_key, all_rows=True
        )
        self.sizes = sizes if kv_format is PLAIN else sizes._replace(expand_bytes=sizes.rows * sizes.keys * per_key)

    @property
    @abstractmethod
    def tokens(self) -> int: ...

    @property
    def device_bytes(self) -> int:
        return self.tensors.device_bytes

    @abstractmethod
    def segments(self, is_direct: bool) -> list[Segment]:
        """All of its tokens."""

    @abstractmethod
    def append(self, k: Tensor, v: Tensor) -> None: ...

    @abstractmethod
    def freeze(self, padding: Visibility) -> Frozen: ...

    @abstractmethod
    def go_back_to(self, tokens: int) -> None: ...

    @abstractmethod
    def export(self) -> dict[str, Tensor]:
        """Each tensor but `scales` and `dtype` has the rows first."""

    @abstractmethod
    def restore(self, tensors: dict[str, Tensor], tokens: int) -> None: ...

    def stager(self, link: Link) -> Stager:
        host = self.tensors.host
        keys = min(self.sizes.keys, power_of_two(self.tensors.split(self.tokens)[1]))
        return link.stager_for(host.device, keys * host.token_bytes)

    def prefetch(self, link: Link) -> None:
        for segment in self.segments(is_direct=False):
            if segment.on_host:
                steps = stream.steps([segment], slice(0, self.sizes.rows), 0, segment.tokens, self.sizes.keys)
                self.stager(link).prefetch(step.chunk for step in steps)

    def _places(self) -> Iterator[Place]:
        """Where the device cannot read the host's memory, those entries come in runs that fit the workspace."""
        on_device, on_host = self.tensors.split(self.tokens // self.page_size)
        host = self.tensors.host
        if on_device:
            yield Place(self.tensors.resident, 0, on_device)
        if not on_host:
            return
        host.order_reads()
        if pinned.can_map(host.device):
            yield Place(host.mapped(), on_device, on_host)
            return
        first = on_device
        most = max(self.sizes.keys // self.page_size, 1)
        for piece in host.pieces(on_host):
            for run in zip(*(tensor.split(most, 1) for tensor in piece), strict=True):
                yield Place(list(run), first, run[0].shape[1])
                first += run[0].shape[1]

    def _tables(self, place: Place, padding: Visibility) -> dict[str, Tensor]:
        first = place.first * self.page_size
        count = place.length * self.page_size
        lengths = self.like[0].new_full((len(self.like[0]),), count, dtype=torch.int32)
        if padding.kv_starts is not None:
            starts = (padding.kv_starts - first).clamp(0, count)
            return {"starts": starts, "lengths": lengths - starts}
        if padding.mask is not None:
            unused = place.tensors[0].shape[1] * self.page_size - count
            mask = torch.nn.functional.pad(padding.mask[..., first : first + count], (0, unused))
            return {"mask": mask, "lengths": lengths}
        return {"lengths": lengths}


class TokenContents(Contents):
    """In a format that stores each token by itself."""

    def __init__(self, k: Tensor, v: Tensor, kv_format: KVFormat, limits: Limits) -> None:
        super().__init__(k, v, kv_format, limits)
        self.tensors = TieredTensors(kv_format.encode(k[:, :0], v[:, :0], self.scales), limits.budget)
        self._tokens = 0

    @property
    def tokens(self) -> int:
        return self._tokens

    def segments(self, is_direct: bool) -> list[Segment]:
        if is_direct:
            return [Segment([(k[:, :count], v[:, :count])], on_host=False) for (k, v), _, count in self._places()]
        on_device, on_host = self.tensors.split(self.tokens)
        k, v = self.tensors.resident
        segments = [Segment([(k[:, :on_device], v[:, :on_device])], on_host=False)]
        if on_host:
            segments.append(Segment([(k, v) for k, v in self.tensors.host.pieces(on_host)], on_host=True))
        return segments

    def append(self, k: Tensor, v: Tensor) -> None:
        self.tensors.write(self._tokens, self.format.encode(k, v, self.scales))
        self._tokens += k.shape[1]

    def freeze(self, padding: Visibility) -> Frozen:
        is_even = padding.kv_starts is None
        parts = [
            Part(place.tensors, self._tables(place, padding), self.scales, is_even=is_even) for place in self._places()
        ]
        k, v = self.tensors.resident
        return Frozen(parts, k[:, :0], v[:, :0], self.scales)

    def go_back_to(self, tokens: int) -> None:
        self._tokens = tokens

    def export(self) -> dict[str, Tensor]:
        k, v = self.tensors.read(self.tokens)
        return {"k": k, "v": v} | export_scales(self.format, self.scales, self.heads.dtype)

    def restore(self, tensors: dict[str, Tensor], tokens: int) -> None:
        self.scales = saved_scales(tensors)
        self.tensors.fill([tensors["k"], tensors["v"]])
        self._tokens = tokens


class SealedContents(Contents):
    """The open page stays on the device. So does an exact copy of the page before it, for taking drafts back."""

    page_size = PAGE

    def __init__(self, k: Tensor, v: Tensor, kv_format: KVFormat, limits: Limits) -> None:
        super().__init__(k, v, kv_format, limits)
        [pool] = kv_format.allocate(0, PAGE, self.heads, k.device)
        self.tensors = TieredTensors([pool.new_empty(1, 0, len(k), pool.shape[1:].numel())], limits.budget)
        self._exact = Tail(self.like[0], self.like[1], 0)
        self._before_pass: Tail | None = None

    @property
    def tokens(self) -> int:
        return self._exact.end

    @property
    def device_bytes(self) -> int:
        return self.tensors.device_bytes + self._exact.nbytes

    def segments(self, is_direct: bool) -> list[Segment]:
        """Sealed pages are so small that they are never staged."""
        segments = []
        for (kept,), _, count in self._places():
            k, v = (each.new_empty(()).expand(len(each), count * PAGE, *each.shape[2:]) for each in self.like)
            segments.append(Segment([(k, v)], on_host=False, sealed=kept[:, :count]))
        k, v, _ = self._open()
        return [*segments, Segment([(k, v)], on_host=False)]

    def append(self, k: Tensor, v: Tensor) -> None:
        first_page = self.tokens // PAGE
        joined = self._exact.followed_by(k, v)
        end_page = joined.end // PAGE
        if end_page > first_page:
            full = joined.between(first_page * PAGE, end_page * PAGE)
            [pool] = self.format.allocate((end_page - first_page) * len(k), PAGE, self.heads, k.device)
            self.tensors.write(first_page, [sealed.seal(full.k, full.v, pool)])
        self._before_pass = self._exact
        self._exact = joined.copy_from((end_page - 1) * PAGE)

    def freeze(self, padding: Visibility) -> Frozen:
        k, v, _ = self._open()
        parts = []
        for place in self._places():
            [kept] = place.tensors
            tables = self._tables(place, padding)
            if "starts" in tables:
                starts = tables.pop("starts")
                tables["lengths"] += starts
                tables["ranges"] = torch.stack([starts, tables["lengths"]], 1)
            tables["page_table"] = sealed.page_table(len(k), kept.shape[1], k.device)
            tables["open_table"] = tables["page_table"][:, :1]
            pools = [sealed.no_open_pages(k), sealed.no_open_pages(v), sealed.as_pool(kept, self.heads.kv_heads)]
            parts.append(Part(pools, tables))
        return Frozen(parts, k, v, most_tokens=PAGE)

    def go_back_to(self, tokens: int) -> None:
        if self._before_pass is not None and self._before_pass.end == tokens:
            self._exact = self._before_pass
        self._before_pass = None
        page_start = tokens // PAGE * PAGE
        if page_start >= self._exact.first:
            self._exact = self._exact.between(0, tokens)
        else:
            self._exact = self._unsealed(tokens // PAGE).between(page_start, tokens)

    def export(self) -> dict[str, Tensor]:
        [kept] = self.tensors.read(self.tokens // PAGE)
        k, v, _ = self._open()
        return {"sealed": kept[0].transpose(0, 1).unflatten(2, (self.heads.kv_heads, -1)), "k": k, "v": v}

    def restore(self, tensors: dict[str, Tensor], tokens: int) -> None:
        device = self.like[0].device
        self.tensors.fill([tensors["sealed"].flatten(2).transpose(0, 1)[None]])
        self._exact = Tail(tensors["k"].to(device), tensors["v"].to(device), tokens)

    def _open(self) -> Tail:
        return self._exact.between(self.tokens // PAGE * PAGE, self.tokens)

    def _unsealed(self, page: int) -> Tail:
        place = next(place for place in self._places() if page < place.first + place.length)
        kept = place.tensors[0][:, page - place.first, None].to(self.like[0].device)
        k, v = self.format.decode([sealed.as_pool(kept, self.heads.kv_heads)], self.heads, self.scales)
        return Tail(k.to(self.heads.dtype).contiguous(), v.to(self.heads.dtype).contiguous(), (page + 1) * PAGE)
