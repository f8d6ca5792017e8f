"""Extend attention: new tokens on a cached prefix and on each other, with the arguments of aiter's function."""

from collections.abc import Mapping
from typing import Any

from torch import Tensor

from . import _attention
from ._runtime import checks as check
from ._runtime import replay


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
    kv_indices: Tensor,
    custom_mask: Tensor | None,
    is_causal: bool,
    mask_indptr: Tensor | None,
    max_len_extend: int,
    sm_scale: float | None = None,
    logit_cap: float = 0.0,
    skip_prefix_custom_mask: bool = True,
    config: Mapping[str, Any] | None = None,
    k_scale: float | Tensor | None = None,
    v_scale: float | Tensor | None = None,
    sliding_window_size: int = -1,
    sinks: Tensor | None = None,
    window_kv_offsets: Tensor | None = None,
    xai_temperature_len: int = -1,
    force_v2_prefill: bool = False,
) -> None:
    """Writes into `o_extend` the attention of each request's E new tokens over its P cached tokens and the new ones.

    Args:
        q_extend: `[T, H, D]`, the requests' new tokens, packed. `k_extend` and `v_extend` are `[T, Hkv, D or Dv]`.
        o_extend: `[T, H, Dv]`, in any float dtype. Rows outside `qo_indptr` stay as they are.
        k_buffer: `[slots, Hkv, D]`, in q's dtype or fp8. `v_buffer` is `[slots, Hkv, Dv]`.
        qo_indptr: `[B + 1]` running sum of E. `kv_indptr` is that of P.
        kv_indices: the slot of each cached token.
        custom_mask: flat, non-zero where visible: `[E, offset + P + E]` for each request, from `mask_indptr[b]` on.
            It replaces `is_causal`, and covers the cached tokens only if `skip_prefix_custom_mask` is False.
        max_len_extend: the largest E. It helps to share out the work, and a wrong one costs only time.
        sm_scale: None or 0 is `D ** -0.5`.
        logit_cap: a soft cap, if positive.
        k_scale: what the cached keys, and only those, are multiplied by. `v_scale` is the same for the values.
        sliding_window_size: if positive, a query sees this many keys before its own.
        sinks: `[H]` logits that join each row's softmax and carry no value.
        window_kv_offsets: `[B]`, the `offset` above. It counts only together with a window.
        xai_temperature_len: if positive, the logits of a query at position t beyond it are multiplied by
            `log(t) / log(xai_temperature_len)`.

    `config` and `force_v2_prefill` tune the original's kernels. Here they change nothing.
    """
    check.tensor("kv_indices", kv_indices, check.INDICES)
    is_causal = check.flag("is_causal", is_causal)
    scale = check.number_unless_off("sm_scale", sm_scale)
    tensors = q_extend, k_extend, v_extend, o_extend, k_buffer, v_buffer, qo_indptr, kv_indptr, kv_indices
    call = _attention.extend(*tensors, scale, max_len_extend)
    window = _attention.set_extend_options(call, logit_cap, sliding_window_size, sinks, xai_temperature_len)
    _attention.set_kv_scales(call, k_scale, v_scale)
    is_causal = is_causal and custom_mask is None
    _attention.set_reach(call, window, 0 if is_causal else None)
    mask_offsets = window_kv_offsets if window else None
    _attention.set_flat_mask(call, custom_mask, mask_indptr, mask_offsets, skip_prefix_custom_mask)
    _attention.attend(call)
