"""We have none of FlashInfer's matrix products. These two only refuse, and are here since its tests look them up."""

from typing import Any, NoReturn


def bmm_fp8(*args: Any, **kwargs: Any) -> NoReturn:
    raise NotImplementedError("bmm_fp8 is not supported")


class SegmentGEMMWrapper:
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        self.run()

    def run(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise NotImplementedError("SegmentGEMMWrapper is not supported")
