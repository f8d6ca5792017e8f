"""FlashInfer's older cascades of two levels: one prefix in plain tensors, and each request's own pages."""

from typing import Any

from torch import Tensor

from ..._attention.merge import op as merge
from ._paged_prefill import BatchPrefillWithPagedKVCacheWrapper
from ._plan import Cache, Dtype
from ._single import single_prefill_with_kv_cache
from .decode import BatchDecodeWithPagedKVCacheWrapper


class _SharedPrefix:
    def __init__(self, own: Any, kv_layout: str) -> None:
        self._own = own  # the wrapper for the requests' own pages
        self._kv_layout = kv_layout

    def reset_workspace_buffer(self, float_workspace_buffer: Tensor, int_workspace_buffer: Tensor) -> None:
        self._own.reset_workspace_buffer(float_workspace_buffer, int_workspace_buffer)

    def _with_prefix(self, own: tuple[Tensor, Tensor], q: Tensor, k: Tensor, v: Tensor, scale: float | None) -> Tensor:
        out, lse = own
        shared = single_prefill_with_kv_cache(q, k, v, kv_layout=self._kv_layout, sm_scale=scale, return_lse=True)
        merge.merge_into(out, lse, shared[0], shared[1], None, base2=True)
        return out


class BatchDecodeWithSharedPrefixPagedKVCacheWrapper(_SharedPrefix):
    """`BatchDecodeWithPagedKVCacheWrapper` whose requests all see one prefix too."""

    def __init__(self, float_workspace_buffer: Tensor, kv_layout: str = "NHD") -> None:
        super().__init__(BatchDecodeWithPagedKVCacheWrapper(float_workspace_buffer, kv_layout), kv_layout)

    def begin_forward(
        self,
        unique_kv_indptr: Tensor,
        unique_kv_indices: Tensor,
        unique_kv_last_page_len: Tensor,
        num_qo_heads: int,
        num_kv_heads: int,
        head_dim: int,
        page_size: int,
        data_type: Dtype = "float16",
    ) -> None:
        """That wrapper's `plan`. `data_type` is the cache's, and the queries are fp16."""
        pages = unique_kv_indptr, unique_kv_indices, unique_kv_last_page_len
        self._own.plan(*pages, num_qo_heads, num_kv_heads, head_dim, page_size, data_type=data_type)

    def forward(self, q: Tensor, k_shared: Tensor, v_shared: Tensor, unique_kv_cache: Cache) -> Tensor:
        """Attention of `q [B, H, D]` over the prefix `[S, Hkv, D]` and the planned pages."""
        own = self._own.run(q, unique_kv_cache, return_lse=True)
        return self._with_prefix(own, q, k_shared, v_shared, None)


class BatchPrefillWithSharedPrefixPagedKVCacheWrapper(_SharedPrefix):
    """`BatchPrefillWithPagedKVCacheWrapper` whose requests all see one prefix too."""

    def __init__(self, float_workspace_buffer: Tensor, kv_layout: str = "NHD") -> None:
        super().__init__(BatchPrefillWithPagedKVCacheWrapper(float_workspace_buffer, kv_layout), kv_layout)

    def begin_forward(
        self,
        qo_indptr: Tensor,
        paged_kv_indptr: Tensor,
        paged_kv_indices: Tensor,
        paged_kv_last_page_len: Tensor,
        num_qo_heads: int,
        num_kv_heads: int,
        head_dim: int,
        page_size: int,
    ) -> None:
        """That wrapper's `plan`, for fp16."""
        pages = paged_kv_indptr, paged_kv_indices, paged_kv_last_page_len
        self._own.plan(qo_indptr, *pages, num_qo_heads, num_kv_heads, head_dim, page_size)

    def forward(
        self,
        q: Tensor,
        k_shared: Tensor,
        v_shared: Tensor,
        unique_kv_cache: Cache,
        causal: bool = False,
        use_fp16_qk_reduction: bool = False,
        sm_scale: float | None = None,
        rope_scale: float | None = None,
        rope_theta: float | None = None,
    ) -> Tensor:
        """Attention of `q [T, H, D]` over the prefix and the planned pages. As in the original, nothing is rotated."""
        own = self._own.forward_return_lse(q, unique_kv_cache, causal=causal, sm_scale=sm_scale)
        return self._with_prefix(own, q, k_shared, v_shared, sm_scale)
