"""A benchmark does not time a wrong result in silence."""

import math
from pathlib import Path

import pytest
import torch

import models
from models import transformers


@pytest.fixture
def cache_page(ops, monkeypatch):
    """The offloaded caches' page for a tiny model on the CPU. The logits from one kind of cache get a factor."""
    # Imported here, since kernels_ci collects this folder without the rest of the checkout.
    monkeypatch.syspath_prepend(Path(__file__).resolve().parents[2])
    from benchmarks import llama, offload, timing

    class Peer(transformers.DynamicCache):
        """transformers cannot offload without a GPU."""

    def page(spoiled=None, factor=1.0):
        def spoil(attention, cache, ids):
            kind = {Peer: "peer", ops.hf.OffloadedCache: "ours"}.get(type(cache), "reference")
            return forward(attention, cache, ids) * (factor if kind == spoiled else 1.0)

        monkeypatch.setattr(llama, "forward", spoil)
        return offload.offloaded_cache(ops)

    model, forward, resident = models.tiny("llama", "cpu"), llama.forward, transformers.DynamicCache
    monkeypatch.setattr(llama, "model", lambda: model)
    monkeypatch.setattr(llama, "prompt", lambda _: torch.arange(1, 21)[None])
    monkeypatch.setattr(timing, "wall", lambda calls, _: dict.fromkeys(calls, 1.0))
    monkeypatch.setattr("transformers.DynamicCache", lambda offloading=False: Peer() if offloading else resident())
    return page


def test_right_logits_leave_only_the_table(cache_page):
    assert [line[0] for line in cache_page().splitlines()] == ["|"] * 5


@pytest.mark.parametrize("factor", [-1.0, math.nan])
def test_a_peer_with_wrong_logits_is_named_on_the_page(cache_page, factor):
    page = cache_page("peer", factor)
    assert f"offloaded gave wrong logits: their cosine with a resident cache's is {factor:.3f}" in page


@pytest.mark.parametrize("factor", [-1.0, math.nan])
def test_our_wrong_logits_stop_the_benchmark(cache_page, factor):
    with pytest.raises(AssertionError, match="all on the host gave wrong logits"):
        cache_page("ours", factor)
