"""Of FlashInfer's `utils` module, the questions about a device that programs ask before they choose a path."""

import torch

__all__ = [
    "device_support_pdl",
    "get_compute_capability",
    "get_device_sm_count",
    "has_flashinfer_jit_cache",
    "is_sm100a_supported",
    "is_sm110a_supported",
    "is_sm120a_supported",
    "is_sm121a_supported",
    "is_sm12x_supported",
    "is_sm90a_supported",
]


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
