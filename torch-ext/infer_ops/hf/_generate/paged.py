"""Runs a transformers model over a paged cache, through an attention function of its own."""

import bisect
import itertools
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from transformers import AttentionInterface, AttentionMaskInterface
from transformers.masking_utils import causal_mask_function

from ... import paged_attention, unpad, write_kv
from .forward import Forward
from .inputs import Prompt
from .pages import Pages
from .settings import refuse

NAME = "infer_ops_generate"


@dataclass
class Pass:
    """What the layers of one forward pass need."""

    pages: Pages
    slots: Tensor  # [B, T], or [1, T] when packed
    kv_lens: Tensor  # [B], these tokens included
    cu_seqlens: Tensor | None = None
    layers: int = 0  # that have attended so far


_current: ContextVar[Pass] = ContextVar(NAME)  # not every model hands its keywords down to attention


class PagedModel:
    in_lockstep = False  # each row has a length of its own

    def __init__(self, model: Any, prompt: Prompt, last_position: int) -> None:
        AttentionInterface.register(NAME, _attend)
        AttentionMaskInterface.register(NAME, _window)
        self.forward, self.prompt = Forward(model, NAME, last_position), prompt
        self.pages = Pages(len(prompt.ids), prompt.ids.device)

    def reserve(self, new_tokens: int) -> None:
        self.pages.reserve([length + new_tokens for length in self.prompt.lengths])

    def prefill(self, chunk: int) -> Tensor:
        """Reads the real tokens of all rows as one stream, `chunk` at a time. Returns each row's last logits."""
        ends = list(itertools.accumulate(self.prompt.lengths))
        packed = unpad(self.prompt.ids, mask=self.prompt.mask, token_num=ends[-1])
        positions, logits = packed.positions.long(), []
        slots = self.pages.slots(packed.batch_ids, positions)
        for start in range(0, ends[-1], chunk):
            end = min(start + chunk, ends[-1])
            kv_lens, cu_seqlens = packed.cu_seqlens.clamp_max(end).diff(), packed.cu_seqlens.clamp(start, end) - start
            ending = packed.last_indices[bisect.bisect(ends, start) : bisect.bisect(ends, end)].long() - start
            part = None, slice(start, end)
            state = Pass(self.pages, slots[part], kv_lens, cu_seqlens)
            logits.append(self._run(state, packed.tokens[part], positions[part], ending)[0])
        return torch.cat(logits)

    def step(self, tokens: Tensor, positions: Tensor) -> Tensor:
        """From `[B, T]` to logits `[B, T, V]`. Whatever the cache held from the first position on is forgotten."""
        rows = torch.arange(len(tokens), device=tokens.device)[:, None]
        state = Pass(self.pages, self.pages.slots(rows, positions), (positions[:, -1] + 1).int())
        return self._run(state, tokens, positions, tokens.shape[1])

    @property
    def kv_bytes(self) -> int:
        return self.pages.nbytes

    def _run(self, state: Pass, tokens: Tensor, positions: Tensor, keep: int | Tensor) -> Tensor:
        # Without a mask, transformers would search the positions for packed sequences, and sync.
        mask, outer = torch.ones_like(tokens, dtype=torch.bool), _current.set(state)
        try:
            logits = self.forward(tokens, positions, keep, attention_mask=mask, use_cache=False)
        finally:
            _current.reset(outer)
        if state.layers < (config := self.forward.config).num_hidden_layers:
            refuse(f"models whose layers do not all use transformers' attention interface ({config.model_type})")
        return logits


def _window(*, mask_function: Any, local_size: int | None = None, use_vmap: bool = False, **_: Any) -> int | None:
    """Takes the place of a mask, since some models tell their attention of a sliding window in no other way."""
    if use_vmap or (local_size is None and mask_function is not causal_mask_function):
        refuse("models with masks other than a causal one and a sliding window")
    return local_size


def _attend(
    module: torch.nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: int | None,
    dropout: float = 0.0,
    scaling: float | None = None,
    softcap: float | None = None,
    s_aux: Tensor | None = None,
    **others: Any,
) -> tuple[Tensor, None]:
    """Takes the new tokens as `[B, heads, T, dim]`, and returns `[B, T, heads, dim]`."""
    if (state := _current.get(None)) is None:
        refuse("other threads running the same model while it does, except through it")
    if dropout:
        refuse(f"attention dropout ({dropout}): call model.eval()")
    for name, other in (others | {"a mask of their own": attention_mask}).items():
        if isinstance(other, Tensor) and name not in ("position_ids", "cache_position"):
            refuse(f"models that pass {name} to their attention")

    # Under autocast, rotary embedding leaves the queries and keys in fp32.
    q, k, v = (x.transpose(1, 2).to(value.dtype) for x in (query, key, value))
    k_cache, v_cache = state.pages.layer(state.layers, k, v)
    state.layers += 1
    write_kv(k, v, k_cache, v_cache, state.slots)
    out = paged_attention(
        q if state.cu_seqlens is None else q[0], k_cache, v_cache, state.pages.table, state.kv_lens,
        cu_seqlens_q=state.cu_seqlens, scale=scaling, window=attention_mask, softcap=softcap or None, sinks=s_aux,
    )  # fmt: skip
    assert isinstance(out, Tensor)
    return out.view(*q.shape[:3], -1), None
