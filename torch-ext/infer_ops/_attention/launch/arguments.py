"""Groups of arguments that several attention kernels take under the same names."""

from typing import Any

import torch

from ..._runtime.driver import stride
from ..call import UNBOUNDED, AttentionCall, Visibility

_NO_MASK = {
    "mask": None,
    "mask_starts": None,
    "mask_offsets": None,
    "mask_sequence_stride": 0,
    "mask_head_stride": 0,
    "mask_query_stride": 0,
    "mask_key_stride": 0,
    "mask_height": 0,
    "mask_width": 0,
}


def lengths(call: AttentionCall) -> dict[str, Any]:
    """What a kernel needs to find each sequence's queries and keys."""
    queries = call.queries
    kv = call.kv
    return {
        "batch": queries.batch,
        "tokens": queries.tokens,
        "capacity": kv.capacity,
        "cu_seqlens_q": queries.cu_seqlens,
        "cu_seqlens_k": kv.cu_seqlens,
        "kv_starts": kv.starts,
        "kv_lens": kv.lengths,
    }


def pages(call: AttentionCall) -> dict[str, Any]:
    kv = call.kv
    return {"page_table": kv.page_table, "table_stride": stride(kv.page_table, 0), "pages": kv.k.shape[0]}


def visibility(own: Visibility) -> dict[str, Any]:
    reach = {"left": own.left, "right": own.right, "boundaries": own.boundaries}
    return reach | {"key_ranges": own.key_ranges, "tree_mask": own.tree_mask} | _mask(own)


def _mask(own: Visibility) -> dict[str, Any]:
    mask = own.mask
    if mask is None:
        return _NO_MASK
    data = mask.view(torch.uint8) if mask.dtype == torch.bool else mask
    if mask.dim() == 1:
        return _NO_MASK | {
            "mask": data,
            "mask_starts": own.mask_starts,
            "mask_offsets": own.mask_offsets,
            "mask_key_stride": 1,
            "mask_width": own.flat_mask_size,
        }
    _, _, height, width = mask.shape
    return _NO_MASK | {
        "mask": data,
        "mask_sequence_stride": stride(mask, 0),
        "mask_head_stride": stride(mask, 1),
        "mask_query_stride": stride(mask, 2),
        "mask_key_stride": stride(mask, 3),
        "mask_height": UNBOUNDED if height == 1 else height,  # a size of 1 broadcasts
        "mask_width": UNBOUNDED if width == 1 else width,
    }
