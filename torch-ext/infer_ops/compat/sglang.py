"""Extend and decode attention with the arguments of SGLang 1.0.1."""

from typing import Any

import torch
from torch import Tensor

from .. import _attention
from .._runtime import checks as check
from .._runtime import replay
from . import _pages
from ._refusals import unsupported

__all__ = ["decode_attention_fwd", "extend_attention_fwd"]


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
    unsupported("a custom term in the logits", score_mod=score_mod, aux_tensors=aux_tensors)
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
    _attend(call, "lse_extend", lse_extend, q_extend)


@replay.entry
def decode_attention_fwd(
    q: Tensor,
    k_buffer: Tensor,
    v_buffer: Tensor,
    o: Tensor,
    kv_indptr: Tensor,
    kv_indices: Tensor,
    attn_logits: Tensor | None,
    attn_lse: Tensor | None,
    num_kv_splits: Tensor | None,
    max_kv_splits: int,
    sm_scale: float,
    k_scale: float | Tensor | None,
    v_scale: float | Tensor | None,
    logit_cap: float = 0.0,
    sinks: Tensor | None = None,
    xai_temperature_len: int = -1,
    has_mla: bool = False,
    use_pdl: bool = False,
    page_size: int = 1,
    score_mod: Any = None,
    aux_tensors: Any = None,
    enable_lean: bool | None = None,
    lean_Mp: Tensor | None = None,
    lean_Lp: Tensor | None = None,
    lean_Op: Tensor | None = None,
    lean_locks: Tensor | None = None,
    uneven_batch: bool | None = None,
    stop_at_request_splits: bool = False,
    lse_out: Tensor | None = None,
    gate_sink: Any = None,
) -> None:
    """Writes into `o [B, H, Dv]` the attention of one query `q [B, H, D]` for each request, over its cached tokens.

    Args:
        kv_indptr: at least `[B + 1]`, the running sum of the requests' tokens, the newest included.
        kv_indices: the slot of each token in `k_buffer [slots, Hkv, D]` and `v_buffer [slots, Hkv, Dv]`.
        has_mla: the values are read from the first `Dv` columns of the keys.
        lse_out: `[B, H]`; receives the natural log-sum-exp. It cannot go with `sinks`.

    The scales, `logit_cap`, `sinks` and `xai_temperature_len` are those of `extend_attention_fwd`. The other arguments
    tune the original or are its scratch memory. Here they are neither read nor written.
    """
    unsupported("a custom term in the logits", score_mod=score_mod, aux_tensors=aux_tensors)
    unsupported("a gate on the result", gate_sink=gate_sink)
    if lse_out is not None and sinks is not None:
        raise NotImplementedError("lse_out cannot go with sinks, which SGLang leaves out of it")
    check.integer("page_size", page_size, minimum=1)
    batch = check.tensor("q", q, check.FLOATS, dims=(3,)).shape[0]
    check.tensor("o", o, check.FLOATS)
    check.tensor("k_buffer", k_buffer, check.STORED, dims=(3,))
    check.tensor("v_buffer", v_buffer, check.STORED, q.device, (3,))
    if check.flag("has_mla", has_mla):
        v_buffer = k_buffer[..., : v_buffer.shape[2]]
    bounds = check.running_sum("kv_indptr", kv_indptr, q.device)
    if bounds.shape[0] <= batch:
        raise ValueError(f"kv_indptr must have at least {batch + 1} entries, got {bounds.shape[0]}")
    slots = check.vector("kv_indices", kv_indices, q.device)
    scale = check.number("sm_scale", sm_scale)
    names = ("q", "k_buffer", "v_buffer", "o")
    call = _pages.listed(q, k_buffer, v_buffer, slots, bounds[: batch + 1], None, scale=scale, out=o, names=names)
    _attention.set_kv_scales(call, k_scale, v_scale)
    _attention.set_extend_options(call, logit_cap, None, sinks, xai_temperature_len)
    _attend(call, "lse_out", lse_out, q)


def _attend(call: _attention.AttentionCall, lse_name: str, lse: Tensor | None, q: Tensor) -> None:
    if lse is None:
        _attention.attend(call)
        return
    check.tensor(lse_name, lse, check.FLOATS, q.device)
    check.shape(lse_name, lse, q.shape[:2], "the queries' tokens and heads")
    check.writable(lse_name, lse)
    dense = lse.float().contiguous()  # a copy starts from the old values, which rows outside every request keep
    call.outputs.lse = dense.view(call.queries.q.shape[:3])
    _attention.attend(call)
    if lse.dtype != torch.float32 or not lse.is_contiguous():
        lse.copy_(dense)


def _unread(q: Tensor, name: str, buffer: Tensor) -> Tensor:
    """Stands in for skipped new keys or values, which give the queries their positions but are never loaded."""
    check.tensor("q_extend", q, check.FLOATS, dims=(3,))
    check.tensor(name, buffer, check.STORED, dims=(3,))
    return q.new_empty(buffer.shape[1:]).expand(q.shape[0], -1, -1)
