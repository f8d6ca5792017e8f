"""Two ways to guess each row's next tokens. Both return `[B, count]`, with -1 where they have no guess."""

import torch
from torch import Tensor

from .batch import Batch
from .paged import PagedModel


def look_up(batch: Batch, count: int, ngram: int) -> Tensor:
    """What followed the longest earlier match of a row's last `ngram` tokens, and the latest of such matches."""
    tokens, last = batch.tokens, batch.span(-1, 1)
    width = tokens.shape[1]
    place = torch.arange(width, device=tokens.device)
    matching, rank = place < last, place.expand_as(tokens)
    for back in range(min(ngram, width)):
        wanted = tokens.gather(1, (last - back).clamp_min(0))
        matching = matching & (tokens.roll(back, 1) == wanted) & (place >= back)
        rank = rank + matching * width
    best = rank.amax(1, keepdim=True)
    match = (best % width).minimum(last - 1)
    # A continuation that reaches the row's end starts over, as the text would if it kept repeating.
    following = match + 1 + torch.arange(count, device=tokens.device) % (last - match)
    return tokens.gather(1, following).masked_fill(best < width, -1)


def ask(assistant: PagedModel, batch: Batch, count: int) -> Tensor:
    """The assistant draws with the noise that the model will use, which makes them agree more often."""
    # Two tokens, since the assistant has not read its last draft, and that may have been accepted.
    positions = batch.span(-2, 2)
    drafts = batch.draw(assistant.step(batch.tokens.gather(1, positions), positions)[:, -1])
    for index in range(count - 1):
        logits = assistant.step(drafts[:, -1:], batch.span(index, 1))
        drafts = torch.cat([drafts, batch.draw(logits[:, -1], drafts)], 1)
    return drafts
