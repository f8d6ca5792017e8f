"""What a block of queries sees, and how its logits are capped, biased and masked."""

import math

import torch
from torch import Tensor

from ..._runtime.sizes import MAX_TREE_TOKENS
from ..call import AttentionCall
from ..kernels.specs import HIDDEN_BIAS
from .sequences import Sequence


def soft_cap(logits: Tensor, cap: float) -> Tensor:
    """In place."""
    return logits.div_(cap).tanh_().mul_(cap)


class Rows:
    """The queries `first .. end - 1` of a sequence. Between them they see the keys `low .. high - 1`."""

    def __init__(self, call: AttentionCall, sequence: Sequence, first: int, end: int) -> None:
        visibility = call.visibility
        self.call = call
        self.sequence = sequence
        self.count = end - first
        self.place = sequence.q_batch, slice(sequence.q_start + first, sequence.q_start + end)
        self.prefix = sequence.keys - sequence.queries
        self.token = torch.arange(first, end, device=call.queries.q.device)[:, None]
        stored_at = self.prefix + self.token
        self.position = stored_at

        self.tree: Tensor | None = None  # [queries, queries], True for ancestors
        if visibility.tree_mask is not None and sequence.queries <= MAX_TREE_TOKENS:
            words = visibility.tree_mask[sequence.q_batch, sequence.q_start : sequence.q_start + sequence.queries]
            bits = (words[:, None] >> torch.arange(MAX_TREE_TOKENS, device=words.device)) & 1
            self.tree = bits.bool()
            self.depth = bits.sum(1) - 1
            self.position = self.prefix + self.depth[first:end, None]

        # In a tree, a window counts positions, while the last key that a query sees follows from where it is stored.
        self.first_key, self.end_key = visibility.key_range(self.position, stored_at)
        if visibility.boundaries is not None and sequence.id is not None:
            shared, block_end = visibility.boundaries[sequence.id].tolist()
            if shared >= 0:
                boundary = torch.where(stored_at >= shared, max(shared, block_end), shared)
                self.end_key = self.end_key.maximum(boundary)
        if visibility.key_ranges is not None:
            own_ranges = visibility.key_ranges[self.place]
            self.first_key = self.first_key.maximum(own_ranges[:, :1])
            self.end_key = self.end_key.minimum(own_ranges[:, 1:].clamp_min(0))
        self.low = int(self.first_key.min())
        self.high = int(self.end_key.max())
        self.seen_by_all = range(int(self.first_key.max()), int(self.end_key.min()))

    def finish(self, logits: Tensor, low: int, high: int, cached: bool) -> tuple[Tensor, Tensor | None]:
        """Final logits `[H, queries, keys]` from scaled ones; under a mask, also the `[keys, Hkv]` that a row sees."""
        visibility = self.call.visibility
        key = torch.arange(low, high, device=logits.device)
        key_position = key
        in_tree = None
        if self.tree is not None:
            draft = (key - self.prefix).clamp_min(0)
            key_position = torch.where(key < self.prefix, key, self.prefix + self.depth[draft])
            in_tree = (key < self.prefix) | self.tree[self.token, draft]
        logits = self._apply_scoring(logits, key_position)

        is_masked = visibility.mask is not None and (visibility.mask_cached or not cached)
        if in_tree is None and not is_masked and low in self.seen_by_all and high - 1 in self.seen_by_all:
            return logits, None
        visible = (key_position >= self.first_key) & (key < self.end_key)
        if in_tree is not None:
            visible = visible & in_tree
        if not is_masked:
            return logits.masked_fill_(~visible, -math.inf), None

        mask, covered = self._read_mask(key)
        if mask.is_floating_point():
            logits += mask.float()
            mask = ~(mask.float() <= max(HIDDEN_BIAS, torch.finfo(mask.dtype).min))
        visible = (visible & covered & (mask != 0)).expand_as(logits)
        seen = visible.any(1).unflatten(0, (self.call.kv.heads, -1)).any(1)
        return logits.masked_fill_(~visible, -math.inf), seen.T

    def _apply_scoring(self, logits: Tensor, key_position: Tensor) -> Tensor:
        """The twin of `apply_scoring` in kernels/common/logits.py."""
        scoring = self.call.scoring
        slopes = None
        if scoring.alibi_slopes is not None:
            slopes = self._own(scoring.alibi_slopes).float()[:, None, None]

        if slopes is not None and scoring.alibi_signed:
            origin = self.token if scoring.softcap else self.position
            logits += slopes * (key_position - origin)
        if scoring.softcap:
            logits = soft_cap(logits, scoring.softcap)
        if scoring.xai_length:
            logits *= self.position.clamp_min(scoring.xai_length).float().log() / math.log(scoring.xai_length)
        if slopes is not None and not scoring.alibi_signed:
            logits -= slopes * (key_position - self.position).abs()
        return logits

    def _read_mask(self, key: Tensor) -> tuple[Tensor, Tensor]:
        """The mask's elements for these keys, and which of them exist."""
        visibility = self.call.visibility
        mask = visibility.mask
        assert mask is not None
        if mask.numel() == 0:
            nothing = torch.zeros_like(key, dtype=torch.bool)
            return nothing, nothing
        if mask.dim() == 4:
            mask = self._own(mask)
            height, width = mask.shape[1:]
            covered = ((self.token < height) | (height == 1)) & ((key < width) | (width == 1))
            return mask[:, self.token.clamp_max(height - 1), key.clamp_max(width - 1)], covered

        start = self._own_number(visibility.mask_starts)
        offset = self._own_number(visibility.mask_offsets)
        row = start + self.token * (offset + self.sequence.keys) + offset
        size = visibility.flat_mask_size
        covered = (row >= 0) & (row + key < size)
        at = (row + key).clamp(0, size - 1)
        if visibility.mask_bits:
            return (mask[at // 8] >> (at % 8)) & 1, covered
        return mask[at], covered

    def _own(self, per_sequence: Tensor) -> Tensor:
        assert self.sequence.id is not None
        return per_sequence[self.sequence.id % len(per_sequence)]

    def _own_number(self, per_sequence: Tensor | None) -> int:
        return 0 if per_sequence is None else int(self._own(per_sequence))
