"""What the host, the kernels and the PyTorch back end agree on. This module does not need Triton."""

from dataclasses import dataclass
from typing import Any, NamedTuple

from ..._runtime.kernels.specs import Constant

CANDIDATES = 1024  # a row's search narrows until at most this many logits are left, which then fit in registers
MAX_GROUPS = 2048
GREEDY_BELOW = 1e-20  # logits over a lower temperature might overflow
ROW_WARPS = 8  # of a program that has a row to itself; it fixes the order of sums, so it never follows the batch

# A row without top-k, and with a top-p of at least ATTEMPT_TOP_P, first tries ATTEMPTS draws from its unfiltered
# distribution.
ATTEMPTS = 4
ATTEMPT_TOP_P = 0.5

# Random numbers come from Philox, keyed by the seed, at the counter (index, stream + STREAMS * salt, position).
# A group's index is its number, and a token's is its id plus TOKEN_NOISE.
TOKEN_NOISE = 2**24
# Streams 0 to ATTEMPTS are those of `sample`. Verification has its own, so that it shares no noise with the drafter.
COIN_STREAM = 5
RESIDUAL_STREAM = 6
TRIAL_STREAM = 7
STREAMS = 8

CUT_ENTRIES = 16  # reserved for the cut in a row's scratch memory


def group_width(vocab: int) -> int:
    """The tokens in a group: a power of two."""
    return max(128, (1 << (vocab - 1).bit_length()) // MAX_GROUPS)


class Logits(NamedTuple):
    """Logits `[requests, steps, vocab]` and what shapes their distribution. An address that is not in use is 0."""

    base: Any
    request_stride: Any
    step_stride: Any
    indices: Any
    last_index: Any  # a float, since an int here would fork kernel variants
    allowed: Any
    allowed_request_stride: Any
    allowed_step_stride: Any
    seen: Any  # int32 [rows, words]: the tokens whose logit is in `penalised`
    penalised: Any  # fp32 [rows, vocab], written only at those tokens
    scratch: Any  # fp32 [rows, Spec.scratch_size]
    temperature: Any  # each of these is a float, or the address of one value for each request
    top_k: Any
    top_p: Any
    min_p: Any


@dataclass(frozen=True)
class Spec(Constant):
    """What is known at compile time."""

    vocab: int
    width: int  # tokens in a group
    groups: int
    lanes: int  # the power of two that covers the groups
    tile: int  # groups that are read at once
    unused_bits: int  # low bits that are 0 in the fp32 form of every logit
    greedy: bool  # every row is greedy, and no weights are needed
    filters: bool
    penalties: bool
    allowed: bool
    indices: bool
    probabilities: bool  # the input holds weights, not logits
    keep_ties: bool  # top-p keeps every token that ties with its last
    joint: bool  # top-p is a share of the whole row, not of what top-k kept
    salted: bool  # the row's number enters its noise
    dependent_launch: bool

    @property
    def words(self) -> int:
        """The int32 words that hold one bit for each token."""
        return (self.vocab + 31) // 32

    @property
    def scratch_size(self) -> int:
        """In entries for each row: the sections that `rows.py` names, then the list and the bitmap of `passes.py`."""
        size = 4 * self.lanes + CUT_ENTRIES
        if self.filters:
            size += CANDIDATES + self.lanes * self.width // 32
        return size
