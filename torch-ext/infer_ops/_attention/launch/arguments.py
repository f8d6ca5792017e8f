"""Groups of arguments that several attention kernels take under the same names."""

from typing import Any

from ..._runtime.driver import stride
from ..call import AttentionCall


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
