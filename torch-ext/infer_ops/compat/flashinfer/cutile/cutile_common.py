"""What programs ask before they choose FlashInfer's cuTile kernels."""


def is_cuda_tile_available(device: object = None) -> bool:
    return False
