"""Introduces a `CompressedCache`'s press to the model and the prompt of a call."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from ..._engine.request import Request
from ..._engine.step import Step
from ..._engine.stores.base import Store
from ...presses import _scoring
from .._compressed import CompressedCache
from .engines import Engine


@contextlib.contextmanager
def pressing(cache: CompressedCache, model: Any, engine: Engine, requests: list[Request]) -> Iterator[None]:
    def read_rows() -> list[Tensor] | None:
        if any(request.media or request.embeds is not None for request in requests):
            return None
        return [torch.tensor(own.tokens[: own.prompt_length].tolist(), device=model.device) for own in requests]

    def run(step: Step, store: Store) -> Tensor:
        if cache._compressor is None or cache.get_seq_length():
            return engine.view(step, store)
        with cache._compressor.reading(model, engine.view, read_rows):
            return engine.view(step, store)

    _scoring.start(cache._press, model)
    engine.runner.model = run
    try:
        yield
    finally:
        engine.runner.model = engine.view
