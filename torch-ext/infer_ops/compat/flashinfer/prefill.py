"""FlashInfer's `prefill` module: any number of queries for each request."""

from ._paged_prefill import BatchPrefillWithPagedKVCacheWrapper
from ._ragged_prefill import BatchPrefillWithRaggedKVCacheWrapper
from ._single import single_prefill_with_kv_cache, single_prefill_with_kv_cache_return_lse

__all__ = [
    "BatchPrefillWithPagedKVCacheWrapper",
    "BatchPrefillWithRaggedKVCacheWrapper",
    "single_prefill_with_kv_cache",
    "single_prefill_with_kv_cache_return_lse",
]
