"""Decides which requests take the next step, when their keys and values are in GPU pages.

Prompts are read first, as many as there is room for. Then all running requests decode together. When pages run out,
the latest request is set aside: it gives its pages up, and is read again later.
"""

from abc import ABC, abstractmethod

import torch

from . import batching
from .drafters import Drafter
from .request import Request, Variant
from .sharing import Lead, order_for_sharing
from .step import Plan, Work
from .stores.base import Store
from .stores.paged import PagedStore

MAX_ROWS = 512
SMALLEST_CHUNK = 64  # below this, a shorter step frees too little memory to matter
ADMIT_SHARE = 16  # new requests wait until one row in this many is free, since their prefill interrupts the others


class Scheduler(ABC):
    store: Store
    plans_ahead: bool  # whether it can plan a step before the host has read the tokens of the last one

    @abstractmethod
    def plan(self) -> Plan | None:
        """None if no request can take a step."""

    @abstractmethod
    def commit(self, plan: Plan, accepted: list[int]) -> None:
        """The plan has run. Each of its sampled works keeps that many of its drafts."""

    @abstractmethod
    def make_room(self, plan: Plan) -> bool:
        """The device ran out of memory in this plan. Returns whether a later one may need less."""

    def most_accepted(self, plan: Plan, tokens: list[list[int]]) -> int:
        """How many drafts a request may keep, given the tokens that all rows got."""
        return len(tokens[0])


class PagedScheduler(Scheduler):
    def __init__(
        self,
        store: PagedStore,
        requests: list[Request],
        chunk_tokens: int,
        drafter: Drafter | None = None,
        pads_decode: bool = False,
        pads_prefill: bool = False,
    ) -> None:
        """Padded steps have few shapes, so that graphs can replay them."""
        self.store: PagedStore = store
        self.plans_ahead = drafter is None
        self._drafter = drafter
        self._pads_decode = pads_decode
        self._pads_prefill = pads_prefill
        self._chunk_tokens = chunk_tokens
        self._max_rows = MAX_ROWS
        self._is_full = False  # a request did not fit, and none has left since
        self._running: list[Request] = []  # earliest first
        self.finished = 0  # requests that have left
        self._waiting, self._leads = order_for_sharing(requests)
        store.draft_tokens = 0 if drafter is None else drafter.count
        store.expect(self._waiting, [self._leads[request].shared for request in self._waiting], MAX_ROWS)

    def plan(self) -> Plan | None:
        self._retire()
        return self._plan_prefill() or self._plan_decode() or self._plan_after_setting_aside()

    def commit(self, plan: Plan, accepted: list[int]) -> None:
        kept_drafts = {work.request: count for work, count in zip(plan.sampled, accepted, strict=True)}
        for request, _, end, _ in plan.works:
            self.store.commit(request, end + kept_drafts.get(request, 0), shares=not plan.is_decode)

    def make_room(self, plan: Plan) -> bool:
        tokens = sum(work.end - work.start for work in plan.works)
        if not plan.is_decode and SMALLEST_CHUNK < tokens <= self._chunk_tokens:  # a longer one is a single block
            self._chunk_tokens = tokens // 2
        elif len(plan.works) > 1:
            self._max_rows = len(plan.works) // 2
        elif self.store.device_bytes > 2 * self._bytes_of(plan.works[0].request):
            self._start_over(most_bytes=self.store.device_bytes // 2)
        else:
            return False
        return True

    def _bytes_of(self, request: Request) -> int:
        slot_bytes = sum(mixer.slot_bytes for mixer in self.store.mixers)
        slots = 3 + self.store.draft_tokens + self.store.rewind_tokens
        return self.store.pages.bytes_of([len(own) for own in request.pages]) + slots * slot_bytes

    def _retire(self) -> None:
        for request in list(self._running):
            if request.finish_reason is not None:
                self._running.remove(request)
                self.store.release(request)
                self.finished += 1
                self._is_full = False
            elif request.can_step and (request.must_restart or request.has_lost_state):
                self._set_aside(request)

    def _plan_prefill(self) -> Plan | None:
        works: list[Work] = []
        for request in list(self._running):
            if request.can_step and not request.is_decoding and request in self._running:
                self._add_chunk(request, works)
        if self._waiting and self._may_admit():
            self._admit(works)
        if not works:
            return None
        self.store.pages.copy_now()
        variant = _variant(works[0])
        pads = self._pads_prefill and works[0].request.rope.recurs(variant)
        return batching.prefill_plan(works, variant, self.store, pads)

    def _may_admit(self) -> bool:
        stepping = sum(request.can_step for request in self._running)
        if stepping == 0:
            return True
        wanted = min(len(self._waiting), max(self._max_rows // ADMIT_SHARE, 1))
        return not self._is_full and self._max_rows - stepping >= wanted

    def _admit(self, works: list[Work]) -> None:
        unfinished = [request for request in self._waiting if request.finish_reason is None]
        self.finished += len(self._waiting) - len(unfinished)
        self._waiting = unfinished
        rows = sum(request.can_step for request in self._running)
        self._is_full = False
        for request in list(self._waiting):
            if rows >= self._max_rows or self._room_in_chunk(works) <= 0 or self._is_full:
                break
            if not request.can_step or self._waits_for_lead(self._leads[request]):
                continue
            if request.must_restart:
                request.read_at_once = len(request.tokens)
            self._waiting.remove(request)
            self._running.append(request)
            rows += 1
            self.store.share(request)
            self._add_chunk(request, works, spare_pages=rows - 1)

    def _waits_for_lead(self, lead: Lead) -> bool:
        """Whether another request is about to compute the prefix that this one shares."""
        leader = lead.request
        if leader is None or not leader.can_step:
            return False
        has_been_read = leader.new_count > 0 and not leader.is_tentative
        return not has_been_read and leader.computed < lead.shared

    def _room_in_chunk(self, works: list[Work]) -> int:
        return self._chunk_tokens - sum(work.end - work.start for work in works)

    def _add_chunk(self, request: Request, works: list[Work], spare_pages: int = 0) -> None:
        start = request.computed
        end = min(len(request.tokens), start + self._room_in_chunk(works), request.variant_end(start))
        if request.embeds is not None and start < request.prompt_length:
            end = min(end, request.prompt_length)
        block_start, block_end = request.block_around(end)
        end = block_start if block_start > start or works else block_end
        work = Work(request, start, end)
        if end <= start or len(works) >= self._max_rows or (works and not _can_share_a_step(work, works[0])):
            return
        if self._reserve(request, end, works, spare_pages):
            works.append(work)

    def _plan_decode(self) -> Plan | None:
        ready = [request for request in self._running if request.can_step and request.is_decoding]
        if not ready:
            return None
        variant = ready[0].variant(ready[0].computed)
        ready = [request for request in ready if request.variant(request.computed) == variant][: self._max_rows]
        drafts = [()] * len(ready) if self._drafter is None else self._drafter.propose(ready)
        width = 1 + self._drafter.count if self._drafter is not None and any(drafts) else 1

        works: list[Work] = []
        for request, own_drafts in zip(ready, drafts, strict=True):
            start = request.computed
            if request.is_decoding and self._reserve(request, start + width, works):  # unless just set aside
                works.append(Work(request, start, start + 1, own_drafts))
        if not works:
            return None
        self.store.pages.copy_now()
        pads = self._pads_decode and works[0].request.rope.recurs(variant)
        return batching.decode_plan(works, variant, self.store, width, pads)

    def _plan_after_setting_aside(self) -> Plan | None:
        """Requests that have just been set aside may now fit, one at a time."""
        if not any(request.can_step for request in self._waiting):
            return None
        plan = self._plan_prefill() or self._plan_decode()
        if plan is None:
            self._start_over()
            plan = self._plan_prefill()
        if plan is None:
            length = next(len(request.tokens) for request in self._waiting if request.can_step)
            raise torch.OutOfMemoryError(
                f"the keys and values of one sequence of {length:,} tokens do not fit on the device. "
                "hf.OffloadedCache and hf.CompressedCache need less memory"
            )
        return plan

    def _reserve(self, request: Request, end: int, planned: list[Work], spare_pages: int = 0) -> bool:
        """Sets other requests aside until this one has its pages. Failing that, it is set aside itself."""
        while not self.store.reserve(request, end, spare_pages, is_alone=len(self._running) == 1):
            self._is_full = True
            later = self._running[self._running.index(request) + 1 :]
            idle = [other for other in self._running if not other.can_step]
            busy = {work.request for work in planned}
            candidates = [other for other in [*later, *idle] if other not in busy]
            if not candidates:
                self._set_aside(request)
                return False
            self._set_aside(candidates[-1])
        return True

    def _set_aside(self, request: Request) -> None:
        self._running.remove(request)
        self.store.release(request)
        self._waiting.insert(0, request)

    def _start_over(self, most_bytes: int | None = None) -> None:
        """Gives all pages back to the device, so that they can be shared out anew among the groups of layers."""
        for request in reversed(list(self._running)):
            self._set_aside(request)
        self.store.pages.clear()
        self.store.pages.device_limit = most_bytes


def _variant(work: Work) -> Variant:
    return work.request.variant(work.start)


def _can_share_a_step(first: Work, second: Work) -> bool:
    return _variant(first) == _variant(second) and batching.reads_embeds(first) == batching.reads_embeds(second)
