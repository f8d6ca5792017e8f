"""Prefill of a batch over packed keys and values."""

from typing import Any

from torch import Tensor

from ..._runtime import checks as check
from . import _buffers, _plan, _wrapper
from ._plan import Dtype, Plan, Scale


class BatchPrefillWithRaggedKVCacheWrapper(_wrapper.Wrapper):
    """`BatchPrefillWithPagedKVCacheWrapper` for keys and values that are packed like the queries."""

    def __init__(
        self,
        float_workspace_buffer: Tensor,
        kv_layout: str = "NHD",
        use_cuda_graph: bool = False,
        qo_indptr_buf: Tensor | None = None,
        kv_indptr_buf: Tensor | None = None,
        custom_mask_buf: Tensor | None = None,
        mask_indptr_buf: Tensor | None = None,
        backend: str = "auto",
        jit_args: Any = None,
        jit_kwargs: Any = None,
        variant_owns_mask: bool = False,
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
            kv_indptr=("kv_indptr_buf", kv_indptr_buf),
            mask=("custom_mask_buf", custom_mask_buf),
        )

    def plan(
        self,
        qo_indptr: Tensor,
        kv_indptr: Tensor,
        num_qo_heads: int,
        num_kv_heads: int,
        head_dim_qk: int,
        head_dim_vo: int | None = None,
        custom_mask: Tensor | None = None,
        packed_custom_mask: Tensor | None = None,
        causal: bool = False,
        pos_encoding_mode: str = "NONE",
        use_fp16_qk_reduction: bool = False,
        window_left: int = -1,
        logits_soft_cap: float | None = None,
        sm_scale: float | None = None,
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
        fixed_split_size: int | None = None,
        disable_split_kv: bool = False,
        seq_lens: Tensor | None = None,
        seq_lens_q: Tensor | None = None,
        max_token_per_sequence: int | None = None,
        max_sequence_kv: int | None = None,
        v_indptr: Tensor | None = None,
        o_indptr: Tensor | None = None,
        qo_indptr_cpu: Tensor | None = None,
        kv_indptr_cpu: Tensor | None = None,
        uniform_q_len: int | None = None,
        use_token_head_sf: bool = False,
        *,
        has_sinks: bool | None = None,
    ) -> None:
        """As for the paged wrapper. `kv_indptr [B + 1]` is the running sum of the requests' keys.

        `v_indptr` and `o_indptr` may only repeat `kv_indptr` and `qo_indptr`. The copies on the host are not read.
        """
        _wrapper.refuse_items(prefix_len_ptr, token_pos_in_items_ptr, token_pos_in_items_len, max_item_len_ptr)
        _wrapper.refuse_cache_scales(use_token_head_sf=use_token_head_sf)
        fields = self._sizes(num_qo_heads, num_kv_heads, head_dim_qk, q_data_type, kv_data_type, o_data_type)
        fields |= self._logits(pos_encoding_mode, window_left, logits_soft_cap, sm_scale, rope_scale, rope_theta)
        fields |= self._splitting(fixed_split_size, disable_split_kv)
        fields |= _wrapper.announced(has_sinks, head_dim_vo)
        fields["causal"] = check.flag("causal", causal)
        qo_indptr = _buffers.indptr("qo_indptr", qo_indptr)
        batch = qo_indptr.shape[0] - 1
        kv_indptr = _buffers.indptr("kv_indptr", kv_indptr, batch)
        _wrapper.require_equal("v_indptr", v_indptr, "kv_indptr", kv_indptr)
        _wrapper.require_equal("o_indptr", o_indptr, "qo_indptr", qo_indptr)
        if seq_lens is not None:
            seq_lens = _buffers.vector("seq_lens", seq_lens, batch)
        if seq_lens_q is not None:
            _wrapper.require_equal("seq_lens_q", seq_lens_q, "the steps of qo_indptr", qo_indptr.diff())
        buffers = self._buffers
        mask = buffers.checked_mask(custom_mask, packed_custom_mask)
        buffers.check_room(qo_indptr=qo_indptr, kv_indptr=kv_indptr)

        buffers.non_blocking = bool(non_blocking)
        fields["qo_indptr"] = buffers.keep("qo_indptr", qo_indptr)
        fields["longest_queries"] = buffers.longest(qo_indptr)
        bounds = buffers.keep("kv_indptr", kv_indptr)
        # A graph always has lengths, since it must serve later plans that do.
        if seq_lens is not None or mask is not None or buffers.is_fixed:
            fields["lengths"] = buffers.keep("lengths", bounds.diff() if seq_lens is None else seq_lens)
        if mask is not None:
            fields["mask"], fields["mask_starts"] = buffers.keep_mask(mask, fields["lengths"])
        self._last_plan = Plan(**fields, bounds=bounds)

    begin_forward = plan

    def run(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        *args: Any,
        q_scale: Scale = None,
        k_scale: Scale = None,
        v_scale: Scale = None,
        o_scale: float | None = None,
        out: Tensor | None = None,
        lse: Tensor | None = None,
        return_lse: bool = False,
        lse_base: str = "log2",
        lse_layout: str = "NH",
        enable_pdl: bool | None = None,
        kv_cache_sf: Any = None,
        sinks: Tensor | None = None,
    ) -> Any:
        """As for the paged wrapper, over `k [S, Hkv, D]` and `v [S, Hkv, Dv]`. The result is divided by `o_scale`."""
        _wrapper.refuse_cache_scales(kv_cache_sf=kv_cache_sf)
        if o_scale is not None:
            v_scale = (1.0 if v_scale is None else v_scale) / check.number("o_scale", o_scale, positive=True)
        if self._kv_layout == "HND":
            k = check.tensor("k", k, check.STORED, dims=(3,)).transpose(0, 1)
            v = check.tensor("v", v, check.STORED, dims=(3,)).transpose(0, 1)
        return _plan.run(
            self._planned,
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
        k: Tensor,
        v: Tensor,
        causal: bool = False,
        pos_encoding_mode: str = "NONE",
        use_fp16_qk_reduction: bool = False,
        window_left: int = -1,
        logits_soft_cap: float | None = None,
        sm_scale: float | None = None,
        rope_scale: float | None = None,
        rope_theta: float | None = None,
    ) -> Any:
        """The older form of `run`. Its options, defaults included, replace those of the plan."""
        logits = self._logits(pos_encoding_mode, window_left, logits_soft_cap, sm_scale, rope_scale, rope_theta)
        self._last_plan = self._planned._replace(causal=check.flag("causal", causal), **logits)
        return self.run(q, k, v)

    def forward_return_lse(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        causal: bool = False,
        pos_encoding_mode: str = "NONE",
        use_fp16_qk_reduction: bool = False,
        window_left: int = -1,
        logits_soft_cap: float | None = None,
        sm_scale: float | None = None,
        rope_scale: float | None = None,
        rope_theta: float | None = None,
    ) -> Any:
        """`forward`, which also returns the LSE."""
        logits = self._logits(pos_encoding_mode, window_left, logits_soft_cap, sm_scale, rope_scale, rope_theta)
        self._last_plan = self._planned._replace(causal=check.flag("causal", causal), **logits)
        return self.run(q, k, v, return_lse=True)
