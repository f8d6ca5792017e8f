"""Two ways to guess each request's next tokens."""

from abc import ABC, abstractmethod
from array import array
from collections.abc import Callable

import numpy as np

from .request import Request

Drafts = tuple[int, ...]


class Drafter(ABC):
    def __init__(self, count: int) -> None:
        self.count = count

    @abstractmethod
    def propose(self, requests: list[Request]) -> list[Drafts]:
        """Up to `room(request)` tokens for each."""

    def room(self, request: Request) -> int:
        """A step gives one token more than it accepts drafts, and all that it reads must be of one variant."""
        last = len(request.tokens) - 1
        tokens_left = request.max_new_tokens - request.new_count
        return min(self.count, tokens_left - 1, request.variant_end(last) - last - 1)


class PromptLookup(Drafter):
    """Proposes what followed the longest earlier match of a request's last `ngram` tokens, and the latest of such."""

    def __init__(self, count: int, ngram: int) -> None:
        super().__init__(count)
        self.ngram = ngram

    def propose(self, requests: list[Request]) -> list[Drafts]:
        return [self._look_up(request.tokens, self.room(request)) for request in requests]

    def _look_up(self, tokens: array, count: int) -> Drafts:
        text = tokens.tobytes()
        for length in range(min(self.ngram, len(tokens) - 1), 0, -1):
            start = _last_aligned_match(text, tokens[-length:].tobytes(), tokens.itemsize)
            if start is not None:
                following = tokens[start + length : start + length + count]
                # A continuation that reaches the end starts over, as the text would if it kept repeating.
                return tuple(max(following[index % len(following)], 0) for index in range(count))
        return ()


def _last_aligned_match(text: bytes, pattern: bytes, token_bytes: int) -> int | None:
    """The first token of the latest match that ends before the text does."""
    end = len(text) - token_bytes
    while (found := text.rfind(pattern, 0, end)) >= 0:
        if found % token_bytes == 0:
            return found // token_bytes
        end = found + len(pattern) - 1
    return None


class Assistant(Drafter):
    """A smaller model continues a shadow of each request, with the same noise, which makes them agree more often."""

    def __init__(
        self,
        count: int,
        shadows: dict[Request, Request],
        context: int,
        vocabulary: int,
        run: Callable[[], None],
        has_state: bool = False,
    ) -> None:
        """`run` advances the shadows as far as their allowances. `context` and `vocabulary` are the assistant's."""
        super().__init__(count)
        self._shadows = shadows
        self._context = context
        self._vocabulary = vocabulary
        self._run = run
        self._has_state = has_state

    def propose(self, requests: list[Request]) -> list[Drafts]:
        for request, shadow in self._shadows.items():
            shadow.finish_reason = request.finish_reason
        rooms = [self._catch_up(request) for request in requests]
        self._run()
        drafts = []
        for request, room in zip(requests, rooms, strict=True):
            first = len(request.tokens)
            drafts.append(tuple(self._shadows[request].tokens[first : first + room]) if room else ())
        return drafts

    def _catch_up(self, request: Request) -> int:
        """Takes the shadow's rejected drafts back. Returns how many it is to make."""
        # Its last draft may have been accepted without having been read. All shadows read two tokens, to share a step.
        # With recurrent state, that step would have no graph. So such a shadow makes a spare draft, and reads one.
        spare = 1 if self._has_state else 0
        unread = 2 - spare
        room = min(self.room(request), self._context - len(request.tokens) - spare)
        if room <= 0 or request not in self._shadows:
            return 0
        shadow = self._shadows[request]
        shadow.computed = min(shadow.computed, max(len(request.tokens) - unread, request.prompt_length))
        tokens = np.array(request.tokens, np.int64)
        shadow.tokens = array("q", np.where(tokens < self._vocabulary, tokens, 0).tobytes())
        shadow.allowance = request.new_count + room + spare
        return room
