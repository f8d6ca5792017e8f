"""FlashInfer's `decode` module: one query, or a few, for each request."""

from typing import Any

from torch import Tensor

from ..._runtime import checks as check
from . import _buffers, _plan, _wrapper
from ._plan import Cache, Dtype, Plan, Scale
from ._single import single_decode_with_kv_cache
from .jit.attention import gen_batch_decode_module as gen_batch_decode_module
from .jit.attention import gen_single_decode_module as gen_single_decode_module

__all__ = [
    "BatchDecodeWithPagedKVCacheWrapper",
    "CUDAGraphBatchDecodeWithPagedKVCacheWrapper",
    "fast_decode_plan",
    "single_decode_with_kv_cache",
]

_PAGE_NAMES = ("indptr", "indices", "last_page_len")


class BatchDecodeWithPagedKVCacheWrapper(_wrapper.Wrapper):
    """`BatchPrefillWithPagedKVCacheWrapper` for equally many queries in each request.

    `use_tensor_cores` changes nothing.
    """

    def __init__(
        self,
        float_workspace_buffer: Tensor,
        kv_layout: str = "NHD",
        use_cuda_graph: bool = False,
        use_tensor_cores: bool = False,
        paged_kv_indptr_buffer: Tensor | None = None,
        paged_kv_indices_buffer: Tensor | None = None,
        paged_kv_last_page_len_buffer: Tensor | None = None,
        backend: str = "auto",
        jit_args: Any = None,
        jit_kwargs: Any = None,
        *,
        batch_invariant: bool = False,
    ) -> None:
        _wrapper.refuse_custom_kernels(jit_args, jit_kwargs)
        super().__init__(
            float_workspace_buffer,
            kv_layout,
            use_cuda_graph,
            batch_invariant,
            kv_indptr=("paged_kv_indptr_buffer", paged_kv_indptr_buffer),
            indices=("paged_kv_indices_buffer", paged_kv_indices_buffer),
            last_page_len=("paged_kv_last_page_len_buffer", paged_kv_last_page_len_buffer),
        )
        self.use_tensor_cores = use_tensor_cores

    def plan(
        self,
        indptr: Tensor,
        indices: Tensor,
        last_page_len: Tensor,
        num_qo_heads: int,
        num_kv_heads: int,
        head_dim: int,
        page_size: int,
        pos_encoding_mode: str = "NONE",
        window_left: int = -1,
        logits_soft_cap: float | None = None,
        q_data_type: Dtype = "float16",
        kv_data_type: Dtype = None,
        o_data_type: Dtype = None,
        data_type: Dtype = None,
        sm_scale: float | None = None,
        rope_scale: float | None = None,
        rope_theta: float | None = None,
        non_blocking: bool = True,
        block_tables: Tensor | None = None,
        seq_lens: Tensor | None = None,
        fixed_split_size: int | None = None,
        disable_split_kv: bool = False,
        q_len_per_req: int = 1,
        *,
        window_right: int = 0,
        is_causal: bool | None = None,
        use_token_head_sf: bool = False,
        v_sf_swizzled: bool = False,
        has_sinks: bool | None = None,
    ) -> None:
        """As for the prefill wrapper, with these additions.

        Args:
            data_type: stands for `q_data_type` and `kv_data_type` where those are None.
            q_len_per_req: each request's queries, which are its last tokens. A graph's wrapper cannot change it.
            window_right: how many keys after its own a query sees. Negative is all, as with `is_causal=False`.
        """
        _wrapper.refuse_cache_scales(use_token_head_sf=use_token_head_sf, v_sf_swizzled=v_sf_swizzled)
        fields = self._sizes(
            num_qo_heads, num_kv_heads, head_dim, q_data_type or data_type, kv_data_type or data_type, o_data_type
        )
        fields |= self._logits(pos_encoding_mode, window_left, logits_soft_cap, sm_scale, rope_scale, rope_theta)
        fields |= self._splitting(fixed_split_size, disable_split_kv)
        fields["queries_each"] = self._checked_queries(q_len_per_req)
        fields |= _wrapper.announced(has_sinks)
        fields["causal"] = is_causal is None or check.flag("is_causal", is_causal)
        fields["window_right"] = check.integer("window_right", window_right)
        indptr, indices, last = self._checked_pages(_PAGE_NAMES, indptr, indices, last_page_len, page_size, None)
        if seq_lens is not None:
            seq_lens = _buffers.vector("seq_lens", seq_lens, last.shape[0])
        self._buffers.check_room(kv_indptr=indptr, indices=indices, last_page_len=last)

        self._buffers.non_blocking = bool(non_blocking)
        self._keep_pages(indptr, indices, last)
        self._last_plan = Plan(**fields, **self._pages(indptr, last, page_size, seq_lens))

    begin_forward = plan

    def run(
        self,
        q: Tensor,
        paged_kv_cache: Cache,
        *args: Any,
        q_scale: Scale = None,
        k_scale: Scale = None,
        v_scale: Scale = None,
        out: Tensor | None = None,
        lse: Tensor | None = None,
        return_lse: bool = False,
        enable_pdl: bool | None = None,
        window_left: int | None = None,
        sinks: Tensor | None = None,
        q_len_per_req: int | None = None,
        skip_softmax_threshold_scale_factor: float | None = None,
        kv_cache_sf: Any = None,
    ) -> Any:
        """As for the prefill wrapper, with `q [B * q_len_per_req, H, D]`. `q_len_per_req` replaces the plan's."""
        if kv_cache_sf is not None or skip_softmax_threshold_scale_factor is not None:  # each layer is spared the calls
            _wrapper.refuse_cache_scales(kv_cache_sf=kv_cache_sf)
            _wrapper.refuse_skipping(skip_softmax_threshold_scale_factor=skip_softmax_threshold_scale_factor)
        plan = self._planned
        if window_left is not None:
            plan = plan._replace(window_left=check.integer("window_left", window_left))
        if q_len_per_req is not None:
            plan = plan._replace(queries_each=check.integer("q_len_per_req", q_len_per_req, minimum=1))
        k, v = _plan.split_cache(paged_kv_cache, self._kv_layout)
        return _plan.run(
            plan,
            q,
            k,
            v,
            head_scales=args,
            q_scale=q_scale,
            k_scale=k_scale,
            v_scale=v_scale,
            sinks=sinks,
            out=out,
            lse=lse,
            return_lse=return_lse,
        )

    def forward(
        self,
        q: Tensor,
        paged_kv_cache: Cache,
        pos_encoding_mode: str = "NONE",
        q_scale: Scale = None,
        k_scale: Scale = None,
        v_scale: Scale = None,
        window_left: int = -1,
        logits_soft_cap: float | None = None,
        sm_scale: float | None = None,
        rope_scale: float | None = None,
        rope_theta: float | None = None,
    ) -> Any:
        """The older form of `run`. Its options, defaults included, replace those of the plan."""
        logits = self._logits(pos_encoding_mode, window_left, logits_soft_cap, sm_scale, rope_scale, rope_theta)
        self._last_plan = self._planned._replace(**logits)
        return self.run(q, paged_kv_cache, q_scale=q_scale, k_scale=k_scale, v_scale=v_scale)

    def forward_return_lse(
        self,
        q: Tensor,
        paged_kv_cache: Cache,
        pos_encoding_mode: str = "NONE",
        q_scale: Scale = None,
        k_scale: Scale = None,
        v_scale: Scale = None,
        window_left: int = -1,
        logits_soft_cap: float | None = None,
        sm_scale: float | None = None,
        rope_scale: float | None = None,
        rope_theta: float | None = None,
    ) -> Any:
        """`forward`, which also returns the LSE."""
        logits = self._logits(pos_encoding_mode, window_left, logits_soft_cap, sm_scale, rope_scale, rope_theta)
        self._last_plan = self._planned._replace(**logits)
        return self.run(q, paged_kv_cache, q_scale=q_scale, k_scale=k_scale, v_scale=v_scale, return_lse=True)

    def _checked_queries(self, q_len_per_req: int) -> int:
        count = check.integer("q_len_per_req", q_len_per_req, minimum=1)
        earlier = self._last_plan
        if self.is_cuda_graph_enabled and earlier is not None and earlier.queries_each != count:
            raise ValueError(f"with use_cuda_graph=True, q_len_per_req must stay {earlier.queries_each}, got {count}")
        return count


class CUDAGraphBatchDecodeWithPagedKVCacheWrapper(BatchDecodeWithPagedKVCacheWrapper):
    """`BatchDecodeWithPagedKVCacheWrapper` with `use_cuda_graph=True`."""

    def __init__(
        self,
        workspace_buffer: Tensor,
        indptr_buffer: Tensor,
        indices_buffer: Tensor,
        last_page_len_buffer: Tensor,
        kv_layout: str = "NHD",
        use_tensor_cores: bool = False,
    ) -> None:
        buffers = indptr_buffer, indices_buffer, last_page_len_buffer
        super().__init__(workspace_buffer, kv_layout, True, use_tensor_cores, *buffers)


def fast_decode_plan(
    self: BatchDecodeWithPagedKVCacheWrapper,
    indptr: Tensor,
    indices: Tensor,
    last_page_len: Tensor,
    num_qo_heads: int,
    num_kv_heads: int,
    head_dim: int,
    page_size: int,
    pos_encoding_mode: str = "NONE",
    window_left: int = -1,
    logits_soft_cap: float | None = None,
    q_data_type: Dtype = None,
    kv_data_type: Dtype = None,
    data_type: Dtype = None,
    sm_scale: float | None = None,
    rope_scale: float | None = None,
    rope_theta: float | None = None,
    non_blocking: bool = True,
    fixed_split_size: int | None = None,
    disable_split_kv: bool = False,
    q_len_per_req: int = 1,
    global_override_indptr_cpu: Tensor | None = None,
) -> None:
    """The decode wrapper's `plan`, with the wrapper as its first argument. Dtypes default to those of the last plan.

    With `use_cuda_graph=True` it copies nothing: the caller has already written the pages into the wrapper's buffers.
    `global_override_indptr_cpu` spares the original a wait for the device, which we never make, and is not read.
    """
    q_dtype = q_data_type or data_type
    kv_dtype = kv_data_type or data_type
    o_dtype = None
    if self._last_plan is not None:
        q_dtype = q_dtype or self._last_plan.q_dtype
        kv_dtype = kv_dtype or self._last_plan.kv_dtype
        o_dtype = self._last_plan.o_dtype
    fields = self._sizes(num_qo_heads, num_kv_heads, head_dim, q_dtype or "float16", kv_dtype, o_dtype)
    fields |= self._logits(pos_encoding_mode, window_left, logits_soft_cap, sm_scale, rope_scale, rope_theta)
    fields |= self._splitting(fixed_split_size, disable_split_kv)
    fields["queries_each"] = self._checked_queries(q_len_per_req)
    indptr, indices, last = self._checked_pages(_PAGE_NAMES, indptr, indices, last_page_len, page_size, None)
    self._buffers.check_room(kv_indptr=indptr, indices=indices, last_page_len=last)

    self._buffers.non_blocking = bool(non_blocking)
    if self.is_cuda_graph_enabled:
        indptr = self._buffers.tensors["kv_indptr"]
        last = self._buffers.tensors["last_page_len"]
    else:
        self._keep_pages(indptr, indices, last)
    self._last_plan = Plan(**fields, **self._pages(indptr, last, page_size, None), causal=True)
