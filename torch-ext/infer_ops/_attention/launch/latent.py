"""Decides whether Hopper's kernel for latent KV fits a call, and launches it."""

from ..._kv import pages
from ..._runtime import driver
from ..._runtime.card import Card
from ..._runtime.driver import optional_view, view
from ..call import AttentionCall
from ..kernels.specs import LATENT_QK_DIM, LATENT_V_DIM
from . import arguments, hopper, splits, tuning

HEADS = tuning.Heads(LATENT_QK_DIM, LATENT_V_DIM, itemsize=2, fp8=False, masked=False, v_in_k=True)


def fits(call: AttentionCall, card: Card) -> bool:
    kv = call.kv
    return (
        card.arch == 90
        and call.queries.dim == LATENT_QK_DIM
        and kv.v_dim == LATENT_V_DIM
        and kv.heads == 1
        and kv.values_in_keys
        and hopper.is_16_bit(call)
        and hopper.can_gather(call.queries.q, kv.k, kv.fresh_k)
        and hopper.is_available()
    )


def attend(call: AttentionCall, card: Card) -> None:
    from ..kernels.latent.kernel import attend as kernel

    q = call.queries.q
    kv = call.kv
    tiles = tuning.attention_tiles(card, hopper.ROWS, HEADS)
    split = splits.prepare(call, card, tiles, latent=True)
    driver.launch(
        kernel,
        split.slots * split.per_slot,
        q.device,
        q=view(q),
        out=view(call.outputs.out),
        k=view(kv.k),
        fresh=optional_view(kv.fresh_k),
        lse=call.outputs.lse,
        **split.arguments(card),
        **arguments.lengths(call),
        **arguments.pages(call),
        left=call.visibility.left,
        right=call.visibility.right,
        scale=call.scoring.scale,
        HEADS=call.queries.heads,
        PAGE_SIZE=pages.page_size(kv.k, kv.page_table),
        CLEAR_PADDING=call.outputs.clear_padding,
        INVARIANT=call.tuning.batch_invariant,
        num_warps=4,
        maxnreg=168,
        enable_fp_fusion=not call.tuning.batch_invariant,
    )
    splits.finish(call, split, card.dependent_launch)
