"""Checks of values that live on the device. They sync, so they run only under INFER_OPS_DEBUG=1."""

from torch import Tensor


def check_range(name: str, values: Tensor, low: int, high: int | Tensor) -> Tensor:
    """Both bounds are inclusive, and `high` may differ for each value. Returns the values on the host, as int64."""
    values = values.cpu().long()
    bad = ((values < low) | (values > high)).nonzero()
    if len(bad):
        index = int(bad[0])
        limit = high if isinstance(high, int) else int(high[index])
        raise ValueError(f"{name}[{index}] must be between {low} and {limit}, got {int(values[index])}")
    return values
