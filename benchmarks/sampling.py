"""Sampling workloads. Logits stay in L2 where they fit, as they do after the LM head."""

import functools
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from .timing import OURS, Call, Workload

VOCAB = 151_936
TEMPERATURE = 0.7
DRAFTS = 5
BATCHES = 1, 32, 256
TOP_K_AND_P: dict[str, Any] = {"top_k": 50, "top_p": 0.9}
FLASHINFER_SEED = {"seed": 1, "offset": 0}  # FlashInfer adds the row to it; we get a seed for each row
ROWS_FOR_STATISTICS = 32  # in a smaller batch, a mean says too little to be checked


def make_logits(*shape: int, spread: float = 3.0) -> Tensor:
    return torch.randn(*shape, VOCAB, device="cuda") * spread


def check_draws(result: Any, logits: Tensor, top_k: Any = 0, top_p: Any = 1.0) -> None:
    """Each token passes the filters, and together the tokens are about as likely as draws are."""
    tokens = result if isinstance(result, Tensor) else result.tokens
    top_k = torch.as_tensor(top_k, device="cuda").expand(len(logits))[:, None]
    top_p = torch.as_tensor(top_p, device="cuda").expand(len(logits))[:, None]
    scaled = logits.float() / TEMPERATURE
    drawn = scaled.gather(1, tokens.long()[:, None])
    last_rank = (top_k - 1) % VOCAB  # a top-k of 0 keeps all
    kth_largest = scaled.sort(descending=True).values.gather(1, last_rank)
    probabilities = scaled.masked_fill(scaled < kth_largest, -torch.inf).softmax(1)
    mass_above = probabilities.where(scaled > drawn, 0).sum(1, keepdim=True)
    assert (drawn >= kth_largest).all(), "a token is outside the top-k"
    assert (mass_above < top_p + 0.01).all(), "a token is outside the top-p"
    if len(logits) >= ROWS_FOR_STATISTICS:
        assert 0.15 < (mass_above / top_p).mean() < 0.7, "the tokens do not rank as draws would"


def flashinfer_draw(logits: Tensor, top_k: Any = None, top_p: Any = None) -> Call:
    """Its functions take no temperature, so applying that is a pass of its own."""
    from flashinfer import sampling

    seed = FLASHINFER_SEED
    if top_k is not None:
        return lambda: sampling.top_k_top_p_sampling_from_logits(logits / TEMPERATURE, top_k, top_p, **seed)
    if top_p is not None:
        return lambda: sampling.top_p_sampling_from_probs(sampling.softmax(logits, TEMPERATURE), top_p, **seed)
    return lambda: sampling.sampling_from_logits(logits / TEMPERATURE, **seed)


def draw(name: str, logits: Tensor, only_ours: dict[str, Any] | None = None, **filters: Any) -> Workload:
    """`only_ours` holds options that FlashInfer does not get."""
    options = {"temperature": TEMPERATURE, "seed": torch.arange(len(logits), device="cuda"), **filters}
    options.update(only_ours or {})

    def ours(ops: Any) -> Call:
        return lambda: ops.sample(logits, **options)

    return Workload(
        name=f"{name}, batch {len(logits)}",
        ours={OURS: ours},
        peers={"FlashInfer": functools.partial(flashinfer_draw, logits, **filters)},
        check=functools.partial(check_draws, logits=logits, **filters),
        nbytes=logits.nbytes,
        cold=False,
    )


def greedy(logits: Tensor) -> Workload:
    def ours(ops: Any) -> Call:
        return lambda: ops.sample(logits, 0.0)

    def argmax() -> Call:
        return lambda: logits.argmax(1)

    def check(tokens: Tensor) -> None:
        assert torch.equal(logits.gather(1, tokens[:, None])[:, 0], logits.amax(1)), "a token is not the best"

    name = f"greedy, batch {len(logits)}"
    return Workload(name, {OURS: ours}, {"torch.argmax": argmax}, check, nbytes=logits.nbytes, cold=False)


def flashinfer_verify(target: Tensor, draft: Tensor, draft_tokens: Tensor, filters: dict[str, Any]) -> Call:
    from flashinfer import sampling

    def probabilities(logits: Tensor) -> Tensor:
        rows = sampling.softmax(logits.flatten(0, 1), TEMPERATURE)
        if filters:
            rows = sampling.top_k_renorm_probs(rows, filters["top_k"])
            rows = sampling.top_p_renorm_probs(rows, filters["top_p"])
        return rows.view(logits.shape)

    chain = sampling.chain_speculative_sampling
    return lambda: chain(probabilities(draft), draft_tokens, probabilities(target), **FLASHINFER_SEED)[0]


def verify(ops: Any, batch: int, **filters: Any) -> Workload:
    target = make_logits(batch, DRAFTS + 1)
    draft = target[:, :DRAFTS] + make_logits(batch, DRAFTS, spread=0.3)
    draft_tokens = ops.sample(draft.flatten(0, 1), TEMPERATURE, **filters).view(batch, DRAFTS).int()
    seeds = torch.arange(batch, device="cuda")

    def ours(ops: Any) -> Call:
        return lambda: ops.verify(target, draft, draft_tokens, TEMPERATURE, **filters, seed=seeds)[1]

    def check(tokens: Tensor) -> None:
        """A row has its accepted drafts, then one token from the target, then -1."""
        accepted = (tokens >= 0).sum(1) - 1
        is_accepted = torch.arange(DRAFTS, device="cuda") < accepted[:, None]
        assert torch.equal(tokens[:, :DRAFTS][is_accepted].int(), draft_tokens[is_accepted]), "a draft was changed"
        if batch >= ROWS_FOR_STATISTICS:
            assert 1 < accepted.float().mean() < DRAFTS - 0.2, "too many or too few drafts are accepted"
        check_draws(tokens[:, 0], target[:, 0], **filters)

    return Workload(
        name=f"verify, batch {batch}",
        ours={OURS: ours},
        peers={"FlashInfer": functools.partial(flashinfer_verify, target, draft, draft_tokens, filters)},
        check=check,
        nbytes=target.nbytes + draft.nbytes,
        cold=False,
    )


def sampling(ops: Any) -> Iterator[Workload]:
    """Sampling from 151,936 fp32 logits, and verifying five drafts"""
    for batch in BATCHES:
        yield greedy(make_logits(batch))
    for batch in BATCHES:
        yield draw("plain draw", make_logits(batch))
    for batch in BATCHES:
        yield draw("top-k 50, top-p 0.9", make_logits(batch), **TOP_K_AND_P)
    for batch in BATCHES:
        yield draw("top-p 0.9", make_logits(batch), top_p=0.9)
    for batch in BATCHES:
        yield verify(ops, batch)


def sampling_variants(ops: Any) -> Iterator[Workload]:
    """Sampling on less convenient input. Top-k is 50 and top-p 0.9 unless a row says otherwise"""
    for batch in BATCHES:
        logits = make_logits(batch)
        flat = make_logits(batch, spread=0.05)
        yield draw("bf16", logits.bfloat16(), **TOP_K_AND_P)

        row = torch.arange(batch, device="cuda")
        by_row = {"temperature": torch.full_like(row, TEMPERATURE, dtype=torch.float32), "offset": row}
        yield draw("options for each row", logits, by_row, top_k=(20 + row % 81).int(), top_p=0.8 + row % 20 / 100)
        yield draw("unseeded", logits, {"seed": None}, **TOP_K_AND_P)
        yield draw("5 best logprobs", logits, {"return_details": True, "top_n": 5}, **TOP_K_AND_P)

        penalty_and_mask = {
            "output_tokens": torch.randint(VOCAB, (batch, 2048), device="cuda"),
            "presence_penalty": 1e-6,  # too slight to move the filters, so that the same check holds
            "allowed_tokens": torch.full((batch, VOCAB // 32), -1, dtype=torch.int32, device="cuda"),
        }
        yield draw("penalty and mask", logits, penalty_and_mask, **TOP_K_AND_P)

        yield draw("nearly flat", flat, **TOP_K_AND_P)
        yield draw("nearly flat, top-p alone", flat, top_p=0.9)
        yield draw("nearly flat, top-p 0.3 alone", flat, top_p=0.3)
        yield draw("nearly flat, top-k 20,000", flat, top_k=20_000, top_p=0.9)
        yield verify(ops, batch, **TOP_K_AND_P)
