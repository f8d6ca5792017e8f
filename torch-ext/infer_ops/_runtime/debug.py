"""Checks of values that live on the device. They sync, so they run only under INFER_OPS_DEBUG=1."""

from torch import Tensor


def check_range(name: str, values: Tensor, low: int, high: int | Tensor) -> Tensor:
    """Returns the values on the host, as int64."""
    values = values.cpu().long()
    bad = ((values < low) | (values > high)).nonzero()
    if len(bad):
        at = int(bad[0])
        top = high if isinstance(high, int) else int(high[at])
        raise ValueError(f"{name}[{at}] must be between {low} and {top}, got {int(values[at])}")
    return values
