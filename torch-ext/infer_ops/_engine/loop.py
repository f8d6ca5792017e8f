"""The decoding loop: plan a step, run it, pick its tokens, and hand them to their requests.

Where it can, it starts the next step before it reads a step's tokens, so that the device never waits for the host.
The tokens then pass from one step to the next on the device.
"""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from .request import NO_TOKEN
from .runner import InFlight, Result, Runner
from .sampler import Sampler
from .scheduler import Scheduler
from .step import Download, Plan, upload


@dataclass
class Counts:
    steps: int = 0
    replays: int = 0
    drafted: int = 0
    accepted: int = 0


class Launched(NamedTuple):
    plan: Plan
    was_replayed: bool
    in_flight: InFlight | None  # None if the step picked no tokens
    download: Download | None


class Loop:
    def __init__(
        self,
        runner: Runner,
        scheduler: Scheduler,
        sampler: Sampler,
        stop_tokens: Iterable[int] = (),
        after_step: Callable[[], None] = lambda: None,
    ) -> None:
        """`after_step` may end requests and change their allowances."""
        self.runner = runner
        self.scheduler = scheduler
        self.sampler = sampler
        self.stop_tokens = frozenset(stop_tokens)
        self.after_step = after_step
        self.counts = Counts()

    def run(self) -> None:
        """Until no request can take a step."""
        overlaps = self.scheduler.plans_ahead and self.sampler.picks_on_device
        earlier: Launched | None = None
        while True:
            plan = self.scheduler.plan()
            if plan is None and earlier is None:
                return
            launched = None if plan is None else self._launch_or_make_room(plan, earlier)
            if earlier is not None:
                self._collect(earlier)
            earlier = launched
            if launched is not None and not overlaps:
                self._collect(launched)
                earlier = None

    def _launch_or_make_room(self, plan: Plan, earlier: Launched | None) -> Launched | None:
        try:
            result = self.runner.run(plan, self.scheduler.store, earlier and earlier.in_flight)
            picked = self.sampler.pick(plan.sampled, *_sampled_rows(plan, result)) if plan.sampled else None
        except torch.OutOfMemoryError:
            self.runner.drop_graphs()
            if not self.scheduler.make_room(plan):
                raise
            return None

        for work in plan.sampled:
            work.request.tokens.append(NO_TOKEN)
            work.request.pending += 1
        if self.scheduler.plans_ahead:
            self.scheduler.commit(plan, [0] * len(plan.sampled))
        if picked is None:
            return Launched(plan, result.was_replayed, None, None)
        in_flight = InFlight(picked.tokens, {work.request: row for row, work in enumerate(plan.sampled)})
        download = Download(*(tensor for tensor in picked if tensor is not None))
        return Launched(plan, result.was_replayed, in_flight, download)

    def _collect(self, launched: Launched) -> None:
        plan = launched.plan
        if plan.is_decode and any(work.request.finish_reason is None for work in plan.works):
            self.counts.steps += 1
            self.counts.replays += int(launched.was_replayed)
        accepted = [0] * len(plan.sampled)
        if launched.download is not None:
            accepted = self._hand_out(plan, *launched.download.read())
        if not self.scheduler.plans_ahead:
            self.scheduler.commit(plan, accepted)
        self.after_step()

    def _hand_out(self, plan: Plan, tokens: list[list[int]], logprobs: list[list[float]] | None = None) -> list[int]:
        """Returns how many drafts each work keeps."""
        most = self.scheduler.most_accepted(plan, tokens)
        accepted = []
        for row, work in enumerate(plan.sampled):
            request = work.request
            received = 0
            for token in tokens[row][: most + 1]:
                if token == NO_TOKEN or request.finish_reason is not None:
                    break
                request.receive(token, self.stop_tokens)
                if logprobs is not None:
                    request.logprobs.append(logprobs[row][received])
                received += 1
            accepted.append(max(received - 1, 0))
            self.counts.drafted += len(work.drafts)
        self.counts.accepted += sum(accepted)
        return accepted


def _sampled_rows(plan: Plan, result: Result) -> tuple[Tensor, Tensor]:
    """The logits `[rows, width, V]` of the sampled works, and the last token that each had before its drafts."""
    count = len(plan.sampled)
    tokens = result.step.tokens
    if plan.logit_rows is not None:
        rows = upload({"rows": np.array(plan.logit_rows, np.int64)}, tokens.device)["rows"]
        return result.logits[rows], tokens[rows, -result.logits.shape[1]]
    if plan.is_decode:
        return result.logits[:count], tokens[:count, 0]
    return result.logits[0, :count, None], tokens[0, result.step.keep][:count]
