"""Removes the padding from a batch, and puts it back."""

import numbers
from typing import Any, NamedTuple, cast

import torch
from torch import Tensor

from ._padding.call import Move
from ._padding.op import PACK, UNPACK
from ._runtime import checks as check
from ._runtime import dispatch, driver
from ._runtime.gradients import refuse_gradients

MAX_TOKENS = 2**30
TAIL_TOKEN = 2  # what FastDeploy's op puts after the last real token


class Unpadded(NamedTuple):
    """All but `tokens` are int32. The tail is whatever part of the N places follows the last real token."""

    tokens: Tensor  # [N, ...]; 0 in the tail
    cu_seqlens: Tensor  # [B + 1], the running sum of the lengths
    positions: Tensor  # [N], each token's place among its row's real tokens; 0 in the tail
    batch_ids: Tensor  # [N], each token's row; -1 in the tail
    last_indices: Tensor  # [B], where in `tokens` each row's last token is; -1 if it is not there


def get_padding_offset(
    input_ids: Tensor, seq_lens: Tensor, token_num: int | Tensor
) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor]:
    """FastDeploy's op: packs right-padded token ids.

    Args:
        input_ids: `[B, S]`, int64 or int32.
        seq_lens: `[B]` or `[B, 1]`.
        token_num: the packed length, whose reading from a GPU tensor syncs. Past the sum of the lengths come token 2
            and batch id -1.

    Returns:
        The packed ids `[token_num]`, and in int32: the padding in earlier rows `[B]`, each token's row `[token_num]`,
        and the running sum of the lengths `[B + 1]`, twice.
    """
    check.tensor("input_ids", input_ids, check.INDICES, dims=(2,))
    batch, width = input_ids.shape
    lengths = check.vector("seq_lens", seq_lens, input_ids.device, batch)
    token_num = _check_sizes(batch * width, token_num)
    packed, indices = _new_results(input_ids, (token_num,), token_num + 3 * batch + 2)
    PACK(Move(input_ids, packed, lengths, pack=True, fill=TAIL_TOKEN, indices=indices, with_offsets=True))
    batch_ids, cu_seqlens_q, offsets, cu_seqlens_k = indices.split_with_sizes((token_num, batch + 1, batch, batch + 1))
    return packed, offsets, batch_ids, cu_seqlens_q, cu_seqlens_k


def unpad(
    x: Tensor,
    lengths: Tensor | None = None,
    *,
    mask: Tensor | None = None,
    padding_side: str = "right",
    token_num: int | Tensor | None = None,
) -> Unpadded:
    """Packs the real tokens of `x`, row after row.

    Args:
        x: `[B, S, ...]`, of any dtype.
        lengths: `[B]` real tokens in each row.
        mask: `[B, S]`, non-zero for real tokens, wherever they are. Give this or `lengths`.
        padding_side: with `lengths`, "right" or "left".
        token_num: the packed length, at least the number of real tokens. Without it they are counted, which syncs.
    """
    _check_data("x", x, "[batch, tokens, ...]", 2)
    batch, width, *features = x.shape
    lengths, ranks, left = _find_real_tokens(lengths, mask, padding_side, x.device, batch)
    if mask is not None:
        check.shape("mask", mask, (batch, width), "the first two dimensions of x")
    if token_num is None:
        token_num = int(lengths.clamp(0, width).sum())
    token_num = _check_sizes(batch * width, token_num)

    tokens, indices = _new_results(x, (token_num, *features), 2 * (token_num + batch) + 1)
    padded_words = _as_words(x, 2)
    packed_words = _as_words(tokens, 1)
    PACK(Move(padded_words, packed_words, lengths, pack=True, fill=0, left=left, ranks=ranks, indices=indices))
    if x.requires_grad:
        refuse_gradients([tokens], [x])
    batch_ids, cu_seqlens, last_indices, positions = indices.split_with_sizes((token_num, batch + 1, batch, token_num))
    return Unpadded(tokens, cu_seqlens, positions, batch_ids, last_indices)


def pad(
    tokens: Tensor,
    lengths: Tensor | None = None,
    *,
    mask: Tensor | None = None,
    padding_side: str = "right",
    width: int | None = None,
    value: float = 0,
) -> Tensor:
    """The inverse of `unpad`, given the same `lengths` and `padding_side`, or the same `mask`.

    Args:
        tokens: `[N, ...]`. Those past the real ones are ignored.
        width: S. Default: that of `mask`, or the longest of `lengths`, which syncs.
        value: what the padding holds.

    Returns:
        `[B, S, ...]`.
    """
    _check_data("tokens", tokens, "[tokens, ...]", 1)
    lengths, ranks, left = _find_real_tokens(lengths, mask, padding_side, tokens.device, None)
    if width is None:
        width = _default_width(lengths, mask)
    width = check.integer("width", width, minimum=0)
    batch = lengths.shape[0]
    if mask is not None:
        check.shape("mask", mask, (batch, width), "since width is given")
    _check_sizes(batch * width, tokens.shape[0])

    padded = tokens.new_empty(batch, width, *tokens.shape[1:])
    fill = _bits(value, tokens.dtype)
    UNPACK(Move(_as_words(padded, 2), _as_words(tokens, 1), lengths, pack=False, fill=fill, left=left, ranks=ranks))
    if tokens.requires_grad:
        refuse_gradients([padded], [tokens])
    return padded


def _default_width(lengths: Tensor, mask: Tensor | None) -> int:
    if mask is not None:
        return mask.shape[1]
    if len(lengths) == 0:
        return 0
    return max(int(lengths.max()), 0)


def _check_data(name: str, value: Any, meaning: str, dims: int) -> None:
    if not isinstance(value, Tensor):
        raise TypeError(f"{name} must be a tensor, got {type(value).__name__}")
    if value.layout != torch.strided:
        raise TypeError(f"{name} must be a dense tensor, got layout {value.layout}")
    if value.dim() < dims:
        raise ValueError(f"{name} must be {meaning}, got shape {list(value.shape)}")
    if value.is_complex():
        raise TypeError(f"{name} must have a real dtype, got {value.dtype}: pass torch.view_as_real({name})")


def _check_sizes(padded_tokens: int, token_num: Any) -> int:
    """Returns `token_num` as an int."""
    if padded_tokens > MAX_TOKENS:
        raise ValueError(f"a padded batch holds at most {MAX_TOKENS} tokens, got {padded_tokens}")
    if isinstance(token_num, Tensor) and token_num.numel() == 1:
        token_num = token_num.item()
    return check.integer("token_num", token_num, 0, MAX_TOKENS)


def _new_results(like: Tensor, shape: tuple[int, ...], index_count: int) -> tuple[Tensor, Tensor]:
    """The packed tokens and `Move.indices`. Packing token ids is bound by host time, so it skips the dispatcher."""
    if len(shape) == 1 and not dispatch.is_traced(like) and driver.current_stream(like) is not None:
        return driver.allocate(shape, (1,), like.dtype), driver.allocate((index_count,), (1,), torch.int32)
    return like.new_empty(shape), like.new_empty(index_count, dtype=torch.int32)


def _find_real_tokens(
    lengths: Tensor | None, mask: Tensor | None, side: str, device: torch.device, batch: int | None
) -> tuple[Tensor, Tensor | None, bool]:
    """The `lengths`, `ranks` and `left` of a `Move`."""
    if (lengths is None) == (mask is None):
        raise ValueError(f"pass lengths or mask, got {'neither' if mask is None else 'both'}")
    check.choice("padding_side", side, ("left", "right"))
    if mask is None:
        return check.vector("lengths", lengths, device, batch), None, side == "left"
    check.tensor("mask", mask, (torch.bool, torch.uint8, torch.int8, *check.INDICES), device, (2,))
    _check_sizes(mask.numel(), 0)
    is_real = mask != 0
    ranks = is_real.cumsum(1, dtype=torch.int32).mul_(is_real).contiguous()  # 0 for padding
    return is_real.sum(1, dtype=torch.int32), ranks, False


def _as_words(tensor: Tensor, dims: int) -> Tensor:
    """As integers, with at most one dimension after the first `dims`, and that dense. It is a view if it can be."""
    if tensor.requires_grad:
        tensor = tensor.detach()
    feature_dims = tensor.dim() - dims
    if feature_dims > 1:
        tensor = tensor.flatten(dims)
    if feature_dims > 0:
        tensor = check.unit_stride(tensor)
    if tensor.dtype in check.INDICES:
        return tensor
    return check.as_words(tensor)


@torch.compiler.assume_constant_result
def _bits(value: Any, dtype: torch.dtype) -> int:
    """The integer whose bits are those of `value` in this dtype."""
    if type(value) is int and value == 0:  # the default, which needs no tensor
        return 0
    if not isinstance(value, numbers.Real):
        raise TypeError(f"value must be a number, got {type(value).__name__}")
    try:
        element = torch.full((), cast(float, value), dtype=dtype, device="cpu")
    except (RuntimeError, OverflowError):
        element = None
    if element is None or not (dtype.is_floating_point or element.item() == value):
        raise ValueError(f"value must be one that {dtype} can hold, got {value}")
    return int(check.as_words(element))
