"""flash-attn 2's functions, in the module in which it defines them."""

from typing import Any, NoReturn

from ._forward import flash_attn_func, flash_attn_varlen_func
from ._kvcache import flash_attn_with_kvcache
from ._stacked import (
    flash_attn_kvpacked_func,
    flash_attn_qkvpacked_func,
    flash_attn_varlen_kvpacked_func,
    flash_attn_varlen_qkvpacked_func,
)

__all__ = [
    "flash_attn_func",
    "flash_attn_kvpacked_func",
    "flash_attn_qkvpacked_func",
    "flash_attn_varlen_func",
    "flash_attn_varlen_kvpacked_func",
    "flash_attn_varlen_qkvpacked_func",
    "flash_attn_with_kvcache",
]


def _get_block_size_n(device: Any, head_dim: int, is_dropout: bool, is_causal: bool) -> NoReturn:
    """flash-attn's tests import this, and call it only to decode the probabilities that come with dropout."""
    raise NotImplementedError("_get_block_size_n describes the probabilities under dropout_p, which is not supported")
