"""Many requests of uneven lengths, through `hf.generate_many` and transformers' continuous batching."""

import random
from typing import Any, NamedTuple

import torch

from .. import shapes
from ..report import markdown
from . import calls
from .calls import show
from .peers import Attempts, Peers, cell

REQUESTS = 256
SHORTEST = 100
LONGEST = 1024
TEMPERATURE = 0.6
WARM_UP_TOKENS = 8
PATIENCE = 120  # seconds to wait for the peer's next result


class Requests(NamedTuple):
    prompts: list[list[int]]
    limits: list[int]


def many(ops: Any, peers: Peers) -> str:
    """Many requests, with Qwen3-0.6B's shape"""
    model = shapes.build(shapes.QWEN3_SMALL)
    requests = _requests(model)
    lines = [show("Loop", "Seconds", "New tokens a second")]

    def add_line(name: str, seconds: float) -> None:
        lines.append(show(name, cell(seconds), cell(sum(requests.limits) / seconds, ",.0f")))

    add_line("`hf.generate_many`, first call, compiling included", _ours(ops, model, requests))
    add_line("`hf.generate_many`", _ours(ops, model, requests))
    ops.hf.release(model)
    torch.cuda.empty_cache()  # the peer sizes its cache by the memory that is free

    attempts = Attempts(peers)
    theirs = attempts.measure("`generate_batch`", Peers.ALL, lambda: _theirs(model, requests))
    if theirs is not None:
        add_line("transformers' `generate_batch`", theirs)
    note = (
        f"{REQUESTS} prompts of {SHORTEST} to {LONGEST:,} tokens, each with its own limit of {SHORTEST} to {LONGEST:,} "
        f"new tokens, at temperature {TEMPERATURE} and with no EOS. The times include the prefill.\n"
        "`generate_batch` takes one limit for all, so the requests go to the manager behind it, once that is warm.\n"
    )
    return f"{markdown(lines)}\n{note}{attempts.notes()}"


def _requests(model: Any) -> Requests:
    draw = random.Random(0)
    tokens = range(model.config.vocab_size)
    prompts = [draw.choices(tokens, k=draw.randint(SHORTEST, LONGEST)) for _ in range(REQUESTS)]
    return Requests(prompts, [draw.randint(SHORTEST, LONGEST) for _ in prompts])


def _ours(ops: Any, model: Any, requests: Requests) -> float:
    start = calls.now_when_idle(model)
    completions = ops.hf.generate_many(
        model, requests.prompts, max_new_tokens=requests.limits, temperature=TEMPERATURE, progress=False
    )
    seconds = (calls.now_when_idle(model) - start) / 1000
    assert [len(each.tokens) for each in completions] == requests.limits, "a request missed its limit"
    for index in 0, len(completions) // 2, -1:
        _check_logprobs(model, requests.prompts[index], completions[index])
    return seconds


def _check_logprobs(model: Any, prompt: list[int], completion: Any) -> None:
    count = len(completion.tokens)
    sequence = torch.tensor(prompt + completion.tokens, device=model.device)
    logits = calls.plain_logits(model, sequence, count)
    expected = logits.log_softmax(1).gather(1, sequence[-count:, None])[:, 0]
    error = float(((expected.new_tensor(completion.logprobs) - expected).abs() / logits.std(1)).mean())
    assert error < 0.2, f"the logprobs are off by {error:.2f} standard deviations; unrelated ones are off by about 1"


def _theirs(model: Any, requests: Requests) -> float:
    from transformers import GenerationConfig
    from transformers.generation.continuous_batching.utils import WorkloadHints

    config = GenerationConfig(do_sample=True, temperature=TEMPERATURE, top_k=0, eos_token_id=-1, max_new_tokens=LONGEST)
    # Reversed, since the peer would re-use the prefixes of equal prompts.
    warm_up = Requests([prompt[::-1] for prompt in requests.prompts], [WARM_UP_TOKENS] * REQUESTS)
    hints = WorkloadHints(max_prompt_length=LONGEST, max_generated_length=LONGEST, num_requests=REQUESTS)
    with model.continuous_batching_context_manager(config, timeout=5, workload_hints=hints) as manager:
        _serve(manager, warm_up)
        start = calls.now()
        _serve(manager, requests)
        return (calls.now() - start) / 1000


def _serve(manager: Any, requests: Requests) -> None:
    limits = {}
    for prompt, limit in zip(*requests, strict=True):
        limits[manager.add_request(prompt, max_new_tokens=limit)] = limit
    while limits:
        result = manager.get_result(timeout=PATIENCE)
        assert result is not None, f"no result came in {PATIENCE} s"
        assert result.error is None, result.error
        assert len(result.generated_tokens) == limits.pop(result.request_id), "a request missed its limit"
