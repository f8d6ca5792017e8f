"""Prefill of a batch over a paged cache."""

from typing import Any

from torch import Tensor

from ..._runtime import checks as check
from . import _buffers, _plan, _wrapper
from ._plan import Cache, Dtype, Plan, Scale


class BatchPrefillWithPagedKVCacheWrapper(_wrapper.Wrapper):
    """Attention of packed queries over a paged cache: `plan` once for a step, then `run` in each layer.

    Args:
        float_workspace_buffer: names the device. Its memory is not used.
        kv_layout: "HND" puts a page's heads before its tokens.
        use_cuda_graph: each plan is copied into the buffers that follow, so that a captured `run` follows it. The
            number of requests is then fixed.
        max_total_num_rows: the most queries that a plan may have. It is checked if `qo_indptr` is on the host.
        batch_invariant: as in `attention`.

    `backend` changes nothing, and `mask_indptr_buf` is not written.
    """

    def __init__(
        self,
        float_workspace_buffer: Tensor,
        kv_layout: str = "NHD",
        use_cuda_graph: bool = False,
        qo_indptr_buf: Tensor | None = None,
        paged_kv_indptr_buf: Tensor | None = None,
        paged_kv_indices_buf: Tensor | None = None,
        paged_kv_last_page_len_buf: Tensor | None = None,
        custom_mask_buf: Tensor | None = None,
        mask_indptr_buf: Tensor | None = None,
        backend: str = "auto",
        jit_args: Any = None,
        jit_kwargs: Any = None,
        variant_owns_mask: bool = False,
        max_total_num_rows: int | None = None,
        *,
        batch_invariant: bool = False,
    ) -> None:
        _wrapper.refuse_custom_kernels(jit_args, jit_kwargs, variant_owns_mask)
        super().__init__(
            float_workspace_buffer,
            kv_layout,
            use_cuda_graph,
            batch_invariant,
            qo_indptr=("qo_indptr_buf", qo_indptr_buf),
            kv_indptr=("paged_kv_indptr_buf", paged_kv_indptr_buf),
            indices=("paged_kv_indices_buf", paged_kv_indices_buf),
            last_page_len=("paged_kv_last_page_len_buf", paged_kv_last_page_len_buf),
            mask=("custom_mask_buf", custom_mask_buf),
        )
        self._most_rows = (
            None if max_total_num_rows is None else check.integer("max_total_num_rows", max_total_num_rows)
        )

    def plan(
        self,
        qo_indptr: Tensor,
        paged_kv_indptr: Tensor,
        paged_kv_indices: Tensor,
        paged_kv_last_page_len: Tensor,
        num_qo_heads: int,
        num_kv_heads: int,
        head_dim_qk: int,
        page_size: int,
        head_dim_vo: int | None = None,
        custom_mask: Tensor | None = None,
        packed_custom_mask: Tensor | None = None,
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
        o_data_type: Dtype = None,
        non_blocking: bool = True,
        prefix_len_ptr: Tensor | None = None,
        token_pos_in_items_ptr: Tensor | None = None,
        token_pos_in_items_len: int = 0,
        max_item_len_ptr: Tensor | None = None,
        seq_lens: Tensor | None = None,
        seq_lens_q: Tensor | None = None,
        block_tables: Tensor | None = None,
        max_token_per_sequence: int | None = None,
        max_sequence_kv: int | None = None,
        fixed_split_size: int | None = None,
        disable_split_kv: bool = False,
        uniform_q_len: int | None = None,
        use_token_head_sf: bool = False,
        *,
        v_sf_swizzled: bool = False,
        has_sinks: bool | None = None,
    ) -> None:
        """Describes the batch. The tensors may be on the host or on the device, and are not read back.

        Args:
            qo_indptr: `[B + 1]` running sum of the requests' queries. `paged_kv_indptr` is that of their pages.
            paged_kv_indices: all requests' pages, one request after another.
            paged_kv_last_page_len: `[B]` tokens in each request's last page.
            custom_mask: each request's `[queries, keys]`, flat and one after another. It replaces `causal`.
            packed_custom_mask: the same from `segment_packbits(..., bitorder="little")`. It wins over `custom_mask`.
            seq_lens: `[B]` keys of each request, in place of those that its pages imply.
            fixed_split_size: if positive, it turns `batch_invariant` on, as does `disable_split_kv`.
            has_sinks: if not None, whether every `run` must have sinks, or none may.

        The options on logits are those of `single_prefill_with_kv_cache`. `block_tables`, `max_token_per_sequence`,
        `max_sequence_kv` and `uniform_q_len` restate the batch for the original's back ends, and are not read.
        """
        _wrapper.refuse_items(prefix_len_ptr, token_pos_in_items_ptr, token_pos_in_items_len, max_item_len_ptr)
        _wrapper.refuse_cache_scales(use_token_head_sf=use_token_head_sf, v_sf_swizzled=v_sf_swizzled)
        fields = self._sizes(num_qo_heads, num_kv_heads, head_dim_qk, q_data_type, kv_data_type, o_data_type)
        fields |= self._logits(pos_encoding_mode, window_left, logits_soft_cap, sm_scale, rope_scale, rope_theta)
        fields |= self._splitting(fixed_split_size, disable_split_kv)
        fields |= _wrapper.announced(has_sinks, head_dim_vo)
        fields["causal"] = check.flag("causal", causal)
        qo_indptr = _buffers.indptr("qo_indptr", qo_indptr)
        batch = qo_indptr.shape[0] - 1
        if self._most_rows is not None and qo_indptr.is_cpu and int(qo_indptr[-1]) > self._most_rows:
            raise ValueError(f"qo_indptr has {int(qo_indptr[-1])} queries, over max_total_num_rows, {self._most_rows}")
        names = ("paged_kv_indptr", "paged_kv_indices", "paged_kv_last_page_len")
        indptr, indices, last = self._checked_pages(
            names, paged_kv_indptr, paged_kv_indices, paged_kv_last_page_len, page_size, batch
        )
        if seq_lens is not None:
            seq_lens = _buffers.vector("seq_lens", seq_lens, batch)
        if seq_lens_q is not None:
            _wrapper.require_equal("seq_lens_q", seq_lens_q, "the steps of qo_indptr", qo_indptr.diff())
        buffers = self._buffers
        mask = buffers.checked_mask(custom_mask, packed_custom_mask)
        buffers.check_room(qo_indptr=qo_indptr, kv_indptr=indptr, indices=indices, last_page_len=last)

        buffers.non_blocking = bool(non_blocking)
        fields["qo_indptr"] = buffers.keep("qo_indptr", qo_indptr)
        fields["longest_queries"] = buffers.longest(qo_indptr)
        self._keep_pages(indptr, indices, last)
        fields |= self._pages(indptr, last, page_size, seq_lens)
        if mask is not None:
            fields["mask"], fields["mask_starts"] = buffers.keep_mask(mask, fields["lengths"])
        self._last_plan = Plan(**fields)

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
        lse_base: str = "log2",
        lse_layout: str = "NH",
        enable_pdl: bool | None = None,
        window_left: int | None = None,
        sinks: Tensor | None = None,
        kv_cache_sf: Any = None,
        skip_softmax_threshold_scale_factor: float | None = None,
        use_fp16_softmax: bool | None = None,
        uses_spcompress: bool | None = None,
    ) -> Any:
        """Attention of `q [T, H, D]` over the planned pages. Rows outside every request come out as `(0, -inf)`.

        Args:
            paged_kv_cache: `[pages, 2, page size, Hkv, D]`, or a pair of keys and values.
                A page size of 1 may be left out.
            args: none, or the three tensors that are `scale_q`, `scale_k` and `scale_v` in the single-request function.
            q_scale: multiplies `q`: a number, or a tensor with one entry or one for each head. So do the next two.
            lse_base: "log2" or "ln".
            lse_layout: "NH" for `[T, H]`, or "HN".
            window_left: replaces the plan's for this call.
            sinks: `[H]` logits that join each row's softmax and carry no value.

        Returns:
            `out [T, H, Dv]`, or with `return_lse`, `(out, lse)`.
        """
        _wrapper.refuse_cache_scales(kv_cache_sf=kv_cache_sf)
        _wrapper.refuse_skipping(
            skip_softmax_threshold_scale_factor=skip_softmax_threshold_scale_factor, uses_spcompress=uses_spcompress
        )
        plan = self._planned
        if window_left is not None:
            plan = plan._replace(window_left=check.integer("window_left", window_left))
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
            lse_base=lse_base,
            lse_layout=lse_layout,
        )

    def forward(
        self,
        q: Tensor,
        paged_kv_cache: Cache,
        causal: bool = False,
        pos_encoding_mode: str = "NONE",
        use_fp16_qk_reduction: bool = False,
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
        self._last_plan = self._planned._replace(causal=check.flag("causal", causal), **logits)
        return self.run(q, paged_kv_cache, k_scale=k_scale, v_scale=v_scale)

    def forward_return_lse(
        self,
        q: Tensor,
        paged_kv_cache: Cache,
        causal: bool = False,
        pos_encoding_mode: str = "NONE",
        use_fp16_qk_reduction: bool = False,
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
        self._last_plan = self._planned._replace(causal=check.flag("causal", causal), **logits)
        return self.run(q, paged_kv_cache, k_scale=k_scale, v_scale=v_scale, return_lse=True)
