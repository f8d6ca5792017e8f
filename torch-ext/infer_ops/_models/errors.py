"""The two ways in which our decoding loop declines a call."""

from typing import NoReturn

FEATURE = "hf.generate"
ADVICE = "Call model.generate without custom_generate"


class NeedsTransformersLoop(NotImplementedError):
    """The call is fine, but something in it relies on the padded batches of transformers' own loop.

    `hf.generate` hands such a call over, if it still can. Elsewhere this is a refusal.
    """

    def __init__(self, cause: str) -> None:
        super().__init__(f"infer-ops' decoding loop does not support {cause}. {ADVICE}")
        self.cause = cause


def refuse(what: str, advice: str = ADVICE) -> NoReturn:
    raise NotImplementedError(f"infer-ops' decoding loop does not support {what}. {advice}")
