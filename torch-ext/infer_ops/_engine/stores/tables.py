"""Turns the requests' pages into the arrays that a step's attention reads."""

import numpy as np

from ..._runtime.sizes import ceil_div, power_of_two
from ..prefixes import NO_PAGE
from ..step import Arrays, Work
from .paged import PagedStore

WORTH_GROUPING = 8192  # tokens that a step would otherwise read again. Fewer do not pay for two more launches
MOST_LEVELS = 8
MOST_OVER_MEAN = 1.03  # up to here, waiting for the longest row costs less than sharing the work out


def for_decode(store: PagedStore, works: list[Work], rows: int, width: int, table_width: int) -> Arrays:
    """Each work has `width` tokens. Rows past the works have no keys, and write nothing."""
    count = len(works)
    starts = np.array([work.start for work in works])
    kv_lens = np.zeros(rows, np.int32)
    kv_lens[:count] = starts + width
    arrays: Arrays = {"kv_lens": kv_lens}
    if rows > 1 and kv_lens.max() <= MOST_OVER_MEAN * kv_lens.mean():
        arrays["even_lens"] = kv_lens  # only its presence counts, which gives such steps a graph of their own
    for group, window in enumerate(store.windows):
        table = _page_table(works, group, rows, table_width)
        slots = np.full((rows, width), -1, np.int64)
        slots[:count] = _slots(table, np.arange(count)[:, None], starts[:, None] + np.arange(width), store.page_size)
        arrays |= {f"table{group}": table, f"slots{group}": slots}
        if window is None and count > 1 and not store.pages.groups[group].format.seals:
            arrays |= _shared_prefixes(table, starts, kv_lens, width, store.page_size)
    return arrays


def for_prefill(store: PagedStore, works: list[Work], rows: int, width: int, table_width: int) -> Arrays:
    """The works follow each other in one row of `width` tokens."""
    cached_lens = np.zeros(rows, np.int32)
    kv_lens = np.zeros(rows, np.int32)
    cached_lens[: len(works)] = [work.start for work in works]
    kv_lens[: len(works)] = [work.end for work in works]
    counts = kv_lens - cached_lens
    cu_seqlens = np.concatenate([[0], counts.cumsum()]).astype(np.int32)
    token_rows = np.repeat(np.arange(rows), counts)
    indices = np.concatenate([np.arange(work.start, work.end) for work in works])
    arrays: Arrays = {"kv_lens": kv_lens, "cached_lens": cached_lens, "cu_seqlens": cu_seqlens}
    for group in range(len(store.windows)):
        table = _page_table(works, group, rows, table_width)
        slots = np.full((1, width), -1, np.int64)
        slots[0, : len(indices)] = _slots(table, token_rows, indices, store.page_size)
        arrays |= {f"table{group}": table, f"slots{group}": slots}
    return arrays


def _page_table(works: list[Work], group: int, rows: int, width: int) -> np.ndarray:
    table = np.full((rows, width), NO_PAGE, np.int32)
    for row, work in enumerate(works):
        pages = work.request.pages[group][:width]
        table[row, : len(pages)] = pages
    return table


def _slots(table: np.ndarray, rows: np.ndarray, indices: np.ndarray, page_size: int) -> np.ndarray:
    """Negative, so that nothing is written, for a token whose page is not kept."""
    slots = table[rows, indices // page_size].astype(np.int64) * page_size + indices % page_size
    return np.maximum(slots, -1)


def _shared_prefixes(table: np.ndarray, starts: np.ndarray, kv_lens: np.ndarray, width: int, page_size: int) -> Arrays:
    """Where neighbouring rows share enough pages, they form a run, which reads those pages once.

    `starts` is each real row's first new token. Returns no arrays if the step is better left whole.
    """
    count = len(starts)
    if not (table[1:count, 0] == table[: count - 1, 0]).any():
        return {}
    equal_pages = (table[1:count] == table[: count - 1]).cumprod(1).sum(1)
    common = np.minimum(equal_pages, np.minimum(starts[1:], starts[:-1]) // page_size)
    levels = np.unique(common[common > 0])[-MOST_LEVELS:]
    if len(levels) == 0:
        return {}
    first_rows, run_pages, saved_pages = max((_runs(common, level) for level in levels), key=lambda runs: runs[2])
    if saved_pages * page_size < WORTH_GROUPING:
        return {}

    runs = len(first_rows)
    first_row_of_run = np.full(power_of_two(runs) + 1, count, np.int32)
    first_row_of_run[:runs] = first_rows
    run_table = np.full((power_of_two(runs), table.shape[1]), NO_PAGE, np.int32)
    run_table[:runs] = table[first_rows]
    run_lens = np.zeros(power_of_two(runs), np.int32)
    run_lens[:runs] = run_pages * page_size

    skipped_pages = np.zeros(len(table), np.int32)
    skipped_pages[:count] = np.repeat(run_pages, np.diff(first_row_of_run[: runs + 1]))
    own_lens = kv_lens - skipped_pages * page_size
    own_width = power_of_two(max(ceil_div(int(own_lens.max()), page_size), 2))
    own_columns = (skipped_pages[:, None] + np.arange(own_width)).clip(max=table.shape[1] - 1)
    return {
        "run_boundaries": first_row_of_run * width,
        "run_table": run_table,
        "run_lens": run_lens,
        "own_table": np.take_along_axis(table, own_columns, 1),
        "own_lens": own_lens,
    }


def _runs(common: np.ndarray, level: int) -> tuple[np.ndarray, np.ndarray, int]:
    """Joins the neighbours that share at least `level` pages: each run's first row, its pages, and the pages saved.

    `common[i]` counts the pages that row i shares with the next.
    """
    first_rows = np.flatnonzero(np.concatenate([[True], common < level]))
    sizes = np.diff(first_rows, append=len(common) + 1)
    within_runs = np.append(np.where(common >= level, common, common.max()), common.max())
    pages = np.where(sizes > 1, np.minimum.reduceat(within_runs, first_rows), 0)
    return first_rows, pages, int((pages * (sizes - 1)).sum())
