"""Declares the op that writes to a paged cache."""

from collections.abc import Callable

from .._runtime.op import Op
from . import eager, launch
from .call import WriteCall, check_slots


def _check_slots(call: WriteCall) -> None:
    check_slots(call.slots, call.k_cache)


def _unless_empty(call: WriteCall, back_end: Callable[[WriteCall], None]) -> None:
    if call.k.numel() and call.k_cache.numel():
        back_end(call)


WRITE_KV = Op(
    "write_kv",
    WriteCall,
    writes=("k_cache", "v_cache"),
    launch=launch.write,
    eager=eager.write,
    check_values=_check_slots,
    around=_unless_empty,
)
