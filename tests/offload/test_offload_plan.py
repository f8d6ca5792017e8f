"""The sizes of offloaded blocks and chunks."""

import importlib

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

QUERY_BYTES, KEY_BYTES, WAVE = 4 * 32 * 131, 4096, 4224  # 32 and 8 heads of 128 in bf16, on an H100


@pytest.fixture
def plan(ops):
    return importlib.import_module(f"{ops.__name__}._offload.plan")


def lengths(spans):
    return [span.stop - span.start for span in spans]


def test_every_plan_fits_its_budget(plan):
    counts, sizes = st.integers(1, 2**21), st.integers(1, 2**16)

    @settings(max_examples=1000, deadline=None, derandomize=True, database=None)
    @given(st.integers(1, 300), counts, counts, sizes, sizes, st.integers(1, 132), st.booleans(), st.integers(0, 2**33))
    def check(rows, queries, keys, per_query, per_key, tiles, all_rows, spare):
        few = min(queries, 128) * per_query + 3 * min(keys, 128) * per_key
        budget = few * (rows if all_rows else 1) + plan.SLACK_BYTES + spare
        chosen = plan.choose("budget", budget, rows, queries, keys, per_query, per_key, 128 * tiles, all_rows)
        assert (rows if all_rows else 1) <= chosen.rows <= rows
        assert min(queries, 128) <= chosen.queries <= queries and min(keys, 128) <= chosen.keys <= keys
        used = chosen.rows * (chosen.queries * per_query + 3 * chosen.keys * per_key) + chosen.scratch_bytes
        assert used + plan.SLACK_BYTES <= budget

    check()


def test_spans_cover_their_range_once(plan):
    sizes = st.integers(1, 5000)

    @settings(max_examples=300, deadline=None, derandomize=True, database=None)
    @given(sizes, st.integers(0, 20000), sizes, sizes, st.integers(2, 9))
    def check(first, count, most, size, factor):
        end = first + count
        for spans in plan.spans(first, end, most, size), plan.growing_spans(first, end, most, size, factor):
            spans = list(spans)
            assert [first, *(span.stop for span in spans)] == [*(span.start for span in spans), end]
            assert all(0 < length <= most for length in lengths(spans))
        even = lengths(plan.blocks(count, most, size))
        assert sum(even) == count and len(even) == -(-count // most) and even == sorted(even, reverse=True)

    check()


@pytest.mark.parametrize("tokens", [2**17, 2**20, 2**24])
def test_long_prompts_take_whole_waves_and_the_same_memory(plan, tokens):
    assert plan.wave_queries(132, 32) == WAVE
    chosen = plan.choose("budget", 2**30, 1, tokens, tokens, QUERY_BYTES, KEY_BYTES, WAVE)
    assert chosen.queries == chosen.keys == 8 * WAVE
    *whole, last = lengths(plan.blocks(tokens, chosen.queries, chosen.unit))
    assert set(whole) <= {7 * WAVE, 8 * WAVE}
    assert last > 6 * WAVE


@pytest.mark.parametrize("queries, waves, expected", [(9048, 2, [4608, 4440]), (8576, 1, [2944, 2816, 2816])])
def test_no_block_copies_every_key_for_a_few_queries(plan, queries, waves, expected):
    assert lengths(plan.blocks(queries, waves * WAVE, WAVE)) == expected


@pytest.mark.parametrize("tiles, expected", [(0, 0), (33, 33), (34, 37), (58, 61)])
def test_a_last_round_is_filled_up(plan, tiles, expected):
    assert plan.fill_round(tiles * 128, 32, 132) == expected * 128


def test_a_small_budget_is_not_rounded_away(plan):
    chosen = plan.choose("budget", 200 * 2**20, 1, 2**17, 2**17, QUERY_BYTES, KEY_BYTES, WAVE)
    assert 1.5 * WAVE < chosen.queries < 2 * WAVE and chosen.unit == 128


def test_short_sequences_are_attended_to_together(plan):
    assert plan.choose("budget", 2**28, 512, 128, 256, QUERY_BYTES, KEY_BYTES, WAVE).rows >= 16


@pytest.mark.parametrize("is_direct, expected", [(True, [4096, 28672]), (False, [4096, 8192, 10240, 10240])])
def test_chunks_grow_more_slowly_from_pageable_memory(plan, is_direct, expected):
    assert lengths(plan.growing_spans(0, 2**15, 2**15, 4096, plan.growth(2**15, 4, is_direct))) == expected
    assert plan.growth(1, 4, is_direct) is None
