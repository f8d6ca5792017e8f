"""The descriptions of FlashInfer's attention modules."""

from ...._aliases import serve_under_any_name
from .modules import (
    gen_batch_decode_module,
    gen_batch_mla_module,
    gen_batch_prefill_module,
    gen_single_decode_module,
    gen_single_prefill_module,
)

__all__ = [
    "gen_batch_decode_module",
    "gen_batch_mla_module",
    "gen_batch_prefill_module",
    "gen_single_decode_module",
    "gen_single_prefill_module",
]

serve_under_any_name(__name__)
