"""Sampling workloads. Logits stay in L2 where they fit, as they do after the LM head."""

import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from .timing import OURS, Call, Workload

VOCAB, TEMPERATURE, DRAFTS = 151_936, 0.7, 5
BATCHES = 1, 32, 256
SEED = {"seed": 1, "offset": 0}  # FlashInfer adds the row to it; we get a seed for each row


def make_logits(*shape: int, spread: float = 3.0) -> Tensor:
    return torch.randn(*shape, VOCAB, device="cuda") * spread


def check_draws(result: Any, logits: Tensor, top_k: Any = 0, top_p: Any = 1.0) -> None:
    """Each token passes the filters, and together the tokens are about as likely as draws are."""
    tokens = (result if isinstance(result, Tensor) else result[0]).long()[:, None]
    scaled = logits.float() / TEMPERATURE
    own, ranked = scaled.gather(1, tokens), scaled.sort(descending=True).values
    k, p = (torch.as_tensor(x, device="cuda").expand(len(logits))[:, None] for x in (top_k, top_p))
    floor = ranked.gather(1, (k - 1) % VOCAB)
    before = (scaled.masked_fill(scaled < floor, -torch.inf).softmax(1) * (scaled > own)).sum(1, keepdim=True)
    assert (own >= floor).all() and (before < p + 0.01).all(), "a token is outside the filters"
    assert len(logits) < 32 or 0.15 < (before / p).mean() < 0.7, "the tokens do not rank as draws would"


def flashinfer_draw(logits: Tensor, top_k: Any = None, top_p: Any = None) -> Call:
    """Its functions take no temperature, so applying that is a pass of its own."""
    from flashinfer import sampling

    if top_k is not None:
        return lambda: sampling.top_k_top_p_sampling_from_logits(logits / TEMPERATURE, top_k, top_p, **SEED)
    if top_p is not None:
        return lambda: sampling.top_p_sampling_from_probs(sampling.softmax(logits, TEMPERATURE), top_p, **SEED)
    return lambda: sampling.sampling_from_logits(logits / TEMPERATURE, **SEED)


def draw(ops: Any, name: str, logits: Tensor, extra: dict[str, Any] | None = None, **filters: Any) -> Workload:
    """`extra` holds options that only we get."""
    options = {"temperature": TEMPERATURE, "seed": torch.arange(len(logits), device="cuda"), **filters, **(extra or {})}
    contenders: dict[str, Callable[[], Call]] = {
        OURS: lambda: lambda: ops.sample(logits, **options),
        "FlashInfer": lambda: flashinfer_draw(logits, **filters),
    }
    check = functools.partial(check_draws, logits=logits, **filters)
    return Workload(f"{name}, batch {len(logits)}", contenders, check, nbytes=logits.nbytes, cold=False)


def greedy(ops: Any, logits: Tensor) -> Workload:
    def check(tokens: Tensor) -> None:
        assert torch.equal(logits.gather(1, tokens[:, None])[:, 0], logits.amax(1)), "a token is not the best"

    contenders = {OURS: lambda: lambda: ops.sample(logits, 0.0), "torch.argmax": lambda: lambda: logits.argmax(1)}
    return Workload(f"greedy, batch {len(logits)}", contenders, check, nbytes=logits.nbytes, cold=False)


def verify(ops: Any, name: str, batch: int, **filters: Any) -> Workload:
    target = make_logits(batch, DRAFTS + 1)
    draft = target[:, :DRAFTS] + make_logits(batch, DRAFTS, spread=0.3)
    drafts = ops.sample(draft.flatten(0, 1), TEMPERATURE, **filters).view(batch, DRAFTS).int()

    seeds = torch.arange(batch, device="cuda")

    def check(tokens: Tensor) -> None:
        last = (tokens >= 0).sum(1) - 1
        assert ((tokens[:, :DRAFTS] == drafts) | (torch.arange(DRAFTS, device="cuda") >= last[:, None])).all()
        assert batch < 32 or 1 < last.float().mean() < DRAFTS - 0.2, "too many or too few drafts are accepted"
        check_draws(tokens[:, 0], target[:, 0], **filters)

    def flashinfer() -> Call:
        from flashinfer import sampling

        def probabilities(logits: Tensor) -> Tensor:
            rows = sampling.softmax(logits.flatten(0, 1), TEMPERATURE)
            if filters:
                rows = sampling.top_p_renorm_probs(
                    sampling.top_k_renorm_probs(rows, filters["top_k"]), filters["top_p"]
                )
            return rows.view(logits.shape)

        chain = sampling.chain_speculative_sampling
        return lambda: chain(probabilities(draft), drafts, probabilities(target), **SEED)[0]

    def ours() -> Tensor:
        return ops.verify(target, draft, drafts, TEMPERATURE, **filters, seed=seeds)[1]

    contenders = {OURS: lambda: ours, "FlashInfer": flashinfer}
    return Workload(f"{name}, batch {batch}", contenders, check, nbytes=target.nbytes + draft.nbytes, cold=False)


def sampling(ops: Any) -> Iterator[Workload]:
    """Sampling from 151,936 fp32 logits, and verifying five drafts"""
    for batch in BATCHES:
        yield greedy(ops, make_logits(batch))
    for name, filters in (
        ("plain draw", {}),
        ("top-k 50, top-p 0.9", {"top_k": 50, "top_p": 0.9}),
        ("top-p 0.9", {"top_p": 0.9}),
    ):
        for batch in BATCHES:
            yield draw(ops, name, make_logits(batch), None, **filters)
    for batch in BATCHES:
        yield verify(ops, "verify", batch)


def sampling_variants(ops: Any) -> Iterator[Workload]:
    """Sampling on less convenient input. Top-k is 50 and top-p 0.9 unless a row says otherwise"""
    both: dict[str, Any] = {"top_k": 50, "top_p": 0.9}
    for batch in BATCHES:
        logits, flat, row = make_logits(batch), make_logits(batch, spread=0.05), torch.arange(batch, device="cuda")
        yield draw(ops, "bf16", logits.bfloat16(), **both)
        own = {"temperature": torch.full_like(row, TEMPERATURE, dtype=torch.float32), "offset": row}
        yield draw(ops, "options for each row", logits, own, top_k=(20 + row % 81).int(), top_p=0.8 + row % 20 / 100)
        yield draw(ops, "unseeded", logits, {"seed": None}, **both)
        yield draw(ops, "5 best logprobs", logits, {"return_details": True, "top_n": 5}, **both)
        # The penalty is too slight to move the filters, so that the same check holds.
        history = {"output_tokens": torch.randint(VOCAB, (batch, 2048), device="cuda"), "presence_penalty": 1e-6}
        allowed = torch.full((batch, VOCAB // 32), -1, dtype=torch.int32, device="cuda")
        yield draw(ops, "penalty and mask", logits, history | {"allowed_tokens": allowed}, **both)
        yield draw(ops, "nearly flat", flat, **both)
        yield draw(ops, "nearly flat, top-p alone", flat, top_p=0.9)
        yield draw(ops, "nearly flat, top-p 0.3 alone", flat, top_p=0.3)
        yield draw(ops, "nearly flat, top-k 20,000", flat, top_k=20_000, top_p=0.9)
        yield verify(ops, "verify", batch, **both)
