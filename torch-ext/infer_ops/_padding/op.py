"""The ops that pack tokens and unpack them. There are two, so that each declares only what it writes."""

from .._runtime.debug import check_range
from .._runtime.op import Op
from . import eager, launch
from .call import Move


def _check_lengths(call: Move) -> None:
    name = "seq_lens" if call.with_offsets else "lengths"
    total = int(check_range(name, call.lengths, 0, call.padded.shape[1]).sum())
    if total > len(call.packed):
        raise ValueError(f"there are {total} real tokens, but the packed batch has room for {len(call.packed)}")


PACK = Op(
    "pack_tokens",
    Move,
    writes=("packed", "indices"),
    launch=launch.move,
    eager=eager.pack,
    check_values=_check_lengths,
)
UNPACK = Op(
    "unpack_tokens",
    Move,
    writes=("padded",),
    launch=launch.move,
    eager=eager.unpack,
    check_values=_check_lengths,
)
