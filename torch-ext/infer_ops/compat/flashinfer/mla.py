"""FlashInfer's `mla` module: multi-head latent attention over a paged cache."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ..._runtime import checks as check
from .. import _pages
from .._refusals import unsupported
from . import _buffers, _plan, _wrapper
from ._plan import Dtype, Plan, Scale

__all__ = ["BatchMLAPagedAttentionWrapper", "MLAPlanMetadata"]


@dataclass(frozen=True)
class MLAPlanMetadata:
    """A batch's pages: as one list (the first four fields), as a table (the next three), or as both."""

    qo_indptr: Tensor | None = None
    kv_indptr: Tensor | None = None
    kv_indices: Tensor | None = None
    kv_len_arr: Tensor | None = None
    cum_seq_lens_q: Tensor | None = None
    block_tables: Tensor | None = None
    seq_lens: Tensor | None = None
    max_q_len: int | None = None

    @staticmethod
    def csr(qo_indptr: Tensor, kv_indptr: Tensor, kv_indices: Tensor, kv_len_arr: Tensor) -> "MLAPlanMetadata":
        return MLAPlanMetadata(qo_indptr, kv_indptr, kv_indices, kv_len_arr)

    @staticmethod
    def dense(
        cum_seq_lens_q: Tensor, block_tables: Tensor, seq_lens: Tensor, max_q_len: int | None = None
    ) -> "MLAPlanMetadata":
        return MLAPlanMetadata(None, None, None, None, cum_seq_lens_q, block_tables, seq_lens, max_q_len)

    @staticmethod
    def dual(
        qo_indptr: Tensor,
        kv_indptr: Tensor,
        kv_indices: Tensor,
        kv_len_arr: Tensor,
        *,
        cum_seq_lens_q: Tensor,
        block_tables: Tensor,
        seq_lens: Tensor,
        max_q_len: int | None = None,
    ) -> "MLAPlanMetadata":
        """The two forms must agree. Only the list is read."""
        return MLAPlanMetadata(
            qo_indptr, kv_indptr, kv_indices, kv_len_arr, cum_seq_lens_q, block_tables, seq_lens, max_q_len
        )


class BatchMLAPagedAttentionWrapper(_wrapper.Wrapper):
    """`BatchPrefillWithPagedKVCacheWrapper` for MLA: a key is a latent and a rotary part, and the latent is its value.

    With `use_cuda_graph=True` and no buffers, the wrapper plans only from a table, which it reads where it lies.
    `backend` and `fp8q_backend` change nothing.
    """

    def __init__(
        self,
        float_workspace_buffer: Tensor,
        use_cuda_graph: bool = False,
        qo_indptr: Tensor | None = None,
        kv_indptr: Tensor | None = None,
        kv_indices: Tensor | None = None,
        kv_len_arr: Tensor | None = None,
        backend: str = "auto",
        fp8q_backend: str = "auto",
    ) -> None:
        buffers = {
            "qo_indptr": ("qo_indptr", qo_indptr),
            "kv_indptr": ("kv_indptr", kv_indptr),
            "indices": ("kv_indices", kv_indices),
            "lengths": ("kv_len_arr", kv_len_arr),
        }
        if all(buffer is None for _, buffer in buffers.values()):
            buffers.clear()
        super().__init__(float_workspace_buffer, "NHD", use_cuda_graph, False, **buffers)
        self._is_lse_natural = False

    def plan(
        self,
        qo_indptr: Tensor | None = None,
        kv_indptr: Tensor | None = None,
        kv_indices: Tensor | None = None,
        kv_len_arr: Tensor | None = None,
        num_heads: int | None = None,
        head_dim_ckv: int | None = None,
        head_dim_kpe: int | None = None,
        page_size: int | None = None,
        causal: bool | None = None,
        sm_scale: float | None = None,
        q_data_type: Dtype = None,
        kv_data_type: Dtype = None,
        use_profiler: bool = False,
        *,
        metadata: MLAPlanMetadata | None = None,
        cum_seq_lens_q: Tensor | None = None,
        block_tables: Tensor | None = None,
        seq_lens: Tensor | None = None,
        max_q_len: int | None = None,
        query_layout: str | None = None,
        kv_cache_layout: str | None = None,
        lse_mode: str = "none",
        output_dtype: Dtype = None,
        output_scale: str = "none",
        scale_mode: str = "default",
        skip_softmax: bool = False,
        enable_pdl: bool | None = None,
        use_sinks: bool = False,
    ) -> None:
        """Describes the batch, by `metadata` or by its fields.

        Args:
            kv_len_arr: `[B]` keys of each request. The three before it are as in the prefill wrapper.
            head_dim_ckv: the latent's width. `head_dim_kpe` is that of the rotary part.
            sm_scale: must be given, since it follows from the head dim before absorption.
            lse_mode: "basee" makes the LSE natural.
            use_sinks: whether `run` must have sinks, or may not.

        `max_q_len`, the two layouts and `scale_mode` announce what `run` will get. Here it takes every form.
        """
        unsupported("a profile of the original's kernel", use_profiler=use_profiler)
        unsupported("a scaled fp8 result", output_scale=output_scale != "none")
        _wrapper.refuse_skipping(skip_softmax=skip_softmax)
        check.choice("lse_mode", lse_mode, ("none", "base2", "basee"))
        flat = qo_indptr, kv_indptr, kv_indices, kv_len_arr, cum_seq_lens_q, block_tables, seq_lens
        if metadata is None:
            metadata = MLAPlanMetadata(*flat)
        elif any(each is not None for each in flat):
            raise ValueError("pass metadata or its fields, not both")
        latent = check.integer("head_dim_ckv", head_dim_ckv, minimum=1)
        dim = latent + check.integer("head_dim_kpe", head_dim_kpe, minimum=0)
        heads = check.integer("num_heads", num_heads, minimum=1)
        fields = self._sizes(heads, 1, dim, q_data_type, kv_data_type, output_dtype)
        fields["sm_scale"] = check.number("sm_scale", sm_scale)
        fields["causal"] = check.flag("causal", causal)
        fields["has_sinks"] = check.flag("use_sinks", use_sinks)
        page_size = check.integer("page_size", page_size, minimum=1)
        if metadata.kv_indices is None and metadata.block_tables is not None:
            fields |= self._from_table(metadata, page_size)
        else:
            fields |= self._from_list(metadata, page_size)
        self._is_lse_natural = lse_mode == "basee"
        self._last_plan = Plan(**fields, v_dim=latent, page_size=page_size)

    def run(
        self,
        q_nope: Tensor | None = None,
        q_pe: Tensor | None = None,
        ckv_cache: Tensor | None = None,
        kpe_cache: Tensor | None = None,
        out: Tensor | None = None,
        lse: Tensor | None = None,
        return_lse: bool = False,
        profiler_buffer: Tensor | None = None,
        kv_len: Tensor | None = None,
        page_table: Tensor | None = None,
        return_lse_base_on_e: bool = False,
        o_scale: float | None = None,
        *,
        query: Any = None,
        kv_cache: Any = None,
        ckv_scale: float | None = None,
        ckv_scale_arr: Tensor | None = None,
        kpe_scale: float | None = None,
        q_scale: Scale = None,
        sinks: Tensor | None = None,
        skip_softmax_threshold_scale_factor: float | None = None,
        bmm1_scale: Scale = None,
        bmm2_scale: Scale = None,
    ) -> Any:
        """Attention of `q_nope [T, H, ckv]` and `q_pe [T, H, kpe]` over the planned pages.

        Args:
            ckv_cache: `[pages, page size, ckv]`. Each call copies it, unless `kpe_cache` is beside it in one tensor.
            kv_len: `[B]`. With `page_table [B, pages a request]`, it replaces the plan's pages for this call.
            query: in place of the first two arguments: the pair of them, or one tensor with both. So is `kv_cache`.
            ckv_scale: multiplies the stored latents, and `kpe_scale` the rotary parts. `q_scale` is for the queries.
            bmm1_scale: replaces `sm_scale`. `bmm2_scale` multiplies the result.

        Returns:
            `out [T, H, ckv]`, or with `return_lse`, `(out, lse)`. The LSE is base 2, unless `return_lse_base_on_e`.
        """
        unsupported("a profile of the original's kernel", profiler_buffer=profiler_buffer)
        unsupported("a scaled fp8 result", o_scale=o_scale)
        _wrapper.refuse_cache_scales(ckv_scale_arr=ckv_scale_arr)
        _wrapper.refuse_skipping(skip_softmax_threshold_scale_factor=skip_softmax_threshold_scale_factor)
        plan = self._planned
        if kv_len is not None or page_table is not None:
            batch = plan.bounds.shape[0] - 1
            table = check.tensor("page_table", page_table, check.INDICES, self.device, (2,))
            check.shape("page_table", table, (batch, table.shape[1]), "a row for each request")
            lengths = check.vector("kv_len", kv_len, self.device, batch)
            plan = plan._replace(indices=table.flatten(), bounds=_row_bounds(table, plan.page_size), lengths=lengths)

        q_nope, q_pe = _parts(plan, ("query", "q_nope", "q_pe"), query, q_nope, q_pe)
        ckv, kpe = _parts(plan, ("kv_cache", "ckv_cache", "kpe_cache"), kv_cache, ckv_cache, kpe_cache)
        scales = q_scale, ckv_scale, kpe_scale, bmm1_scale, bmm2_scale
        is_natural = check.flag("return_lse_base_on_e", return_lse_base_on_e) or self._is_lse_natural
        arguments = q_nope, q_pe, ckv, kpe, *scales, sinks, out
        if check.flag("return_lse", return_lse) or lse is not None:
            return _attend(plan, *arguments, lse=lse, return_lse=return_lse, lse_base="ln" if is_natural else "log2")
        if _pages.starts_after(q_nope, q_pe) and _pages.starts_after(ckv, kpe):
            return _plan.replayed(_attend, plan, *arguments)  # it compares all else that decides how they are joined
        return _attend(plan, *arguments)

    def _from_list(self, metadata: Any, page_size: int) -> dict[str, Any]:
        buffers = self._buffers
        if buffers.is_fixed and not buffers.names:
            raise ValueError("with use_cuda_graph=True, kv_indices needs the four buffers of the constructor")
        qo_indptr = _buffers.indptr("qo_indptr", metadata.qo_indptr)
        names = ("kv_indptr", "kv_indices", "kv_len_arr")
        indptr, indices, lengths = self._checked_pages(
            names, metadata.kv_indptr, metadata.kv_indices, metadata.kv_len_arr, page_size, qo_indptr.shape[0] - 1
        )
        buffers.check_room(qo_indptr=qo_indptr, kv_indptr=indptr, indices=indices, lengths=lengths)
        if buffers.is_fixed:
            buffers.keep("kv_indptr", indptr)
        buffers.keep_pages(indices)
        return {
            "qo_indptr": buffers.keep("qo_indptr", qo_indptr),
            "bounds": buffers.slot_bounds(indptr, page_size),
            "lengths": buffers.keep("lengths", lengths),
            "indices": buffers.pages(page_size),
        }

    def _from_table(self, metadata: Any, page_size: int) -> dict[str, Any]:
        """A table is a list in which every request has as many pages. Tensors on the device are not copied."""
        qo_indptr = _buffers.indptr("cum_seq_lens_q", metadata.cum_seq_lens_q)
        batch = qo_indptr.shape[0] - 1
        table = check.tensor("block_tables", metadata.block_tables, check.INDICES, dims=(2,))
        check.shape("block_tables", table, (batch, table.shape[1]), "a row for each request")
        lengths = _buffers.vector("seq_lens", metadata.seq_lens, batch)
        if self._buffers.names and self.is_cuda_graph_enabled:
            as_list = MLAPlanMetadata(qo_indptr, _row_bounds(table, 1), table.flatten(), lengths)
            return self._from_list(as_list, page_size)
        if self.is_cuda_graph_enabled:
            for name in "cum_seq_lens_q", "block_tables", "seq_lens":
                given = getattr(metadata, name)
                if given.device != self.device or not given.is_contiguous():
                    raise ValueError(
                        f"with use_cuda_graph=True and no buffers, {name} must be contiguous on {self.device}"
                    )
        table = table.to(self.device)
        return {
            "qo_indptr": qo_indptr.to(self.device),
            "bounds": self._buffers.keep("bounds", _row_bounds(table, page_size)),
            "lengths": lengths.to(self.device),
            "indices": table.flatten().contiguous(),
        }


def _attend(
    plan: Plan,
    q_nope: Tensor,
    q_pe: Tensor,
    ckv: Tensor,
    kpe: Tensor,
    q_scale: Scale,
    ckv_scale: float | None,
    kpe_scale: float | None,
    bmm1_scale: Scale,
    bmm2_scale: Scale,
    sinks: Tensor | None,
    out: Tensor | None,
    **lse_options: Any,
) -> _plan.Result:
    """Joins the latent and the rotary parts, and runs the plan on them."""
    _check_parts(plan, "q_nope", q_nope, "q_pe", q_pe)
    _check_parts(plan, "ckv_cache", ckv, "kpe_cache", kpe)
    k_scale: Scale = _factor("ckv_scale", ckv_scale)
    v_scale = k_scale
    ratio = _factor("kpe_scale", kpe_scale) / _factor("ckv_scale", ckv_scale)
    if ratio != 1:  # the kernels have one scale for a whole key
        dtype = q_nope.dtype
        if dtype in check.FP8:
            dtype = torch.float16 if plan.o_dtype == torch.float16 else torch.bfloat16
            plan = plan._replace(q_dtype=dtype, o_dtype=plan.o_dtype or plan.q_dtype)
        q_nope = q_nope.to(dtype)
        q_pe = q_pe.to(dtype) * ratio
    if bmm1_scale is not None or bmm2_scale is not None:
        if bmm1_scale is None or bmm2_scale is None or ckv_scale is not None:
            raise ValueError("bmm1_scale and bmm2_scale go together, and in place of ckv_scale")
        plan = plan._replace(sm_scale=1.0)
        k_scale = bmm1_scale
        v_scale = bmm2_scale

    cache, indices = _pages.join_caches(ckv, kpe, plan.indices)
    if indices is not plan.indices:
        plan = plan._replace(indices=indices)
    k = cache[:, :, None]
    q = _pages.side_by_side(q_nope, q_pe)
    v = k[..., : plan.v_dim]
    return _plan.run(
        plan, q, k, v, q_scale=q_scale, k_scale=k_scale, v_scale=v_scale, sinks=sinks, out=out, **lse_options
    )


def _row_bounds(table: Tensor, page_size: int) -> Tensor:
    rows, width = table.shape
    return torch.arange(rows + 1, dtype=torch.int32, device=table.device) * (width * page_size)


def _factor(name: str, scale: float | None) -> float:
    return 1.0 if scale is None else check.number(name, scale, positive=True)


def _parts(plan: Plan, names: tuple[str, str, str], both: Any, latent: Any, rotary: Any) -> tuple[Tensor, Tensor]:
    """The latent and the rotary part of the queries or of the cache, from either way of passing them."""
    if both is not None and (latent is not None or rotary is not None):
        raise ValueError(f"pass {names[0]}, or {names[1]} and {names[2]}, not both")
    if isinstance(both, (tuple, list)) and len(both) == 2:
        latent, rotary = both
    elif both is not None:
        check.tensor(names[0], both, check.STORED, dims=(3,))
        latent = both[..., : plan.v_dim]
        rotary = both[..., plan.v_dim :]
    return check.tensor(names[1], latent, check.STORED, dims=(3,)), check.tensor(names[2], rotary, (latent.dtype,))


def _check_parts(plan: Plan, latent_name: str, latent: Tensor, rotary_name: str, rotary: Tensor) -> None:
    assert plan.v_dim is not None
    check.tensor(rotary_name, rotary, (latent.dtype,), latent.device)
    check.shape(latent_name, latent, (*latent.shape[:2], plan.v_dim), "with the plan's head_dim_ckv")
    check.shape(rotary_name, rotary, (*latent.shape[:2], plan.dim - plan.v_dim), "with the plan's head_dim_kpe")
