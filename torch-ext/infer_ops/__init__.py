from .attention import attention, paged_attention
from .extend import extend_attention_fwd
from .kv_cache import write_kv
from .merge import merge_attention

__all__ = [
    "attention",
    "extend_attention_fwd",
    "merge_attention",
    "paged_attention",
    "write_kv",
]
