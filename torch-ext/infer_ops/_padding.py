"""The one description of a padding call, which the public functions build and every back end reads."""

from dataclasses import dataclass

from torch import Tensor

PACKED = "packed", "batch_ids", "positions", "cu_seqlens", "cu_again", "offsets", "last"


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

    # Further results of packing.
    batch_ids: Tensor | None = None  # [N]
    cu_seqlens: Tensor | None = None  # [B + 1]
    cu_again: Tensor | None = None  # comes with `offsets`
    offsets: Tensor | None = None  # [B], the padding in earlier rows
    positions: Tensor | None = None  # [N]
    last: Tensor | None = None  # [B]
