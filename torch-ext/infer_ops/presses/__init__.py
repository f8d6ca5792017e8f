"""kvpress's interface: `with press(model):` compresses a transformers cache as the model fills it."""

from ._base import BasePress, ScorerPress
from ._chunks import ChunkKVPress, ChunkPress
from ._composed import ComposedPress, PrefillDecodingPress
from ._critical import CriticalAdaKVPress, CriticalKVPress
from ._kvzip import KVzipPress
from ._rerotation import KeyRerotationPress
from ._scorers import (
    ExpectedAttentionPress,
    KeyDiffPress,
    KnormPress,
    ObservedAttentionPress,
    RandomPress,
    SnapKVPress,
    StreamingLLMPress,
    TOVAPress,
)
from ._uneven import AdaKVPress, PerLayerCompressionPress, PyramidKVPress
from ._wrappers import BlockPress, DecodingPress

__all__ = [
    "AdaKVPress",
    "BasePress",
    "BlockPress",
    "ChunkKVPress",
    "ChunkPress",
    "ComposedPress",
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
    "ScorerPress",
    "SnapKVPress",
    "StreamingLLMPress",
    "TOVAPress",
]
