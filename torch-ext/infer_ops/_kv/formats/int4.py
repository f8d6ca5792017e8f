"""The 4-bit format, in plain PyTorch. This is the twin of kernels/int4.py and kernels/seal.py.

A sequence's latest page is *open*, and exact. Once it is full it is *sealed*: each number becomes one of 16 codes,
which stands for `low + code * step`. Keys have a low and a step for each channel, since a few channels are far larger
than the others. Values have them for each token, since the tokens that draw most attention have the smallest values.
"""

import functools

import torch
from torch import Tensor

from ..._runtime.sizes import ceil_div
from ..kernels.specs import INT4_LEAST_SCALE, INT4_PAGE, INT4_STEP_UNIT, INT4_TOP_CODE, INT4_UNIT, Int4Layout
from .base import Heads, KVFormat, Scales

PAGE = INT4_PAGE
DTYPE = torch.int16
CHANNEL_MULTIPLE = 32  # so that a token's codes are a multiple of 16 bytes
SCALE_WORDS = 64  # the scales need four. The rest starts the next page on a line of 128 bytes
SHIFTS = (0, 4, 8, 12)
EXPONENT_BITS = 0x7F800000


class Int4(KVFormat):
    name = "int4"
    seals = True

    def allocate(self, pages: int, page_size: int, heads: Heads, device: torch.device) -> list[Tensor]:
        assert page_size == PAGE
        words = layout(heads.k_dim, heads.v_dim).words
        return [torch.empty(pages, heads.kv_heads, words, dtype=DTYPE, device=device)]

    def encode(self, k: Tensor, v: Tensor, scales: Scales) -> list[Tensor]:
        return [encode(k, v)]

    def decode(self, pages: list[Tensor], heads: Heads, scales: Scales) -> tuple[Tensor, Tensor]:
        return decode(pages[0], heads.k_dim, heads.v_dim)


INT4 = Int4()


@functools.cache
def layout(k_dim: int, v_dim: int) -> Int4Layout:
    k_words = ceil_div(k_dim, CHANNEL_MULTIPLE) * CHANNEL_MULTIPLE // 4
    v_words = ceil_div(v_dim, CHANNEL_MULTIPLE) * CHANNEL_MULTIPLE // 4
    v_codes = PAGE * k_words
    k_steps = v_codes + PAGE * v_words
    k_lows = k_steps + 4 * k_words
    v_steps = k_lows + 4 * k_words
    v_lows = v_steps + PAGE
    scales = v_lows + PAGE
    words = scales + SCALE_WORDS
    return Int4Layout(k_dim, v_dim, k_words, v_words, v_codes, k_steps, k_lows, v_steps, v_lows, scales, words)


def encode(k: Tensor, v: Tensor, stable: bool = False) -> Tensor:
    """From full pages `[n, PAGE, Hkv, D]` to sealed ones, `[n, Hkv, words]`.

    With `stable`, the keys' steps are powers of two, and their lows whole numbers of steps. That is coarser, but
    sealing such keys again, among others, adds no error unless it needs a larger step.
    """
    own = layout(k.shape[3], v.shape[3])
    k, k_scale = _normalise(k)
    v, v_scale = _normalise(v)
    if stable:
        k_low, k_step = _stable_grid(k.amin(2, keepdim=True), k.amax(2, keepdim=True))
    else:
        k_low, k_step = _grid(k.amin(2, keepdim=True), k.amax(2, keepdim=True))
    v_low, v_step = _grid(v.amin(3, keepdim=True), v.amax(3, keepdim=True))

    scales = k.new_zeros(*k.shape[:2], SCALE_WORDS // 2)
    scales[..., 0] = k_scale
    scales[..., 1] = v_scale
    parts = [
        _pack(_codes(k, k_low, k_step), own.k_words),
        _pack(_codes(v, v_low, v_step), own.v_words).mT,
        _pad(k_step * INT4_STEP_UNIT, own.k_words).half(),
        _pad(k_low, own.k_words).half(),
        (v_step * INT4_STEP_UNIT).half(),
        v_low.half(),
        scales,
    ]
    return torch.cat([part.flatten(2).contiguous().view(DTYPE) for part in parts], 2)


def decode(sealed: Tensor, k_dim: int, v_dim: int) -> tuple[Tensor, Tensor]:
    """From sealed pages `[n, Hkv, words]` to fp32 keys and values `[n, PAGE, Hkv, D]`."""
    own = layout(k_dim, v_dim)
    starts = [own.v_codes, own.k_steps, own.k_lows, own.v_steps, own.v_lows, own.scales]
    k_words, v_words, *grids, scales = sealed.tensor_split(starts, 2)
    k_step, k_low, v_step, v_low = (grid.view(torch.float16).float() for grid in grids)
    scales = scales.view(torch.float32)[..., None, None]

    k_codes = _unpack(k_words.unflatten(2, (PAGE, own.k_words)))
    k = k_codes * (k_step[:, :, None] / INT4_STEP_UNIT) + k_low[:, :, None]
    k = k / INT4_UNIT * scales[:, :, 0]
    v_codes = _unpack(v_words.unflatten(2, (own.v_words, PAGE)).mT)
    v = v_codes * (v_step[..., None] / INT4_STEP_UNIT) + v_low[..., None]
    v = v / INT4_UNIT * scales[:, :, 1]
    return k[..., :k_dim].transpose(1, 2), v[..., :v_dim].transpose(1, 2)


def _normalise(pages: Tensor) -> tuple[Tensor, Tensor]:
    """`[n, Hkv, PAGE, D]` of at most `INT4_UNIT` in size, and each one's scale: NaN if a number is not finite."""
    pages = pages.transpose(1, 2).float()
    largest = pages.abs().amax((2, 3))
    scale = 2 * _round_down(largest.nan_to_num(0).clamp(INT4_LEAST_SCALE, 2.0**125))
    normalised = pages.nan_to_num(0, 0, 0) / scale[..., None, None] * INT4_UNIT
    return normalised, scale.where(largest.isfinite(), torch.nan)


def _round_down(size: Tensor) -> Tensor:
    """To a power of two."""
    return (size.view(torch.int32) & EXPONENT_BITS).view(torch.float32)


def _grid(least: Tensor, most: Tensor) -> tuple[Tensor, Tensor]:
    """The low and the step, rounded as they will be stored."""
    low = least.half().float()
    step = (most - low).clamp_min(0) * (INT4_STEP_UNIT / INT4_TOP_CODE)
    return low, step.half().float() / INT4_STEP_UNIT


def _stable_grid(least: Tensor, most: Tensor) -> tuple[Tensor, Tensor]:
    # fp16 must hold the low exactly, so it is at most 1,024 steps.
    finest = (torch.maximum(-least, most) * 2.0**-10).clamp_min(1 / INT4_STEP_UNIT)
    step = _round_down(torch.maximum((most - least) * 0.125, 2 * finest))
    step = step.where(most - least <= INT4_TOP_CODE * step, 2 * step)
    return (least / step + 0.5).floor() * step, step


def _codes(numbers: Tensor, low: Tensor, step: Tensor) -> Tensor:
    steps = (numbers - low) / step.where(step > 0, torch.inf)
    return (steps + 0.5).floor().clamp(0, INT4_TOP_CODE).int()


def _pad(channels: Tensor, words: int) -> Tensor:
    return torch.nn.functional.pad(channels, (0, 4 * words - channels.shape[3]))


def _pack(codes: Tensor, words: int) -> Tensor:
    quarters = _pad(codes, words).unflatten(3, (4, words))
    shifts = torch.tensor(SHIFTS, dtype=torch.int32, device=codes.device)[:, None]
    return (quarters << shifts).sum(3).to(DTYPE)


def _unpack(words: Tensor) -> Tensor:
    return torch.cat([(words >> shift) & INT4_TOP_CODE for shift in SHIFTS], 3)
