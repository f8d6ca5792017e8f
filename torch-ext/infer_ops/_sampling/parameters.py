"""The table of sampling parameters. Checks, launches and the PyTorch back end all find a parameter here by its name.

To add a filter, give it a row below and a field in `kernels.layout.Logits`, apply it in `kernels/search.py` and
`eager/distribution.py`, and pass it on from the public functions.
"""

import dataclasses
import math
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

from torch import Tensor

Stage = Literal["penalty", "temperature", "filter"]  # in the order in which they apply


@dataclass(frozen=True, slots=True)
class Value:
    """One number for all requests, unless there is a contiguous tensor with one for each."""

    number: float
    tensor: Tensor | None = None

    @property
    def given(self) -> float | Tensor:
        return self.number if self.tensor is None else self.tensor


class Rule(NamedTuple):
    """What a parameter may be, and when it applies."""

    default: float  # at which it changes nothing
    stage: Stage
    low: float = -math.inf
    high: float = math.inf
    positive: bool = False  # 0 is not allowed
    counts_tokens: bool = False  # an integer, which is off unless it lies between 0 and the vocabulary's size
    reads_prompt: bool = False  # a penalty that covers the prompt as well as the output


def _parameter(default: float, stage: Stage, **details: Any) -> Any:
    return dataclasses.field(metadata={"rule": Rule(default, stage, **details)})


@dataclass(slots=True)
class Parameters:
    """A call's value of each parameter. Each field carries its `Rule`."""

    repetition_penalty: Value = _parameter(1.0, "penalty", low=0, positive=True, reads_prompt=True)
    frequency_penalty: Value = _parameter(0.0, "penalty")
    presence_penalty: Value = _parameter(0.0, "penalty")
    temperature: Value = _parameter(1.0, "temperature", low=0)
    top_k: Value = _parameter(0, "filter", low=-1, counts_tokens=True)
    top_p: Value = _parameter(1.0, "filter", low=0, high=1)
    min_p: Value = _parameter(0.0, "filter", low=0, high=1)

    def is_set(self, name: str) -> bool:
        """Whether the parameter may differ from its default in some request."""
        value = getattr(self, name)
        return value.tensor is not None or value.number != RULES[name].default

    @property
    def has_penalties(self) -> bool:
        return any(map(self.is_set, PENALTIES))

    @property
    def has_filters(self) -> bool:
        return any(map(self.is_set, FILTERS))

    @property
    def is_greedy(self) -> bool:
        """Whether the host knows that every request is greedy."""
        return self.temperature.tensor is None and self.temperature.number == 0

    @property
    def may_remove_tokens(self) -> bool:
        """Besides the filters, a temperature of 0 does: it leaves one token."""
        return self.has_filters or self.is_greedy or self.temperature.tensor is not None


RULES: dict[str, Rule] = {field.name: field.metadata["rule"] for field in dataclasses.fields(Parameters)}
DEFAULTS = tuple(Value(float(rule.default)) for rule in RULES.values())
PENALTIES = tuple(name for name, rule in RULES.items() if rule.stage == "penalty")
FILTERS = tuple(name for name, rule in RULES.items() if rule.stage == "filter")
