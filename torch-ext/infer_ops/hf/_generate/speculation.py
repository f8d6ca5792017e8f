"""Makes the drafter of a call."""

import contextlib
from collections.abc import Iterator

from ..._engine.drafters import Assistant, Drafter, PromptLookup
from ..._engine.loop import Loop
from ..._engine.request import Request
from ..._engine.sampler import Sampler
from ..._engine.stores.paged import PagedStore
from ..._models.view import check_model
from .engines import Engine, engine_of
from .settings import Speculation


@contextlib.contextmanager
def drafter_for(
    speculation: Speculation,
    target: Engine,
    requests: list[Request],
    early_stops: list[int],
    chunk: int,
    captures: bool,
) -> Iterator[tuple[Drafter | None, PagedStore | None]]:
    """The drafter, if any, and the pages of its assistant, if any."""
    if speculation.assistant is None:
        yield (PromptLookup(speculation.drafts, speculation.ngram) if speculation.drafts else None), None
        return

    model = speculation.assistant
    check_model(model, target.view.device)
    with engine_of(model, target.fuse) as engine, engine.pages(model, None) as store:
        spec = engine.view.spec
        shadows = {request: _shadow(request, engine) for request in requests if request.embeds is None}
        store.rewind_tokens = speculation.drafts + 1
        scheduler = engine.scheduler(store, list(shadows.values()), chunk, None, captures)
        loop = Loop(engine.runner, scheduler, Sampler(early_stops, vocabulary=target.view.spec.vocabulary))
        known_tokens = min(spec.vocabulary, model.get_input_embeddings().num_embeddings)
        yield Assistant(speculation.drafts, shadows, spec.context, known_tokens, loop.run, bool(spec.mixers)), store
        store.rewind_tokens = 0


def _shadow(request: Request, assistant: Engine) -> Request:
    """It has no allowance until the first draft is asked for."""
    return Request(
        request.tokens[:],
        request.max_new_tokens + 1,  # for a spare draft
        request.min_new_tokens,
        request.sampling,
        request.seed,
        rope=assistant.view.spec.rope,
        allowance=0,
        is_tentative=True,
    )
