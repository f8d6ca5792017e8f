"""Checks of values that live on the device. They sync, so they run only under INFER_OPS_DEBUG=1."""

from .._runtime.debug import check_range
from .call import RANGES, Sampling


def check_sampling(call: Sampling) -> None:
    for (name, (low, high)), values in zip(RANGES.items(), call.tensors, strict=True):
        if values is not None:
            good = (values >= low) & (values <= high) & values.isfinite()
            bad = (~good | ((values == 0) & (name == "repetition_penalty"))).nonzero()
            if len(bad):
                raise ValueError(
                    f"{name}[{int(bad[0])}] must lie between {low} and {high}, got {values[bad[0]].item()}"
                )
    if call.indices is not None:
        check_range("indices", call.indices, 0, len(call.logits) - 1)
    histories = {"prompt_tokens": call.prompt_tokens, "output_tokens": call.output_tokens, "draft tokens": call.drafts}
    for name, tokens in histories.items():
        if tokens is not None:
            check_range(f"flattened {name}", tokens.flatten(), -1, call.logits.shape[2] - 1)
