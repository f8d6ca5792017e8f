"""Declares the op of `offloaded_attention`. One host loop serves both back ends: each launch in it chooses its own."""

from .._attention import op as attention
from .._runtime import debug
from .._runtime.op import Op
from . import launch
from .call import OffloadCall


def _check_starts(call: OffloadCall) -> None:
    starts = call.attention.kv.starts
    if starts is not None:
        tail_tokens = 0 if call.k_tail is None else call.k_tail.shape[-3]
        debug.check_range("kv_starts", starts, 0, call.k.shape[-3] + tail_tokens)


def _within_attention(paths: tuple[str, ...]) -> tuple[str, ...]:
    return tuple(f"attention.{path}" for path in paths)


OFFLOADED_ATTENTION = Op(
    "offloaded_attention",
    OffloadCall,
    writes=_within_attention(attention.WRITES),
    launch=launch.attend,
    eager=launch.attend,
    gradient_sources=(*_within_attention(attention.GRADIENT_SOURCES), "k", "v", "k_tail", "v_tail"),
    check_values=_check_starts,
)
