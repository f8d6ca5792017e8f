"""`AttentionCall`: the one description of an attention call, which public functions build and back ends read.

A sequence's keys are its cached keys, then its fresh ones. Of n queries on m keys, query i sits at position m - n + i.
The fields have been checked, and tensors have a last stride of 1. Values on the device have not: back ends clamp them.
"""

import dataclasses
import functools
import operator
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeVar

import torch
from torch import Tensor

from .._kv import pages
from .._runtime import checks as check

UNBOUNDED = 2**30 - 1
"""A reach that hides no key. Token counts stay below it, so a position plus a reach fits in int32."""

Position = TypeVar("Position", int, Tensor)


@dataclass(slots=True)
class Queries:
    q: Tensor  # [B, T, H, D], or [1, T, H, D] when packed
    batch: int
    cu_seqlens: Tensor | None = None  # [batch + 1]

    @property
    def tokens(self) -> int:
        """Of each sequence, or of all together if they are packed."""
        return self.q.shape[1]

    @property
    def total_tokens(self) -> int:
        shape = self.q.shape
        return shape[0] * shape[1]

    @property
    def heads(self) -> int:
        return self.q.shape[2]

    @property
    def dim(self) -> int:
        return self.q.shape[3]

    @property
    def is_packed(self) -> bool:
        return self.cu_seqlens is not None

    def part(self, rows: slice, tokens: slice) -> "Queries":
        """Of queries that are not packed."""
        q = self.q[rows, tokens]
        return Queries(q, batch=q.shape[0])


@dataclass(slots=True)
class KV:
    k: Tensor  # [pages, page size, Hkv, D]; without a page table, sequence b reads page b, or the only page
    v: Tensor

    # The cached keys are those of a sequence's span in `cu_seqlens` (or all), less `starts`, cut to `lengths`.
    cu_seqlens: Tensor | None = None
    starts: Tensor | None = None
    lengths: Tensor | None = None
    page_table: Tensor | None = None  # [batch or 1, pages]

    # The scale of the cached keys is a number times a tensor, whose entries each serve an equal run of query heads.
    k_factor: float = 1.0
    v_factor: float = 1.0
    k_scale: Tensor | None = None
    v_scale: Tensor | None = None

    # With these, `k` and `v` are a 4-bit cache's open pages, and the page table is that of its sealed ones. A query
    # reads its own page from the open ones. With fresh keys, or if queries see past their own positions, they all read
    # only the page that the cached keys leave unfilled from there.
    sealed: Tensor | None = None
    open_table: Tensor | None = None  # [batch, n]: a sequence's page j is open in entry j % n

    fresh_k: Tensor | None = None  # laid out like q: one key for each query
    fresh_v: Tensor | None = None

    @property
    def heads(self) -> int:
        return self.k.shape[2]

    @property
    def v_dim(self) -> int:
        return self.v.shape[3]

    @property
    def capacity(self) -> int:
        """How many cached keys a sequence can address."""
        return pages.capacity(self.k, self.page_table)

    @property
    def is_ragged(self) -> bool:
        """Whether the sequences' lengths are on the device."""
        return self.cu_seqlens is not None or self.starts is not None or self.lengths is not None

    @property
    def values_in_keys(self) -> bool:
        """Whether all values are the first columns of their keys."""
        return is_prefix(self.v, self.k) and (self.fresh_k is None or is_prefix(self.fresh_v, self.fresh_k))

    def part(self, rows: slice, k: Tensor, v: Tensor, first_key: int) -> "KV":
        """The keys from `first_key` on that `k` and `v` hold."""
        starts = self.starts
        if starts is not None:
            starts = (starts[rows].clamp_min(0) - first_key).clamp_(0, k.shape[1])
        return dataclasses.replace(self, k=k, v=v, starts=starts)

    def drop_scales(self) -> None:
        self.k_factor = 1.0
        self.v_factor = 1.0
        self.k_scale = None
        self.v_scale = None


@dataclass(slots=True)
class Reach:
    """How many keys before and after its own position a query sees. The twin of kernels/common/reach.py."""

    left: int = UNBOUNDED
    right: int = UNBOUNDED

    @property
    def has_window(self) -> bool:
        return self.left < UNBOUNDED

    def key_range(self, first: Position, last: Position) -> tuple[Position, Position]:
        """Between them, the queries at the positions `first .. last` see the keys `low .. high - 1`."""
        low = first - self.left
        high = last + self.right + 1
        return low, high


@dataclass(slots=True)
class Visibility(Reach):
    """Which keys a query sees."""

    skip_cached: bool = False  # keys that are skipped keep their positions
    skip_fresh: bool = False

    # [batch, 2] of (a, b), unused where a < 0: each query also sees up to key a - 1, and from position a on, b - 1.
    boundaries: Tensor | None = None
    # [B, T, 2], contiguous: a query sees no key before the first, or from the second on.
    key_ranges: Tensor | None = None
    tree_mask: Tensor | None = None  # int64 [B, T]; bit j: the query sees its sequence's j-th new token

    # Either [batch or 1, H or 1, queries or 1, keys or 1], or flat: then (i, j) of a sequence with m keys is element
    # mask_starts + i * (mask_offsets + m) + mask_offsets + j. A float mask is added to the logits.
    mask: Tensor | None = None
    mask_starts: Tensor | None = None
    mask_offsets: Tensor | None = None
    mask_bits: bool = False  # the flat mask holds eight elements a byte, lowest bit first
    mask_cached: bool = True  # whether the mask covers the cached keys too

    @property
    def flat_mask_size(self) -> int:
        assert self.mask is not None
        return 8 * len(self.mask) if self.mask_bits else len(self.mask)

    def part(self, rows: slice, tokens: slice, keys: slice, first_position: int) -> "Visibility":
        """For the queries `tokens`, of which the first sits at `first_position`, on the run of `keys`."""
        query_count = tokens.stop - tokens.start
        key_count = keys.stop - keys.start

        # A back end takes the last query to sit on the last key, so the reach is measured anew from there.
        last_position = first_position + query_count - 1
        low, high = self.key_range(last_position, last_position)
        left = keys.stop - 1 - low
        right = high - keys.stop
        left = UNBOUNDED if left >= key_count - 1 else max(left, -query_count)
        right = UNBOUNDED if right >= query_count - 1 else max(right, -key_count)

        mask = self.mask
        if mask is not None:
            # A dimension of size 1 broadcasts, and stays as it is.
            if mask.shape[0] > 1:
                mask = mask[rows]
            if mask.shape[2] > 1:
                mask = mask[:, :, tokens]
            if mask.shape[3] > 1:
                mask = mask[..., keys]
        key_ranges = self.key_ranges
        if key_ranges is not None:
            key_ranges = (key_ranges[rows, tokens].clamp_min(0) - keys.start).contiguous()
        return dataclasses.replace(self, left=left, right=right, key_ranges=key_ranges, mask=mask)


@dataclass(slots=True)
class Scoring:
    """How products become logits. The portable kernel is handed every field: see `launch/portable.py`."""

    scale: float
    softcap: float = 0.0
    sinks: Tensor | None = None  # [H]
    alibi_slopes: Tensor | None = None  # [batch or 1, H]; adds -slope * |position - key| after the cap
    # Adds slope * (key - position) instead. Under a cap, it adds slope * (key - the query's index) before the cap.
    alibi_signed: bool = False
    xai_length: int = 0  # past this position, logits are multiplied by log(position) / log(xai_length)

    def set_softcap(self, softcap: Any) -> None:
        self.softcap = check.number("softcap", softcap, positive=True)
        if not 1e-30 <= self.softcap <= 1e30:
            raise ValueError(f"the soft cap must be between 1e-30 and 1e30, got {softcap}")

    def set_sinks(self, sinks: Any, queries: Queries) -> None:
        dtypes = (*check.FLOATS, torch.float64)
        self.sinks = check.vector("sinks", sinks, queries.q.device, queries.heads, "one for each query head", dtypes)

    def set_alibi_slopes(self, slopes: Any, queries: Queries) -> None:
        check.tensor("alibi_slopes", slopes, check.FLOATS, queries.q.device, (1, 2))
        rows = slopes if slopes.dim() == 2 else slopes[None]
        heads = queries.heads
        if rows.shape[1] != heads or (rows.shape[0] != 1 and rows.shape[0] != queries.batch):
            raise ValueError(
                f"alibi_slopes must have shape [{heads}] or [{queries.batch}, {heads}], got {list(slopes.shape)}"
            )
        self.alibi_slopes = rows.contiguous()

    def set_xai_length(self, length: Any) -> None:
        """0 or less turns it off."""
        length = check.integer("xai_temperature_len", length, maximum=UNBOUNDED)
        if length == 1:
            raise ValueError("xai_temperature_len must be at least 2, since logits are divided by its logarithm; got 1")
        self.xai_length = max(length, 0)

    def part(self, rows: slice) -> "Scoring":
        """Without sinks, since they must count in only one of a query's parts."""
        slopes = self.alibi_slopes
        if slopes is not None and len(slopes) > 1:
            slopes = slopes[rows]
        return dataclasses.replace(self, sinks=None, alibi_slopes=slopes)


@dataclass(slots=True)
class Outputs:
    out: Tensor  # [B, T, H, Dv]
    own_out: bool = False  # `out` was allocated for this call; otherwise it may have any strides and overlap an input
    lse: Tensor | None = None  # [B, T, H], contiguous
    clear_padding: bool = True  # whether rows outside every sequence become (0, -inf) or stay as they are

    # The result over other keys, which this call's is merged with. `out` may be `carry`; `lse` may not be `carry_lse`.
    carry: Tensor | None = None  # fp32 [B, T, H, Dv]; not read where carry_lse is -inf
    carry_lse: Tensor | None = None  # [B, T, H], contiguous

    def part(self, rows: slice, tokens: slice) -> "Outputs":
        """Without an LSE, since a slice of it would not be contiguous."""
        return dataclasses.replace(self, out=self.out[rows, tokens], lse=None)


@dataclass(slots=True)
class Tuning:
    batch_invariant: bool = False  # then there are no fresh keys, no tree and no carry
    num_splits: int = 0  # 0: the back end chooses
    scratch_bytes: int = 2**26  # the most that it may then spend on them
    expand_bytes: int = 2**28  # the most that a prefill may spend on expanding its keys, or on the survey of a mask
    even_lengths: bool = False  # the caller knows that the sequences are about equally long, so no plan would help
    longest_queries: int = 0  # of a packed sequence, if the caller has told. A wrong number costs only time


@dataclass(slots=True)
class AttentionCall:
    queries: Queries
    kv: KV
    visibility: Visibility
    scoring: Scoring
    outputs: Outputs
    tuning: Tuning

    @property
    def group(self) -> int:
        """How many query heads share a KV head."""
        return self.queries.q.shape[2] // self.kv.k.shape[2]

    @property
    def features(self) -> set[str]:
        """The optional fields that are not at their defaults, by names such as `scoring.softcap`."""
        found = set()
        for prefix, record in zip(_RECORD_NAMES, _read_records(self), strict=True):
            for name, read, default in optional_fields(prefix, record.__class__):
                value = read(record)
                if value is not default and (default is None or value != default):
                    found.add(name)
        return found

    def sequences(self, first: int, end: int) -> "AttentionCall":
        """The call for some of the sequences. Only the one from 0 on clears the padding, so that one must run first."""
        if end - first == self.queries.batch:
            return self
        own = slice(first, end)
        bounds = slice(first, end + 1)
        by_query = slice(None) if self.queries.is_packed else own  # packed sequences share one batch entry
        queries = Queries(self.queries.q[by_query], end - first, _select(self.queries.cu_seqlens, bounds))
        kv = _with_selected(self.kv, own, "starts", "lengths", "page_table", "open_table")
        kv = _with_selected(kv, by_query, "fresh_k", "fresh_v")
        kv.cu_seqlens = _select(kv.cu_seqlens, bounds)
        if kv.page_table is None:
            kv = _with_selected(kv, own, "k", "v")
        visibility = _with_selected(self.visibility, by_query, "key_ranges")
        visibility = _with_selected(visibility, own, "mask")
        outputs = _with_selected(self.outputs, by_query, "out", "lse", "carry", "carry_lse")
        outputs.clear_padding = outputs.clear_padding and (first == 0 or not self.queries.is_packed)
        scoring = _with_selected(self.scoring, own, "alibi_slopes")
        return AttentionCall(queries, kv, visibility, scoring, outputs, self.tuning)

    def part(self, keys: int, rows: slice, tokens: slice, k: Tensor, v: Tensor, first_key: int) -> "AttentionCall":
        """For a host loop that meets the `keys` keys of a batched call one run at a time.

        The part has some `rows` and query `tokens`, which keep their positions, and the keys from `first_key` on that
        `k` and `v` hold. It has no sinks and no LSE.
        """
        first_position = keys - self.queries.tokens + tokens.start
        run = slice(first_key, first_key + k.shape[1])
        return AttentionCall(
            queries=self.queries.part(rows, tokens),
            kv=self.kv.part(rows, k, v, first_key),
            visibility=self.visibility.part(rows, tokens, run, first_position),
            scoring=self.scoring.part(rows),
            outputs=self.outputs.part(rows, tokens),
            tuning=self.tuning,
        )


_RECORD_NAMES = [field.name for field in dataclasses.fields(AttentionCall)]
_read_records = operator.attrgetter(*_RECORD_NAMES)


def _select(tensor: Tensor | None, rows: slice) -> Tensor | None:
    """A single row serves all sequences, and stays."""
    if tensor is None or len(tensor) == 1:
        return tensor
    return tensor[rows]


def _with_selected(record: Any, rows: slice, *names: str) -> Any:
    return dataclasses.replace(record, **{name: _select(getattr(record, name), rows) for name in names})


@functools.cache
def optional_fields(prefix: str, record: Any) -> list[tuple[str, Callable[[Any], Any], Any]]:
    """For each of a record's fields that has a default: its name as a feature, its getter, and that default."""
    found: list[Any] = []
    for field in dataclasses.fields(record):
        if field.default is not dataclasses.MISSING:
            found.append((f"{prefix}.{field.name}", operator.attrgetter(field.name), field.default))
    return found


def is_prefix(v: Tensor | None, k: Tensor | None) -> bool:
    """Whether `v` is a view of the first columns of `k`."""
    if k is None or v is None or k.data_ptr() != v.data_ptr() or v.shape[3] > k.shape[3]:
        return False
    # Reshaping gives a dimension of size 1 any stride.
    return all(k.shape[axis] == 1 or k.stride(axis) == v.stride(axis) for axis in range(3))
