"""Of FlashInfer's `utils` module, what programs ask before they choose a path, and the slopes of ALiBi."""

import enum

import torch

from ..._attention.layouts import MAX_HEAD_DIM

__all__ = [
    "device_support_pdl",
    "get_alibi_slopes",
    "get_compute_capability",
    "get_device_sm_count",
    "has_flashinfer_jit_cache",
    "is_fa3_backend_supported",
    "is_fa3_prefill_head_dim_supported",
    "is_sm100a_supported",
    "is_sm110a_supported",
    "is_sm120a_supported",
    "is_sm121a_supported",
    "is_sm12x_supported",
    "is_sm90a_supported",
]


class GPUArchitectureError(Exception):
    """For programs that catch it. It is never raised."""


class PosEncodingMode(enum.Enum):
    """The values of `pos_encoding_mode`, as the `gen_*_module` functions take them."""

    NONE = 0
    ROPE_LLAMA = 1
    ALIBI = 2


def get_alibi_slopes(n_heads: int, device: torch.device | None = None) -> torch.Tensor:
    """A geometric series over the largest power of two of heads. The other heads fall between its terms."""
    whole = 1
    while 2 * whole <= n_heads:
        whole *= 2
    head = torch.arange(n_heads, dtype=torch.float32, device=device)
    return torch.exp2(torch.where(head < whole, head + 1, head - whole + 0.5) * (-8 / whole))


def get_compute_capability(device: torch.device) -> tuple[int, int]:
    """The major and the minor number of a GPU's architecture."""
    return torch.cuda.get_device_capability(device)


def get_device_sm_count(device: torch.device) -> int:
    return torch.cuda.get_device_properties(device).multi_processor_count


def device_support_pdl(device: torch.device) -> bool:
    """Whether it has dependent launch."""
    return device.type == "cuda" and get_compute_capability(device)[0] >= 9


def has_flashinfer_jit_cache() -> bool:
    """True, since none of FlashInfer's modules has to be built."""
    return True


def is_fa3_backend_supported(
    pos_encoding_mode: int,
    use_fp16_qk_reductions: bool,
    use_custom_mask: bool,
    dtype_q: torch.dtype,
    dtype_kv: torch.dtype,
) -> bool:
    """True, since `backend="fa3"` is accepted with any options, and changes nothing."""
    return True


def is_fa3_prefill_head_dim_supported(head_dim_qk: int, head_dim_vo: int) -> bool:
    return max(head_dim_qk, head_dim_vo) <= MAX_HEAD_DIM


def is_sm90a_supported(device: torch.device) -> bool:
    return get_compute_capability(device)[0] == 9


def is_sm100a_supported(device: torch.device) -> bool:
    return get_compute_capability(device)[0] == 10


def is_sm110a_supported(device: torch.device) -> bool:
    return get_compute_capability(device)[0] == 11


def is_sm120a_supported(device: torch.device) -> bool:
    return get_compute_capability(device) == (12, 0)


def is_sm121a_supported(device: torch.device) -> bool:
    return get_compute_capability(device) == (12, 1)


def is_sm12x_supported(device: torch.device) -> bool:
    return get_compute_capability(device)[0] == 12
