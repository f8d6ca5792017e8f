"""Compressed KV in 4 bits. Each head has one open page. An eviction unseals a row, and seals what it keeps anew.

Pages are sealed on a stable grid, so that this adds no error each time. To undo a pass, a row's pages are copied to the
host before its first eviction.
"""

import torch
from torch import Tensor

from ..._kv.formats import PLAIN
from ..._kv.formats.int4 import PAGE
from ..._kv.seal import SEAL, SealCall
from ..._runtime.sizes import ceil_div
from ...compress import compress_kv
from . import parts
from .batch import Pass
from .head_pages import Choice, HeadPages, Mark
from .parts import Part, to_heads
from .visibility import Visibility

OPEN = "open"  # in `Mark.saved`, beside the rows


class SealedPages(HeadPages):
    page_size = PAGE

    def part(self, is_even: bool) -> Part:
        part = super().part(is_even)
        part.tables["open_table"] = self._open_table()
        return part

    def append(self, k: Tensor, v: Tensor, real: Tensor | None, mark: Mark) -> None:
        if OPEN not in mark.saved:
            mark.saved[OPEN] = [pool.clone() for pool in self.pools[:2]]
        k = to_heads(k, self.heads)
        v = to_heads(v, self.heads)
        if real is None:
            self.layout = self.layout._replace(lengths=self.lengths + k.shape[1])
            self._write(k, v, slice(None), None)
        else:
            self.layout = self.layout._replace(lengths=self.lengths + real.sum(1)[:, None, None])
            self._write(k, v, slice(None), real.repeat_interleave(self.heads, 0))

    def append_and_attend(self, inputs: Pass, real: Tensor | None, mark: Mark) -> Tensor:
        """The new tokens see each other exactly."""
        q, k, v = inputs[:3]
        earlier = parts.over_parts(q, v.shape[3], [self.part(is_even=False)], inputs.scoring)
        seen = Visibility(causal=True, kv_starts=None if real is None else (~real).sum(1))
        out = parts.over_latest(q, k, v, seen, inputs.scoring, earlier, self.scales)
        self.append(k, v, real, mark)
        return out

    def read(self, row: int, length: int) -> tuple[Tensor, Tensor]:
        k, v = (each.to(self.one_head.dtype) for each in self._unsealed(row, length))
        return k[None], v[None]

    def evict(self, choice: Choice, mark: Mark) -> None:
        row = choice.row
        if mark.counts[row] and row not in mark.saved:
            mark.saved[row] = self._sealed_of(row).to("cpu", non_blocking=True, copy=True)
        k, v = self._unsealed(row, choice.scores.shape[1])
        kept = compress_kv(
            k[:, :, None],
            v[:, :, None],
            choice.scores[:, None],
            max(choice.counts),
            kv_lens=self.lengths[row, :, 0],
            counts=self.lengths.new_tensor(choice.counts) if self.adaptive else None,
            **choice.protection,
        )
        places = kept.positions[:, 0]
        self.layout = self._layout_keeping(choice, places, kept.lengths)
        sequences = slice(row * self.heads, (row + 1) * self.heads)
        self._write(kept.k, kept.v, sequences, places >= 0 if self.adaptive else None)

    def go_back(self, mark: Mark) -> None:
        self.layout = mark.layout
        for name, saved in mark.saved.items():
            if name == OPEN:
                self.pools[0].copy_(saved[0])
                self.pools[1].copy_(saved[1])
            else:
                self._sealed_of(name).copy_(saved)

    def export(self) -> dict[str, Tensor]:
        open_k, open_v, sealed = self.pools
        pages, is_open = self._held()
        return {"sealed": sealed[pages, 0], "k": open_k[:, :, 0][is_open], "v": open_v[:, :, 0][is_open]}

    def _allocate(self) -> list[Tensor]:
        open_pages = PLAIN.allocate(self.rows * self.heads, PAGE, self.one_head, self.device)
        return open_pages + self.format.allocate(self.rows * self.row_pages, PAGE, self.one_head, self.device)

    def _fill(self, tensors: dict[str, Tensor]) -> None:
        open_k, open_v, sealed = self.pools
        pages, is_open = self._held()
        sealed[pages, 0] = tensors["sealed"]
        open_k[:, :, 0][is_open] = tensors["k"]
        open_v[:, :, 0][is_open] = tensors["v"]

    def _slots_of(self, table: Tensor) -> Tensor:
        return table[..., :0]

    def _write(self, k: Tensor, v: Tensor, sequences: slice, is_real: Tensor | None) -> None:
        """The last tokens `[sequences, T, 1, D]` that the layout counts. With `is_real`, this syncs."""
        open_k, open_v, sealed = self.pools
        table = self.layout.table.flatten(0, 1)[sequences]
        lengths = self.lengths.flatten()[sequences]
        call = SealCall(k, v, sealed, open_k, open_v, table, self._open_table()[sequences], lengths, stable=True)
        if is_real is not None:
            call.k = k[is_real][None]
            call.v = v[is_real][None]
            call.cu_seqlens = torch.nn.functional.pad(is_real.sum(1).cumsum(0), (1, 0))
        SEAL(call)

    def _unsealed(self, row: int, length: int) -> list[Tensor]:
        """Keys and values `[Hkv, length, D]` in fp32. Past a head's own length, they hold anything."""
        table = self.layout.table[row, :, : ceil_div(length, PAGE)]
        decoded = self.format.decode([self.pools[2][table.flatten()]], self.one_head, self.scales)
        is_open = (self._count(table.shape[1]) == self.lengths[row] // PAGE)[..., None, None]
        result = []
        for own, pool in zip(decoded, self.pools[:2], strict=True):
            open_pages = pool.unflatten(0, (self.rows, self.heads))[row, :, None, :, 0]
            pages = torch.where(is_open, open_pages, own[:, :, 0].unflatten(0, table.shape))
            result.append(pages.flatten(1, 2)[:, :length])
        return result

    def _held(self) -> tuple[Tensor, Tensor]:
        """The sealed pages that are in use, and which tokens of the open ones are."""
        table = self.layout.table
        pages = table[self._count(table.shape[2]) < self.lengths // PAGE]
        return pages, self._count(PAGE) < self.lengths.flatten(0, 1) % PAGE

    def _sealed_of(self, row: int) -> Tensor:
        return self.pools[2][row * self.row_pages : (row + 1) * self.row_pages]

    def _open_table(self) -> Tensor:
        return self._count(self.rows * self.heads)[:, None]
