"""Requests come, grow and go in any order. Each must always find its own tokens in its pages, and none may leak."""

import collections
from array import array

import torch
from hypothesis import HealthCheck, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, precondition, rule, run_state_machine_as_test

from generation import engine

WINDOWS = None, 6
TOKENS = st.integers(1, 2)  # few, so that prefixes are often equal


def stamp(tokens, index):
    """Stands for a key, which depends on all the tokens up to it."""
    return float(hash(tuple(tokens[: index + 1])) % 2**20)


def test_the_pool_as_a_state_machine(ops, small_pages):
    request_class = engine(ops, "request").Request
    layers = [engine(ops, "stores.base").LayerSpec(1, 1, 1, torch.float32, window) for window in WINDOWS]

    class Machine(RuleBasedStateMachine):
        def __init__(self):
            super().__init__()
            paged_store = engine(ops, "stores.hybrid").paged_store
            self.store = paged_store(layers, [], torch.device("cpu"), lasting=True, budget=700)
            self.requests = []

        def keys(self, group):
            return self.store.pages.groups[group].tensors[group][0].view(-1)

        def slot(self, request, group, index):
            page = request.pages[group][index // 4]
            return None if page < 0 else page * 4 + index % 4

        @rule(tokens=st.lists(TOKENS, min_size=1, max_size=18))
        def admit(self, tokens):
            request = request_class(array("q", tokens), max_new_tokens=99)
            self.store.share(request)
            self.store.pages.copy_now()
            self.requests.append(request)

        @precondition(lambda self: self.requests)
        @rule(choice=st.integers(0, 9), count=st.integers(1, 9), token=TOKENS)
        def step(self, choice, count, token):
            request = self.requests[choice % len(self.requests)]
            end = min(request.computed + count, len(request.tokens))
            is_prefill = not request.is_decoding
            if not self.store.reserve(request, end):
                return
            for group in range(len(WINDOWS)):
                for index in range(request.computed, end):
                    if (slot := self.slot(request, group, index)) is not None:
                        self.keys(group)[slot] = stamp(request.tokens, index)
            if end == len(request.tokens):
                request.tokens.append(token)
            self.store.commit(request, end, shares=is_prefill)

        @precondition(lambda self: self.requests)
        @rule(choice=st.integers(0, 9))
        def release(self, choice):
            self.store.release(self.requests.pop(choice % len(self.requests)))

        @rule()
        def abandon_all(self):
            self.requests = []
            self.store.pages.recount()

        @invariant()
        def each_request_sees_its_own_tokens(self):
            for request in self.requests:
                for group, window in enumerate(WINDOWS):
                    for index in range(max(request.computed - (window or 999) + 1, 0), request.computed):
                        assert self.keys(group)[self.slot(request, group, index)] == stamp(request.tokens, index)

        @invariant()
        def each_page_is_counted_once(self):
            for group, pool in enumerate(self.store.pages.pools):
                held = collections.Counter(page for each in self.requests for page in each.pages[group] if page >= 0)
                assert pool.references == held
                assert sorted([*held, *pool.cached, *pool.free]) == list(range(pool.capacity))
                assert set(pool.cached) == set(self.store.pages.index.owners[group]) - set(held)
            assert self.store.device_bytes <= 700

    options = settings(max_examples=60, stateful_step_count=60, derandomize=True, deadline=None, database=None)
    run_state_machine_as_test(Machine, settings=settings(options, suppress_health_check=list(HealthCheck)))
