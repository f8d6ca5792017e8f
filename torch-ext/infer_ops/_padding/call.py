"""The one description of a padding call, which the public functions build and every back end reads."""

from dataclasses import dataclass

from torch import Tensor


@dataclass(slots=True)
class Move:
    """Back ends clamp the lengths to 0 .. S, and move no token whose place in `packed` does not exist."""

    padded: Tensor  # integers [B, S] or [B, S, F], the last stride 1
    packed: Tensor  # [N] or [N, F]
    lengths: Tensor  # [B]
    pack: bool  # True moves tokens from `padded` to `packed`, and False moves them back
    fill: int  # for the places that get no token
    left: bool = False  # whether the padding comes before a row's tokens
    ranks: Tensor | None = None  # int32 [B, S]; replaces `left`: a real token's position plus 1, and 0 for padding

    # The int32 results of packing share one allocation, to save host time. In order, it holds:
    #   batch ids [N], the running sum of the lengths [B + 1], each row's last index [B], positions [N];
    # or, `with_offsets`:
    #   batch ids [N], the running sum of the lengths [B + 1], the padding before each row [B], the sum again [B + 1].
    indices: Tensor | None = None
    with_offsets: bool = False
