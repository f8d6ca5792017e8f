"""FlashInfer's single-request attention, state merging and sampling. Every LSE here is a base-2 logarithm."""

from . import sampling
from ._cascade import merge_state, merge_state_in_place, merge_states
from ._single import single_decode_with_kv_cache, single_prefill_with_kv_cache, single_prefill_with_kv_cache_return_lse

__all__ = [
    "merge_state",
    "merge_state_in_place",
    "merge_states",
    "sampling",
    "single_decode_with_kv_cache",
    "single_prefill_with_kv_cache",
    "single_prefill_with_kv_cache_return_lse",
]
