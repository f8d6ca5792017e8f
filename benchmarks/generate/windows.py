"""The keys and values that a model with sliding-window layers keeps."""

import functools
from typing import Any

import torch
from torch import Tensor

from .. import llama, shapes, timing
from ..report import markdown
from . import calls
from .calls import show
from .peers import Attempts, Peers, cell

WINDOWS = 128, 512, 1024
TOKENS = 4096
NEW_TOKENS = 32
MIB = 2**20


def windows(ops: Any, peers: Peers) -> str:
    """The KV of a Gemma-like model, with five sliding layers to each full one"""
    attempts = Attempts(peers)
    lines = [show("Window", "Our KV", "transformers' KV", "Ours over theirs", "Our peak", "Their peak")]
    for window in WINDOWS:
        model = shapes.build(shapes.gemma_like(window))
        ids = shapes.prompts(model, 1, TOKENS - NEW_TOKENS)
        ours = functools.partial(calls.run, model, ids, NEW_TOKENS, custom_generate=ops.hf.generate)
        run, peak = timing.peak_bytes(ours)
        calls.check(model, run.sequences, NEW_TOKENS)
        ops.hf.release(model)
        # Its size is what ours is measured by, and it takes a second. So no option leaves it out.
        theirs = functools.partial(timing.peak_bytes, functools.partial(_their_bytes, model, ids))
        their_kv, their_peak = attempts.measure("Default loop", Peers.NONE, theirs) or (None, None)
        kv = run.stats.kv_bytes
        ratio = None if their_kv is None else kv / their_kv
        lines.append(show(f"{window:,}", _mib(kv), _mib(their_kv), cell(ratio), _mib(peak), _mib(their_peak)))
    note = (
        f"Sizes are in MiB, for one row that ends at {TOKENS:,} tokens. Our KV is `stats.kv_bytes`, and transformers' "
        "is its cache after the call.\nA peak is all that the call allocates at once, besides the weights.\n"
    )
    return f"{markdown(lines)}\n{note}{attempts.notes()}"


def _their_bytes(model: Any, ids: Tensor) -> int:
    mask = torch.ones_like(ids)
    out = model.generate(ids, attention_mask=mask, max_new_tokens=NEW_TOKENS, return_dict_in_generate=True)
    return sum(layer.keys.nbytes + layer.values.nbytes for layer in out[llama.cache_keyword(model)].layers)


def _mib(nbytes: int | None) -> str:
    return "" if nbytes is None else f"{nbytes / MIB:,.1f}"
