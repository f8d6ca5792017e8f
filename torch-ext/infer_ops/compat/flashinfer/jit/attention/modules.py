"""Where FlashInfer defines the descriptions of its attention modules. Its tests import the private ones."""

from typing import Any, NoReturn

from ..core import spec_generator

gen_batch_decode_module = spec_generator("batch_decode")
gen_batch_mla_module = spec_generator("batch_mla")
gen_batch_prefill_module = spec_generator("batch_prefill")
gen_single_decode_module = spec_generator("single_decode")
gen_single_prefill_module = spec_generator("single_prefill")
_gen_batch_prefill_primary_module = gen_batch_prefill_module


def _gen_batch_attention_primary_module(*args: Any, **kwargs: Any) -> NoReturn:
    raise NotImplementedError("BatchAttention is not supported; use BatchPrefillWithPagedKVCacheWrapper")
