"""What the batch wrappers share."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ..._runtime import checks as check
from .._refusals import unsupported
from . import _buffers, _plan, _request
from ._plan import Dtype, Plan


class Wrapper:
    """The workspace only names the device: scratch memory comes from torch, which also serves a graph's.

    The private attributes with FlashInfer's names are those that engines read.
    """

    run: Callable[..., Any]

    def __init__(
        self,
        workspace: Tensor,
        kv_layout: str,
        use_cuda_graph: bool,
        batch_invariant: bool,
        **buffers: tuple[str, Tensor | None],
    ) -> None:
        if not isinstance(workspace, Tensor):
            raise TypeError(f"float_workspace_buffer must be a tensor, got {type(workspace).__name__}")
        check.choice("kv_layout", kv_layout, _request.LAYOUTS)
        self.device = workspace.device
        self._float_workspace_buffer = workspace
        self._int_workspace_buffer = workspace.new_empty(0)
        self._kv_layout = kv_layout
        self._is_invariant = check.flag("batch_invariant", batch_invariant)
        self._buffers = _buffers.Buffers(self.device, check.flag("use_cuda_graph", use_cuda_graph), buffers)
        self._last_plan: Plan | None = None

    @property
    def is_cuda_graph_enabled(self) -> bool:
        return self._buffers.is_fixed

    def reset_workspace_buffer(self, float_workspace_buffer: Tensor, int_workspace_buffer: Tensor) -> None:
        self._float_workspace_buffer = float_workspace_buffer
        self._int_workspace_buffer = int_workspace_buffer

    def workspace_size(self, *args: Any, **kwargs: Any) -> tuple[int, int]:
        """No plan needs a byte of either workspace."""
        return 0, 0

    def run_return_lse(self, *args: Any, **kwargs: Any) -> Any:
        """`run`, with `return_lse=True` as the default."""
        kwargs.setdefault("return_lse", True)
        return self.run(*args, **kwargs)

    @property
    def _planned(self) -> Plan:
        if self._last_plan is None:
            raise RuntimeError("plan must be called before run")
        return self._last_plan

    @property
    def _causal(self) -> bool:
        return self._planned.causal

    @property
    def _window_left(self) -> int:
        return self._planned.window_left

    @property
    def _logits_soft_cap(self) -> float:
        return self._planned.logits_soft_cap or 0.0

    @property
    def _sm_scale(self) -> float | None:
        return self._planned.sm_scale

    @property
    def _paged_kv_indices_buf(self) -> Tensor | None:
        return self._buffers.tensors.get("indices")

    @property
    def _custom_mask_buf(self) -> Tensor | None:
        return self._buffers.tensors.get("mask")

    def _sizes(
        self, heads: int, kv_heads: int, dim: int, q_dtype: Dtype, kv_dtype: Dtype, o_dtype: Dtype
    ) -> dict[str, Any]:
        """Fields of a plan, as are the results of the next two methods."""
        heads = check.integer("num_qo_heads", heads, minimum=1)
        kv_heads = check.integer("num_kv_heads", kv_heads, minimum=1)
        if heads % kv_heads:
            raise ValueError(f"num_qo_heads must be a multiple of num_kv_heads, got {heads} and {kv_heads}")
        return {
            "heads": heads,
            "kv_heads": kv_heads,
            "dim": check.integer("head_dim", dim, minimum=1),
            "q_dtype": _plan.dtype("q_data_type", q_dtype),
            "kv_dtype": _plan.dtype("kv_data_type", kv_dtype or q_dtype),
            "o_dtype": None if o_dtype is None else _plan.dtype("o_data_type", o_dtype),
            "is_for_graphs": self._buffers.is_fixed,
        }

    def _splitting(self, fixed_split_size: int | None, disable_split_kv: bool) -> dict[str, Any]:
        """Callers ask for either to make a request's result independent of its batch."""
        has_fixed_splits = fixed_split_size is not None and check.integer("fixed_split_size", fixed_split_size) > 0
        is_unsplit = check.flag("disable_split_kv", disable_split_kv)
        return {"batch_invariant": self._is_invariant or has_fixed_splits or is_unsplit}

    def _logits(
        self,
        pos_encoding_mode: str,
        window_left: int,
        logits_soft_cap: float | None,
        sm_scale: float | None,
        rope_scale: float | None,
        rope_theta: float | None,
    ) -> dict[str, Any]:
        check.choice("pos_encoding_mode", pos_encoding_mode, _request.POSITION_MODES)
        numbers = {
            "logits_soft_cap": logits_soft_cap,
            "sm_scale": sm_scale,
            "rope_scale": rope_scale,
            "rope_theta": rope_theta,
        }
        fields: dict[str, Any] = {name: None if x is None else check.number(name, x) for name, x in numbers.items()}
        fields["pos_encoding_mode"] = pos_encoding_mode
        fields["window_left"] = check.integer("window_left", window_left)
        return fields

    def _checked_pages(
        self,
        names: tuple[str, str, str],
        indptr: Tensor,
        indices: Tensor,
        last: Tensor,
        page_size: int,
        batch: int | None,
    ) -> tuple[Tensor, Tensor, Tensor]:
        indptr = _buffers.indptr(names[0], indptr, batch)
        indices = _buffers.vector(names[1], indices)
        slots = indices.shape[0] * check.integer("page_size", page_size, minimum=1)
        if slots > _buffers.MOST_SLOTS:
            raise ValueError(f"{names[1]} may list at most {_buffers.MOST_SLOTS} slots, got {slots}")
        return indptr, indices, _buffers.vector(names[2], last, indptr.shape[0] - 1)

    def _keep_pages(self, indptr: Tensor, indices: Tensor, last: Tensor) -> None:
        """`run` reads only the indices. The counts go into a graph's buffers because `fast_decode_plan` reads those."""
        self._buffers.keep_pages(indices)
        if self._buffers.is_fixed:
            self._buffers.keep("kv_indptr", indptr)
            self._buffers.keep("last_page_len", last)

    def _pages(self, indptr: Tensor, last: Tensor, page_size: int, seq_lens: Tensor | None) -> dict[str, Any]:
        """Fields of a plan. Counts that are on the host are converted there, which launches no kernel."""
        buffers = self._buffers
        page_size = int(page_size)
        if seq_lens is None:
            seq_lens = buffers.lengths(indptr, last, page_size)
        return {
            "bounds": buffers.slot_bounds(indptr, page_size),
            "lengths": buffers.keep("lengths", seq_lens),
            "indices": buffers.pages(page_size),
            "page_size": page_size,
        }


def announced(has_sinks: bool | None, head_dim_vo: int | None = None) -> dict[str, Any]:
    """Fields of a plan that `run` only checks its arguments against. None leaves one open."""
    return {
        "has_sinks": None if has_sinks is None else check.flag("has_sinks", has_sinks),
        "v_dim": None if head_dim_vo is None else check.integer("head_dim_vo", head_dim_vo, minimum=1),
    }


def refuse_custom_kernels(jit_args: Any, jit_kwargs: Any, variant_owns_mask: bool = False) -> None:
    unsupported("a custom kernel", jit_args=jit_args, jit_kwargs=jit_kwargs, variant_owns_mask=variant_owns_mask)


def refuse_items(
    prefix_len_ptr: Any, token_pos_in_items_ptr: Any, token_pos_in_items_len: int, max_item_len_ptr: Any
) -> None:
    unsupported(
        "multi-item scoring",
        prefix_len_ptr=prefix_len_ptr,
        token_pos_in_items_ptr=token_pos_in_items_ptr,
        token_pos_in_items_len=token_pos_in_items_len or None,
        max_item_len_ptr=max_item_len_ptr,
    )


def refuse_cache_scales(**given: Any) -> None:
    unsupported("scales stored beside the cache", **given)


def refuse_skipping(**given: Any) -> None:
    unsupported("sparse attention", **given)


def require_equal(name: str, given: Tensor | None, meaning: str, expected: Tensor) -> None:
    """For an argument that only one of the original's back ends lets differ. Tensors on a GPU make this wait."""
    if given is None or given is expected:
        return
    given = _buffers.vector(name, given, expected.shape[0])
    if not torch.equal(given.cpu().long(), expected.cpu().long()):
        raise NotImplementedError(f"{name} is supported only where it equals {meaning}")
