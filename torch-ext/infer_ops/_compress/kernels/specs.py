"""The records that the host hands to the scoring kernels. This module does not need Triton."""

from dataclasses import dataclass, field

from ..._kv.kernels.specs import Fp8
from ..._runtime.kernels.specs import Constant


@dataclass(frozen=True)
class KeySpec(Constant):
    """What is known at compile time about keys that are scored."""

    heads: int
    dim: int
    columns: int  # the head dim, padded to a power of two
    keys: int = field()  # in a block
    page_size: int  # 0 without a page table
    fp8: Fp8 | None
