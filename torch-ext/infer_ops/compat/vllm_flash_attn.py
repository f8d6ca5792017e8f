"""The fork of flash-attn that vLLM ships as `vllm.vllm_flash_attn`."""

from typing import Any

from torch import Tensor

from ._flash import calls, options
from ._flash.options import Window
from ._refusals import unsupported
from .flash_attn_3 import get_scheduler_metadata

__all__ = ["flash_attn_varlen_func", "get_scheduler_metadata"]


def flash_attn_varlen_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    max_seqlen_q: int,
    cu_seqlens_q: Tensor,
    max_seqlen_k: int,
    cu_seqlens_k: Tensor | None = None,
    seqused_k: Tensor | None = None,
    q_v: Tensor | None = None,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Window = None,
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
    block_table: Tensor | None = None,
    return_softmax_lse: bool = False,
    out: Tensor | None = None,
    scheduler_metadata: Tensor | None = None,
    q_descale: Tensor | None = None,
    k_descale: Tensor | None = None,
    v_descale: Tensor | None = None,
    num_splits: int = 0,
    output_scale: Tensor | None = None,
    fa_version: int = 2,
    s_aux: Tensor | None = None,
    **newer: Any,
) -> Any:
    """The top-level `flash_attn_varlen_func` in vLLM's order, with the options of `compat.flash_attn_3`.

    `q_v` is that module's `qv`, but leaves the default scale at `D ** -0.5`. `fa_version` changes nothing.

    Returns:
        `out [T, H, Dv]`; with `return_softmax_lse`, `(out, lse [H, T])`.
    """
    unsupported("the probabilities", return_attn_probs=return_attn_probs)
    given = options.read(
        softmax_scale,
        causal,
        window_size,
        softcap,
        dropout_p=dropout_p,
        alibi_slopes=alibi_slopes,
        s_aux=s_aux,
        q_v=q_v,
        q_descale=q_descale,
        k_descale=k_descale,
        v_descale=v_descale,
        num_splits=num_splits,
        return_softmax_lse=return_softmax_lse,
        out=out,
        output_scale=output_scale,
        **newer,
    )
    layout = cu_seqlens_q, cu_seqlens_k, None, seqused_k, block_table, None
    return calls.heads_first(calls.attend_packed(q, k, v, *layout, *given))
