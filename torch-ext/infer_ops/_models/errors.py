"""The two ways in which our decoding loop declines a call."""

from typing import NoReturn

FEATURE = "hf.generate"
ADVICE = "Call model.generate without custom_generate"


class Refusal(NotImplementedError):
    def __init__(self, cause: str, advice: str = ADVICE) -> None:
        super().__init__(cause, advice)
        self.cause = cause
        self.advice = advice

    def __str__(self) -> str:
        return f"infer-ops' decoding loop does not support {self.cause}. {self.advice}"


class NeedsTransformersLoop(Refusal):
    """The call is fine, but something in it relies on the padded batches of transformers' own loop.

    `hf.generate` hands such a call over, if it still can.
    """


def refuse(what: str, advice: str = ADVICE) -> NoReturn:
    raise Refusal(what, advice)
