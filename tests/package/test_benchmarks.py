"""A benchmark does not time a wrong result in silence."""

import math
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

import models
from models import transformers


@pytest.fixture(autouse=True)
def checkout_on_path(monkeypatch):
    """Tests import `benchmarks` themselves, since kernels_ci collects this folder without the rest of the checkout."""
    monkeypatch.syspath_prepend(Path(__file__).resolve().parents[2])


@pytest.fixture
def cache_page(ops, monkeypatch):
    """The offloaded caches' page for a tiny model on the CPU. The logits from one kind of cache get a factor."""
    from benchmarks import llama, offload, timing

    class Peer(transformers.DynamicCache):
        """transformers cannot offload without a GPU."""

    def page(spoiled=None, factor=1.0):
        def spoil(attention, cache, ids):
            kind = {Peer: "peer", ops.hf.OffloadedCache: "ours"}.get(type(cache), "reference")
            return forward(attention, cache, ids) * (factor if kind == spoiled else 1.0)

        monkeypatch.setattr(llama, "forward", spoil)
        return offload.offloaded_cache(ops)

    def new_cache(offloading=False, **options):
        return Peer() if offloading else resident(**options)

    model = models.tiny("llama", "cpu")
    forward = llama.forward
    resident = transformers.DynamicCache
    monkeypatch.setattr(llama, "model", lambda: model)
    monkeypatch.setattr(llama, "prompt", lambda _: torch.arange(1, 21)[None])
    monkeypatch.setattr(timing, "wall", lambda calls, _: dict.fromkeys(calls, 1.0))
    monkeypatch.setattr("transformers.DynamicCache", new_cache)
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


@pytest.fixture
def against(monkeypatch, capsys):
    """Runs `--against` on made-up suites. A build is named after its microseconds, and "0" gives a wrong result."""
    from benchmarks import run, timing

    def check(microseconds):
        assert microseconds > 0, "a wrong result"

    def suite(ops):
        ours = {timing.OURS: lambda build: lambda: float(build.__name__)}
        yield timing.Workload("tiny", ours, {"peer": lambda: pytest.fail("a peer was prepared")}, check)

    def suite_with_a_new_op(ops):
        ops.new_op = lambda: 5.0
        yield timing.Workload("new", {timing.OURS: lambda build: build.new_op}, {}, check)
        yield from suite(ops)

    monkeypatch.setitem(run.SUITES, "merge", suite)
    monkeypatch.setitem(run.SUITES, "paged_int4", suite_with_a_new_op)
    monkeypatch.setattr(timing, "graph_times", lambda calls, cold: {name: call() for name, call in calls.items()})
    monkeypatch.setattr("kernels.get_local_kernel", lambda path: SimpleNamespace(__name__=path.name))
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)

    def main(*arguments):
        monkeypatch.setattr(sys, "argv", ["run.py", *map(str, arguments)])
        run.main()
        return capsys.readouterr().out

    return main


def test_against_prints_this_build_over_the_other_and_writes_nothing(against, tmp_path):
    printed = against("merge", "--build", 30, "--against", 20, "--out", tmp_path)
    assert printed.endswith("| tiny | 30.0 | 20.0 | 1.500 |\n")
    assert list(tmp_path.iterdir()) == []


def test_against_goes_on_past_what_an_older_build_lacks(against):
    printed = against("paged_int4", "--build", 30, "--against", 20)
    assert printed.endswith("| new | 5.0 | Not in that build | |\n| tiny | 30.0 | 20.0 | 1.500 |\n")


@pytest.mark.parametrize(("build", "other"), [(0, 20), (30, 0)])
def test_against_checks_both_builds(against, build, other):
    with pytest.raises(AssertionError, match="a wrong result"):
        against("merge", "--build", build, "--against", other)


def test_against_refuses_a_page_that_it_cannot_time(against, capsys):
    with pytest.raises(SystemExit):
        against("generate", "--against", 20)
    assert "--against cannot time generate" in capsys.readouterr().err
