"""Turns a block's products into logits: scale, cap, biases, and which elements to hide."""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from ...._runtime import sizes
from ...._runtime.kernels.bits import depth
from .. import specs
from .softmax import LOG2_E

HIDDEN_BIAS = tl.constexpr(specs.HIDDEN_BIAS)
LEAST_FP16 = tl.constexpr(-65504.0)
MAX_TREE_TOKENS = tl.constexpr(sizes.MAX_TREE_TOKENS)


class Rows(NamedTuple):
    """One entry for each row of a tile. The entries of a feature that is off are never read."""

    valid: Any
    token: Any  # its index in the sequence
    position: Any
    first: Any  # the lowest key position that it sees
    last: Any  # the highest key index that it sees
    temperature: Any  # what `xai_length` multiplies its logits by
    slope: Any
    ancestors: Any  # its word of the tree mask
    mask_start: Any  # the index of its first element in the mask
    mask_width: Any  # how many keys the mask covers


class Rules(NamedTuple):
    """What holds for the whole tile."""

    numbers: Any  # the floats of `Scoring`, by their names
    softcap: Any  # times log2(e)
    tree: Any  # the address of the sequence's words
    tree_start: Any  # the index of its first draft key; past the last key if it has no tree
    mask: Any
    mask_step: Any


@triton.jit
def tanh(x: tl.tensor) -> tl.tensor:
    # Near 0 the exponential form cancels, and a large cap would magnify the error.
    square = x * x
    series = x * (1 + square * (-1 / 3 + square * (2 / 15 - square * (17 / 315))))
    return tl.where(square < 0.04, series, 1 - 2 / (tl.exp2(x * (2 * LOG2_E)) + 1))


@triton.jit
def soft_cap(logits: tl.tensor, cap: tl.tensor) -> tl.tensor:
    return cap * tanh(logits * (1 / cap))


@triton.jit
def key_positions(key: tl.tensor, wanted: tl.tensor, rules: Rules, FEATURES: tl.constexpr) -> tl.tensor:
    """A draft key's position follows its depth in the tree. Any other key's is its index."""
    position = key
    if FEATURES.tree:
        is_draft = wanted & (key >= rules.tree_start)
        word = tl.load(rules.tree + (key - rules.tree_start), is_draft, 1)
        position = tl.where(is_draft, rules.tree_start + depth(word), key)
    return position


@triton.jit
def apply_scoring(
    products: tl.tensor, gain: tl.tensor, position: tl.tensor, rows: Rows, rules: Rules, FEATURES: tl.constexpr
) -> tl.tensor:
    """Logits are in units of log 2: `gain`, the slopes and `rules.softcap` hold the factor log2(e).

    `rules.numbers` does not. The twin is `Rows._apply_scoring` in eager/logits.py.
    """
    IS_SET: tl.constexpr = FEATURES.scoring
    logits = products * gain[:, None]
    if IS_SET.alibi_slopes and IS_SET.alibi_signed:
        origin = rows.token if IS_SET.softcap else rows.position
        logits += rows.slope[:, None] * (position[None, :] - origin[:, None])
    if IS_SET.softcap:
        logits = soft_cap(logits, rules.softcap)
    if IS_SET.xai_length:
        logits *= rows.temperature[:, None]
    if IS_SET.alibi_slopes and not IS_SET.alibi_signed:
        logits -= rows.slope[:, None] * tl.abs(position[None, :] - rows.position[:, None])
    return logits


@triton.jit
def in_reach(
    key: tl.tensor, position: tl.tensor, wanted: tl.tensor, rows: Rows, rules: Rules, FEATURES: tl.constexpr
) -> tl.tensor:
    visible = wanted[None, :] & (position[None, :] >= rows.first[:, None]) & (key[None, :] <= rows.last[:, None])
    if FEATURES.tree:
        draft = key - rules.tree_start
        is_ancestor = ((rows.ancestors[:, None] >> (draft & 63)[None, :]) & 1) != 0
        visible &= is_ancestor | (draft < 0)[None, :]
    return visible


@triton.jit
def hides(entry: tl.tensor) -> tl.tensor:
    """Whether an entry of a mask, which may be a bias, hides its key."""
    if entry.dtype.is_floating():
        is_hidden = entry.to(tl.float32) <= (LEAST_FP16 if entry.dtype == tl.float16 else HIDDEN_BIAS)
    else:
        is_hidden = entry == 0
    return is_hidden


@triton.jit
def apply_mask(
    logits: tl.tensor, visible: tl.tensor, key: tl.tensor, rows: Rows, rules: Rules, FEATURES: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    covered = visible & rows.valid[:, None] & (key[None, :] < rows.mask_width[:, None])
    at = rows.mask_start[:, None] + key.to(tl.int64)[None, :] * rules.mask_step
    if FEATURES.mask_bits:
        byte = tl.load(rules.mask + (at >> 3), covered, 0).to(tl.int32)
        visible = ((byte >> (at & 7).to(tl.int32)) & 1) != 0
    elif rules.mask.dtype.element_ty.is_floating():
        bias = tl.load(rules.mask + at, covered, 0.0)
        visible = covered & ~hides(bias)
        logits += tl.where(visible, bias.to(tl.float32), 0.0) * LOG2_E
    else:
        visible = tl.load(rules.mask + at, covered, 0) != 0
    return logits, visible
