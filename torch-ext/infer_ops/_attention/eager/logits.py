"""What a block of queries sees, and how its logits are capped, biased and masked."""

import math

import torch
from torch import Tensor

from ..call import Problem
from ..kernels.specs import HIDDEN_BIAS, MAX_TREE_TOKENS
from .sequences import Sequence


class Rows:
    """The queries `first .. end - 1` of a sequence. Between them they see the keys `low .. high - 1`."""

    def __init__(self, problem: Problem, sequence: Sequence, first: int, end: int) -> None:
        self.problem, self.sequence, self.count = problem, sequence, end - first
        self.place = sequence.q_batch, slice(sequence.q_start + first, sequence.q_start + end)
        self.prefix = sequence.keys - sequence.queries
        self.token = torch.arange(first, end, device=problem.q.device)[:, None]
        self.position = self.prefix + self.token
        self.last = self.position + problem.right
        if problem.boundaries is not None and sequence.id is not None:
            shared, block_end = problem.boundaries[sequence.id].tolist()
            if shared >= 0:
                self.last = self.last.maximum(torch.where(self.position >= shared, max(shared, block_end), shared) - 1)
        self.tree: Tensor | None = None  # [queries, queries], True for ancestors
        if problem.tree_mask is not None and sequence.queries <= MAX_TREE_TOKENS:
            words = problem.tree_mask[sequence.q_batch, sequence.q_start : sequence.q_start + sequence.queries]
            bits = (words[:, None] >> torch.arange(MAX_TREE_TOKENS, device=words.device)) & 1
            self.tree, self.depth = bits.bool(), bits.sum(1) - 1
            self.position = self.prefix + self.depth[first:end, None]
        self.low, self.high = int(self.position.min()) - problem.left, int(self.last.max()) + 1
        self.shared = range(int(self.position.max()) - problem.left, int(self.last.min()) + 1)

    def finish(self, logits: Tensor, low: int, high: int, cached: bool) -> tuple[Tensor, Tensor | None]:
        """Final logits `[H, queries, keys]` from scaled ones; under a mask, also the `[keys, Hkv]` that a row sees."""
        problem = self.problem
        key = position = torch.arange(low, high, device=logits.device)
        visible = None
        if self.tree is not None:
            draft = (key - self.prefix).clamp_min(0)
            position = torch.where(key < self.prefix, key, self.prefix + self.depth[draft])
            visible = (key < self.prefix) | self.tree[self.token, draft]
        logits = self._shape(logits, position)
        masked = problem.mask is not None and (problem.mask_cached or not cached)
        if visible is None and not masked and low in self.shared and high - 1 in self.shared:
            return logits, None
        in_reach = (position >= self.position - problem.left) & (key <= self.last)
        visible = in_reach if visible is None else visible & in_reach
        if not masked:
            return logits.masked_fill_(~visible, -math.inf), None
        mask, covered = self._read_mask(key)
        if mask.is_floating_point():
            logits += mask.float()
            mask = ~(mask.float() <= max(HIDDEN_BIAS, torch.finfo(mask.dtype).min))
        visible = (visible & covered & (mask != 0)).expand_as(logits)
        seen = visible.any(1).unflatten(0, (problem.k.shape[2], -1)).any(1)
        return logits.masked_fill_(~visible, -math.inf), seen.T

    def _shape(self, logits: Tensor, key_position: Tensor) -> Tensor:
        problem, slopes = self.problem, None
        if problem.alibi_slopes is not None:
            slopes = self._own(problem.alibi_slopes).float()[:, None, None]
        if slopes is not None and problem.alibi_signed:
            logits += slopes * (key_position - (self.token if problem.softcap else self.position))
        if problem.softcap:
            logits = logits.div_(problem.softcap).tanh_().mul_(problem.softcap)
        if problem.xai_length:
            logits *= self.position.clamp_min(problem.xai_length).float().log() / math.log(problem.xai_length)
        if slopes is not None and not problem.alibi_signed:
            logits -= slopes * (key_position - self.position).abs()
        return logits

    def _read_mask(self, key: Tensor) -> tuple[Tensor, Tensor]:
        """The mask's elements for these keys, and which of them exist."""
        problem = self.problem
        assert problem.mask is not None
        if problem.mask.numel() == 0:
            nothing = torch.zeros_like(key, dtype=torch.bool)
            return nothing, nothing
        if problem.mask.dim() == 4:
            mask = self._own(problem.mask)
            height, width = mask.shape[1:]
            covered = ((self.token < height) | (height == 1)) & ((key < width) | (width == 1))
            return mask[:, self.token.clamp_max(height - 1), key.clamp_max(width - 1)], covered
        start, offset = (0 if at is None else int(self._own(at)) for at in (problem.mask_starts, problem.mask_offsets))
        row = start + self.token * (offset + self.sequence.keys) + offset
        size = len(problem.mask) * (8 if problem.mask_bits else 1)
        at = (row + key).clamp(0, size - 1)
        mask = (problem.mask[at // 8] >> (at % 8)) & 1 if problem.mask_bits else problem.mask[at]
        return mask, (row >= 0) & (row + key < size)

    def _own(self, per_sequence: Tensor) -> Tensor:
        assert self.sequence.id is not None
        return per_sequence[self.sequence.id % len(per_sequence)]
