"""Checks of values that live on the device. They sync, so they run only under INFER_OPS_DEBUG=1."""

from torch import Tensor

from .._runtime.debug import check_range
from .call import Sampling
from .parameters import RULES, Rule


def check_values(call: Sampling) -> None:
    for name, rule in RULES.items():
        values = getattr(call.parameters, name).tensor
        if values is not None:
            _check_parameter(name, rule, values)
    if call.conventions.indices is not None:
        check_range("indices", call.conventions.indices, 0, len(call.logits) - 1)
    histories = {
        "prompt_tokens": call.context.prompt_tokens,
        "output_tokens": call.context.output_tokens,
        "draft tokens": call.drafts.tokens,
    }
    for name, tokens in histories.items():
        if tokens is not None:
            check_range(f"flattened {name}", tokens.flatten(), -1, call.vocab - 1)


def _check_parameter(name: str, rule: Rule, values: Tensor) -> None:
    is_good = (values >= rule.low) & (values <= rule.high) & values.isfinite()
    if rule.positive:
        is_good &= values != 0
    bad = (~is_good).nonzero()
    if len(bad):
        request = int(bad[0])
        raise ValueError(f"{name}[{request}] must lie between {rule.low} and {rule.high}, got {values[request].item()}")
