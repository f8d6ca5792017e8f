"""Counts the times that torch waits for the GPU."""

import warnings
from contextlib import contextmanager

import torch


@contextmanager
def counting_syncs():
    """Yields a function that gives the count so far. Waiting for an event does not count."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        torch.cuda.set_sync_debug_mode("warn")
        try:
            yield lambda: sum("called a synchronizing" in str(each.message) for each in caught)
        finally:
            torch.cuda.set_sync_debug_mode("default")
