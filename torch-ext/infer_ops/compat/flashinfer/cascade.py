"""Merges of `(v, s)` states: an attention output and its base-2 LSE. A state whose `s` is -inf is ignored."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ..._attention.merge import op as merge
from ..._attention.merge.call import check_state
from ..._runtime import checks as check
from ._paged_prefill import BatchPrefillWithPagedKVCacheWrapper
from ._plan import Cache, Dtype
from ._shared_prefix import (
    BatchDecodeWithSharedPrefixPagedKVCacheWrapper,
    BatchPrefillWithSharedPrefixPagedKVCacheWrapper,
)
from .jit.core import spec_generator

__all__ = [
    "BatchDecodeWithSharedPrefixPagedKVCacheWrapper",
    "BatchPrefillWithSharedPrefixPagedKVCacheWrapper",
    "MultiLevelCascadeAttentionWrapper",
    "merge_state",
    "merge_state_in_place",
    "merge_states",
]

gen_cascade_module = spec_generator("cascade")


def merge_state(v_a: Tensor, s_a: Tensor, v_b: Tensor, s_b: Tensor) -> tuple[Tensor, Tensor]:
    """Merges two states of `[L, H, D]` and `[L, H]`. Returns `v` in v_a's dtype and `s` in fp32."""
    check_state("v_a", v_a, "s_a", s_a)
    check_state("v_b", v_b, "s_b", s_b, like=v_a)
    return merge.merge_pair(v_a, s_a, v_b, s_b, v_a.dtype, base2=True)


def merge_state_in_place(v: Tensor, s: Tensor, v_other: Tensor, s_other: Tensor, mask: Tensor | None = None) -> None:
    """Merges the other state into `v [L, H, D]` and fp32 `s [L, H]`, in the rows where `mask [L]` is True."""
    check.tensor("v", v, check.FLOATS, dims=(3,))
    check.writable("v", v)
    check.tensor("s", s, (torch.float32,))
    check.writable("s", s)
    check_state("v", v, "s", s)
    check_state("v_other", v_other, "s_other", s_other, like=v)
    if mask is not None:
        mask = check.vector("mask", mask, v.device, v.shape[0], "one for each row of v", (torch.bool,))
    merge.merge_into(v, s, v_other, s_other, mask, base2=True)


def merge_states(v: Tensor, s: Tensor) -> tuple[Tensor, Tensor]:
    """Merges the N states of `v [L, N, H, D]` and `s [L, N, H]`. No states give `(0, -inf)`."""
    check.tensor("v", v, check.FLOATS, dims=(4,))
    check_state("v", v, "s", s)
    return merge.merge_stack(v.transpose(0, 1), s.transpose(0, 1), v.dtype, base2=True)


class MultiLevelCascadeAttentionWrapper:
    """Attention over keys that requests share: one `BatchPrefillWithPagedKVCacheWrapper` for each level, then merges.

    Each list has that wrapper's argument for every level, from the most widely shared to the requests' own.
    """

    def __init__(
        self,
        num_levels: int,
        float_workspace_buffer: Tensor,
        kv_layout: str = "NHD",
        use_cuda_graph: bool = False,
        qo_indptr_buf_arr: Sequence[Tensor] | None = None,
        paged_kv_indptr_buf_arr: Sequence[Tensor] | None = None,
        paged_kv_indices_buf_arr: Sequence[Tensor] | None = None,
        paged_kv_last_page_len_buf_arr: Sequence[Tensor] | None = None,
    ) -> None:
        count = check.integer("num_levels", num_levels, minimum=1)
        buffers: list[tuple[Any, ...]] = [()] * count
        if use_cuda_graph:
            buffers = _by_level(
                count,
                qo_indptr_buf_arr=qo_indptr_buf_arr,
                paged_kv_indptr_buf_arr=paged_kv_indptr_buf_arr,
                paged_kv_indices_buf_arr=paged_kv_indices_buf_arr,
                paged_kv_last_page_len_buf_arr=paged_kv_last_page_len_buf_arr,
            )
        self._levels = [
            BatchPrefillWithPagedKVCacheWrapper(float_workspace_buffer, kv_layout, use_cuda_graph, *own)
            for own in buffers
        ]

    @property
    def is_cuda_graph_enabled(self) -> bool:
        return self._levels[0].is_cuda_graph_enabled

    def reset_workspace_buffer(self, float_workspace_buffer: Tensor, int_workspace_buffers: Sequence[Tensor]) -> None:
        for level, own in zip(self._levels, int_workspace_buffers, strict=True):
            level.reset_workspace_buffer(float_workspace_buffer, own)

    def plan(
        self,
        qo_indptr_arr: Sequence[Tensor],
        paged_kv_indptr_arr: Sequence[Tensor],
        paged_kv_indices_arr: Sequence[Tensor],
        paged_kv_last_page_len: Sequence[Tensor],
        num_qo_heads: int,
        num_kv_heads: int,
        head_dim: int,
        page_size: int,
        causal: bool = False,
        pos_encoding_mode: str = "NONE",
        use_fp16_qk_reduction: bool = False,
        sm_scale: float | None = None,
        window_left: int = -1,
        logits_soft_cap: float | None = None,
        rope_scale: float | None = None,
        rope_theta: float | None = None,
        q_data_type: Dtype = "float16",
        kv_data_type: Dtype = None,
    ) -> None:
        """Only the last level is causal. As in the original, each level counts positions from its own first key."""
        batches = _by_level(
            len(self._levels),
            qo_indptr_arr=qo_indptr_arr,
            paged_kv_indptr_arr=paged_kv_indptr_arr,
            paged_kv_indices_arr=paged_kv_indices_arr,
            paged_kv_last_page_len=paged_kv_last_page_len,
        )
        for level, (qo_indptr, indptr, indices, last) in zip(self._levels, batches, strict=True):
            level.plan(
                qo_indptr,
                indptr,
                indices,
                last,
                num_qo_heads,
                num_kv_heads,
                head_dim,
                page_size,
                causal=causal if level is self._levels[-1] else False,
                pos_encoding_mode=pos_encoding_mode,
                sm_scale=sm_scale,
                window_left=window_left,
                logits_soft_cap=logits_soft_cap,
                rope_scale=rope_scale,
                rope_theta=rope_theta,
                q_data_type=q_data_type,
                kv_data_type=kv_data_type,
            )

    begin_forward = plan

    def run(self, q: Tensor, paged_kv_cache: Cache) -> Tensor:
        """Attention of `q [T, H, D]` over the keys of all levels."""
        out, lse = self._levels[-1].run(q, paged_kv_cache, return_lse=True, lse_base="ln")
        for level in self._levels[:-1]:
            shared, shared_lse = level.run(q, paged_kv_cache, return_lse=True, lse_base="ln")
            merge.merge_into(out, lse, shared, shared_lse, None)
        return out

    forward = run


def _by_level(levels: int, **lists: Any) -> list[tuple[Any, ...]]:
    for name, values in lists.items():
        if not isinstance(values, (list, tuple)) or len(values) != levels:
            raise ValueError(f"{name} must be a list with a tensor for each of {levels} levels")
    return list(zip(*lists.values(), strict=True))
