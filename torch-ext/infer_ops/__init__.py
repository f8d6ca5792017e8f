from . import compat, fused, hf, int4, layers, scores
from .attention import attention, paged_attention
from .compat.flash_attn import flash_attn_func, flash_attn_varlen_func, flash_attn_with_kvcache
from .compress import Compressed, compress_kv
from .extend import extend_attention_fwd
from .kv_cache import write_kv
from .merge import merge_attention
from .offload import chunked_prefill_causal, offloaded_attention
from .padding import Unpadded, get_padding_offset, pad, unpad
from .presses import (
    AdaKVPress,
    BasePress,
    BlockPress,
    ChunkKVPress,
    ChunkPress,
    ComposedPress,
    CriticalAdaKVPress,
    CriticalKVPress,
    DecodingPress,
    ExpectedAttentionPress,
    KeyDiffPress,
    KeyRerotationPress,
    KnormPress,
    KVzipPress,
    ObservedAttentionPress,
    PerLayerCompressionPress,
    PrefillDecodingPress,
    PyramidKVPress,
    RandomPress,
    ScorerPress,
    SnapKVPress,
    StreamingLLMPress,
    TOVAPress,
)
from .sampling import SampleDetails, filter_logits, sample
from .sharded import sharded_attention
from .speculative import verify, verify_tree
from .warmup import warmup

__all__ = [
    "AdaKVPress",
    "BasePress",
    "BlockPress",
    "ChunkKVPress",
    "ChunkPress",
    "ComposedPress",
    "Compressed",
    "CriticalAdaKVPress",
    "CriticalKVPress",
    "DecodingPress",
    "ExpectedAttentionPress",
    "KVzipPress",
    "KeyDiffPress",
    "KeyRerotationPress",
    "KnormPress",
    "ObservedAttentionPress",
    "PerLayerCompressionPress",
    "PrefillDecodingPress",
    "PyramidKVPress",
    "RandomPress",
    "SampleDetails",
    "ScorerPress",
    "SnapKVPress",
    "StreamingLLMPress",
    "TOVAPress",
    "Unpadded",
    "attention",
    "chunked_prefill_causal",
    "compat",
    "compress_kv",
    "extend_attention_fwd",
    "filter_logits",
    "flash_attn_func",
    "flash_attn_varlen_func",
    "flash_attn_with_kvcache",
    "fused",
    "get_padding_offset",
    "hf",
    "int4",
    "layers",
    "merge_attention",
    "offloaded_attention",
    "pad",
    "paged_attention",
    "sample",
    "scores",
    "sharded_attention",
    "unpad",
    "verify",
    "verify_tree",
    "warmup",
    "write_kv",
]
