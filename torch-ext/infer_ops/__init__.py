from . import compat, hf
from .attention import attention, paged_attention
from .compat.flash_attn import flash_attn_func, flash_attn_varlen_func, flash_attn_with_kvcache
from .extend import extend_attention_fwd
from .kv_cache import write_kv
from .merge import merge_attention
from .offload import chunked_prefill_causal, offloaded_attention
from .sampling import SampleDetails, filter_logits, sample
from .sharded import sharded_attention
from .speculative import verify, verify_tree

__all__ = [
    "SampleDetails",
    "attention",
    "chunked_prefill_causal",
    "compat",
    "extend_attention_fwd",
    "filter_logits",
    "flash_attn_func",
    "flash_attn_varlen_func",
    "flash_attn_with_kvcache",
    "hf",
    "merge_attention",
    "offloaded_attention",
    "paged_attention",
    "sample",
    "sharded_attention",
    "verify",
    "verify_tree",
    "write_kv",
]
