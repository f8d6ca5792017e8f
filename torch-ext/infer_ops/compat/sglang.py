"""Extend attention with the arguments of SGLang 1.0.1."""

from typing import Any

import torch
from torch import Tensor

from .. import _attention
from .._runtime import checks as check
from .._runtime import replay

__all__ = ["extend_attention_fwd"]


@replay.entry
def extend_attention_fwd(
    q_extend: Tensor,
    k_extend: Tensor,
    v_extend: Tensor,
    o_extend: Tensor,
    k_buffer: Tensor,
    v_buffer: Tensor,
    qo_indptr: Tensor,
    kv_indptr: Tensor,
    kv_indices: Tensor | None,
    custom_mask: Tensor | None,
    is_causal: bool,
    mask_indptr: Tensor | None,
    max_len_extend: int,
    k_scale: float | Tensor | None,
    v_scale: float | Tensor | None,
    sm_scale: float | None = None,
    logit_cap: float = 0.0,
    skip_prefix_custom_mask: bool = True,
    sliding_window_size: int = -1,
    sinks: Tensor | None = None,
    window_kv_offsets: Tensor | None = None,
    xai_temperature_len: int = -1,
    lse_extend: Tensor | None = None,
    skip_prefix: bool = False,
    skip_extend: bool = False,
    page_size: int = 1,
    score_mod: Any = None,
    aux_tensors: Any = None,
    extend_seq_lens_cpu: Any = None,
    identity_kv_indices: bool = False,
    bf16_dot: bool = False,
    block_boundaries: Tensor | None = None,
) -> None:
    """The top-level `extend_attention_fwd` in SGLang's order, with these additions.

    Args:
        sliding_window_size: unless `is_causal`, it also bounds the keys after a query.
        lse_extend: `[T, H]`; receives the natural log-sum-exp, sink included.
        skip_prefix: leave out the cached tokens, which keep their positions.
        skip_extend: leave out the new tokens. `k_extend` and `v_extend` are then not used.
        identity_kv_indices: cached token n is in slot n, so `kv_indices` is not used.
        block_boundaries: `[B, 2]` positions (a, b). Every query also sees the keys before a, and from position a on
            those before b. A negative a, a `custom_mask` or `is_causal=False` turns it off.

    `page_size`, `extend_seq_lens_cpu` and `bf16_dot` tune the original. Here they change nothing.
    """
    for name, value in ("score_mod", score_mod), ("aux_tensors", aux_tensors):
        if value is not None:
            raise NotImplementedError(f"{name} (a custom term in the logits) is not supported; it must be None")
    check.integer("page_size", page_size, minimum=1)
    is_causal = check.flag("is_causal", is_causal)
    skip_extend = check.flag("skip_extend", skip_extend)
    is_identity = check.flag("identity_kv_indices", identity_kv_indices)
    slots = None if is_identity else check.tensor("kv_indices", kv_indices, check.INDICES)
    if skip_extend:
        k_extend = _unread(q_extend, "k_buffer", k_buffer)
        v_extend = _unread(q_extend, "v_buffer", v_buffer)
    scale = check.number_unless_off("sm_scale", sm_scale)
    call = _attention.extend(
        q_extend, k_extend, v_extend, o_extend, k_buffer, v_buffer, qo_indptr, kv_indptr, slots, scale, max_len_extend
    )
    call.visibility.skip_cached = check.flag("skip_prefix", skip_prefix)
    call.visibility.skip_fresh = skip_extend
    _attention.set_kv_scales(call, k_scale, v_scale)
    window = _attention.set_extend_options(call, logit_cap, sliding_window_size, sinks, xai_temperature_len)
    mask_offsets = window_kv_offsets if window else None
    _attention.set_flat_mask(call, custom_mask, mask_indptr, mask_offsets, skip_prefix_custom_mask)
    if not is_causal:
        _attention.set_reach(call, window, window)
    elif custom_mask is not None:
        _attention.set_reach(call, window, None)
    else:
        _attention.set_reach(call, window, 0)
    if is_causal and custom_mask is None and block_boundaries is not None:
        check.tensor("block_boundaries", block_boundaries, check.INDICES, q_extend.device)
        check.shape("block_boundaries", block_boundaries, (call.queries.batch, 2), "two positions for each request")
        call.visibility.boundaries = block_boundaries.contiguous()

    if lse_extend is None:
        _attention.attend(call)
    else:
        _attend_with_lse(call, q_extend, lse_extend)


def _attend_with_lse(call: _attention.AttentionCall, q_extend: Tensor, lse_extend: Tensor) -> None:
    check.tensor("lse_extend", lse_extend, check.FLOATS, q_extend.device)
    check.shape("lse_extend", lse_extend, q_extend.shape[:2], "q_extend's tokens and heads")
    check.writable("lse_extend", lse_extend)
    lse = lse_extend.float().contiguous()  # a copy starts from the old values, which rows outside every request keep
    call.outputs.lse = lse[None]
    _attention.attend(call)
    if lse_extend.dtype != torch.float32 or not lse_extend.is_contiguous():
        lse_extend.copy_(lse)


def _unread(q: Tensor, name: str, buffer: Tensor) -> Tensor:
    """Stands in for skipped new keys or values, which give the queries their positions but are never loaded."""
    check.tensor("q_extend", q, check.FLOATS, dims=(3,))
    check.tensor(name, buffer, check.STORED, dims=(3,))
    return q.new_empty(buffer.shape[1:]).expand(q.shape[0], -1, -1)
