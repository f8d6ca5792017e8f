"""We have no bindings to CUDA's driver. These names are here since a helper of FlashInfer's tests imports them."""

from typing import Any, NoReturn

driver = None
nvrtc = None


def checkCudaErrors(result: Any) -> NoReturn:
    raise NotImplementedError("cuda_utils (calls to CUDA's driver) is not supported")
