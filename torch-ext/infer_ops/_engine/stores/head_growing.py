"""Pages that only take tokens. Each (row, KV head) is a sequence of its own, and its copies share full pages."""

import torch
from torch import Tensor

from ..._kv.formats import PLAIN, Heads, KVFormat, Scales
from ..._kv.formats.int4 import PAGE
from ..._kv.seal import SEAL, SealCall
from ..._runtime import checks as check
from .parts import Part, write

LEAST_ROOM = 256  # tokens that each sequence can take before the pools must move


class GrowingPages:
    def __init__(self, lengths: Tensor, head: Heads, kv_format: KVFormat, scales: Scales, device: torch.device) -> None:
        """Empty, with room for `lengths [sequences]`, which is on the host."""
        self.head = head
        self.format = kv_format
        self.scales = scales
        self.device = device
        widths = (lengths + LEAST_ROOM + PAGE - 1) // PAGE
        first_pages = widths.cumsum(0) - widths
        table = first_pages[:, None] + torch.arange(int(widths.max()), device="cpu").minimum(widths[:, None] - 1)
        self.table = table.to(device, torch.int32)
        self.lengths = torch.zeros(len(lengths), dtype=torch.int64, device=device)  # replaced, and never changed
        self.room = LEAST_ROOM  # at least, after those lengths
        self.pages = kv_format.allocate(int(widths.sum()), PAGE, head, device)
        self.open_pages = PLAIN.allocate(len(lengths), PAGE, head, device) if kv_format.seals else []

    @property
    def pools(self) -> list[Tensor]:
        return self.open_pages + self.pages

    def part(self) -> Part:
        tables = {"page_table": self.table, "lengths": self.lengths}
        if self.format.seals:
            tables["open_table"] = self._open_table()
        return Part(self.pools, tables, self.scales, by_head=True, is_even=False)

    def reserve(self, tokens: int, more: int) -> None:
        """For so many in each sequence. If the pools must move for that, they get room for `more`."""
        if tokens > self.room:
            self.select(torch.arange(len(self.lengths), device="cpu"), tokens + max(more, LEAST_ROOM))
        self.room -= tokens

    def append(self, k: Tensor, v: Tensor, counts: Tensor) -> None:
        """`[tokens, D]`, one sequence after another. `counts` is on the device."""
        boundaries = torch.nn.functional.pad(counts.cumsum(0), (1, 0))
        lengths = self.lengths + counts
        k = k[None, :, None]
        v = v[None, :, None]
        if self.format.seals:
            open_k, open_v = self.open_pages
            SEAL(SealCall(k, v, self.pages[0], open_k, open_v, self.table, self._open_table(), lengths, boundaries))
        else:
            token = torch.arange(k.shape[1], device=self.device)
            sequence = torch.searchsorted(boundaries[1:], token, right=True)
            index = token + (self.lengths - boundaries[:-1])[sequence]
            slots = self.table[sequence, index // PAGE].long() * PAGE + index % PAGE
            write(k, v, self.pages, slots[None], self.scales)
        self.lengths = lengths

    def select(self, sequences: Tensor, room: int = LEAST_ROOM) -> None:
        """Moves to new pools that hold these sequences, which are listed on the host. This syncs."""
        lengths = self.lengths.cpu()[sequences, None]
        widths = (lengths + room + PAGE - 1) // PAGE
        columns = torch.arange(int(widths.max()) if len(sequences) else 1, device="cpu")
        is_full = columns < lengths // PAGE
        is_own = ~is_full & (columns < widths)
        # A sequence's own pages all start as copies of the one that it is filling.
        old_columns = columns.minimum(lengths // PAGE).clamp_max(self.table.shape[1] - 1)
        sources = self.table.cpu()[sequences].gather(1, old_columns).long()
        shared, numbers = sources[is_full].unique(return_inverse=True)
        table = torch.zeros_like(sources)
        table[is_full] = numbers
        table[is_own] = len(shared) + torch.arange(int(is_own.sum()), device="cpu")

        pages = _copies(self.pages, torch.cat([shared, sources[is_own]]))
        open_pages = _copies(self.open_pages, sequences)
        moved = {"table": table.to(self.device, torch.int32), "lengths": lengths[:, 0].to(self.device)}
        vars(self).update(moved, pages=pages, open_pages=open_pages, room=room)  # at once, in case of an interrupt

    def export(self) -> dict[str, Tensor]:
        """What each sequence holds, one after another."""
        places = self._places()
        return {name: check.as_words(pool)[place].view(pool.dtype) for name, (pool, place) in places.items()}

    def restore(self, tensors: dict[str, Tensor], lengths: Tensor) -> None:
        self.lengths = lengths.to(self.device)
        for name, (pool, place) in self._places().items():
            check.as_words(pool)[place] = check.as_words(tensors[name].to(self.device))

    def _places(self) -> dict[str, tuple[Tensor, Tensor]]:
        """For each tensor of a file, a view of its pool and the index of what is in use."""
        lengths = self.lengths[:, None]
        if not self.format.seals:
            slots = (self.table[..., None].long() * PAGE + self._count(PAGE)).flatten(1)
            held = slots[self._count(slots.shape[1]) < lengths]
            return {name: (pool.flatten(0, 2), held) for name, pool in zip("kv", self.pages, strict=True)}
        is_open = self._count(PAGE) < lengths % PAGE
        places = {name: (pool[:, :, 0], is_open) for name, pool in zip("kv", self.open_pages, strict=True)}
        sealed = self.table[self._count(self.table.shape[1]) < lengths // PAGE]
        return places | {"sealed": (self.pages[0][:, 0], sealed)}

    def _open_table(self) -> Tensor:
        return self._count(len(self.lengths))[:, None]

    def _count(self, size: int) -> Tensor:
        return torch.arange(size, dtype=torch.int32, device=self.device)


def _copies(pools: list[Tensor], pages: Tensor) -> list[Tensor]:
    return [check.as_words(pool).index_select(0, pages.to(pool.device)).view(pool.dtype) for pool in pools]
