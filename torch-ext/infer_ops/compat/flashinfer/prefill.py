"""FlashInfer's `prefill` module: any number of queries for each request."""

from ._paged_prefill import BatchPrefillWithPagedKVCacheWrapper
from ._ragged_prefill import BatchPrefillWithRaggedKVCacheWrapper
from ._single import single_prefill_with_kv_cache, single_prefill_with_kv_cache_return_lse
from .jit.attention import gen_batch_prefill_module as gen_batch_prefill_module
from .jit.attention import gen_single_prefill_module as gen_single_prefill_module

__all__ = [
    "BatchPrefillWithPagedKVCacheWrapper",
    "BatchPrefillWithRaggedKVCacheWrapper",
    "single_prefill_with_kv_cache",
    "single_prefill_with_kv_cache_return_lse",
]
