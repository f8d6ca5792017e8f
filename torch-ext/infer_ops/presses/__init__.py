"""kvpress's interface: `with press(model):` compresses a transformers cache as the model fills it."""

from ._base import BasePress, ScorerPress
from ._scorers import (
    ExpectedAttentionPress,
    KeyDiffPress,
    KnormPress,
    RandomPress,
    SnapKVPress,
    StreamingLLMPress,
    TOVAPress,
)
from ._wrappers import BlockPress, DecodingPress

__all__ = [
    "BasePress",
    "BlockPress",
    "DecodingPress",
    "ExpectedAttentionPress",
    "KeyDiffPress",
    "KnormPress",
    "RandomPress",
    "ScorerPress",
    "SnapKVPress",
    "StreamingLLMPress",
    "TOVAPress",
]
