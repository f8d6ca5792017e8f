"""Decides whether Hopper's kernel for latent KV serves a `Problem`, and launches it."""

from ..._runtime import driver
from ..._runtime.card import Card
from ..._runtime.driver import stride, view
from ..call import Problem
from ..kernels.specs import LATENT_DIMS
from . import hopper, splits, tuning


def serves(problem: Problem, card: Card) -> bool:
    p = problem
    return (
        card.arch == 90
        and (p.q.shape[3], p.v.shape[3]) == LATENT_DIMS
        and p.k.shape[2] == 1
        and p.values_in_keys
        and hopper.is_plain(p)
        and not (p.softcap or p.sinks is not None or p.carry is not None)
        and hopper.can_gather(p.q, p.k, p.fresh_k)
        and hopper.is_available()
    )


def attend(problem: Problem, card: Card) -> None:
    from ..kernels.latent.kernel import attend as kernel

    p, (_, tokens, heads, _), (pages, page_size, _, _) = problem, problem.q.shape, problem.k.shape
    tiles = tuning.attention_tiles(card, hopper.ROWS, tuning.Heads(*LATENT_DIMS, 2, False, False, True))
    parts = splits.prepare(p, card, tiles, latent=True)
    driver.launch(
        kernel, parts.slots * parts.per_slot, p.q.device,
        view(p.q), view(p.out), view(p.k), None if p.fresh_k is None else view(p.fresh_k),
        p.lse, parts.out, parts.lse, parts.per_slot, parts.plan, p.batch, tokens, p.capacity,
        p.cu_seqlens_q, p.cu_seqlens_k, p.kv_starts, p.kv_lens, p.page_table, stride(p.page_table, 0),
        pages, p.left, p.right, p.scale, heads, 0 if p.page_table is None else max(page_size, 1), p.clear_padding,
        p.batch_invariant, num_warps=8, enable_fp_fusion=not p.batch_invariant, **parts.options,
    )  # fmt: skip
    splits.finish(p, parts, True)
