"""The one description of a padding call, which the public functions build and every back end reads."""

from dataclasses import dataclass

from torch import Tensor


@dataclass(slots=True)
class Move:
    """Back ends clamp the lengths to 0 .. S, and move no token whose place in `packed` does not exist."""

    padded: Tensor  # integers [B, S] or [B, S, F], the last stride 1
    packed: Tensor  # [N] or [N, F]
    lengths: Tensor  # [B]
    pack: bool  # the direction
    fill: int  # for the places that get no token
    left: bool = False  # whether the padding comes before a row's tokens
    ranks: Tensor | None = None  # int32 [B, S]; replaces `left`: a real token's position plus 1, and 0 for padding

    # The int32 results of packing share an allocation, to save host time: batch ids [N] and the running sum [B + 1],
    # then either each row's last index [B] and the positions [N], or the padding before each row [B] and the sum again.
    indices: Tensor | None = None
    with_offsets: bool = False  # the second form
