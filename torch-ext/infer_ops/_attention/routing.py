"""Chooses the kernel for a call: the first in `KERNELS` that lists all of the call's features, and fits it."""

import math
from collections.abc import Callable
from typing import NamedTuple

from .._runtime import driver
from .._runtime.card import Card
from .call import AttentionCall, Scoring, optional_fields
from .launch import expand, hopper, int4, latent, portable, splits

SHORT_ROWS = 32  # a sequence is short if its queries times the heads in a group are at most this


class AttentionKernel(NamedTuple):
    name: str
    features: frozenset[str]  # the optional fields that it honours, as `AttentionCall.features` names them
    fits: Callable[[AttentionCall, Card], bool]  # whether it can take, and suits, these shapes and dtypes on this card
    launch: Callable[[AttentionCall, Card], None]


def attend(call: AttentionCall) -> None:
    driver.mark_written(call.outputs.out)
    if call.queries.batch == 0:
        _clear(call)
        return
    card = driver.card(call.queries.q.device)
    choose(call, card).launch(call, card)


def choose(call: AttentionCall, card: Card) -> AttentionKernel:
    features = call.features
    for kernel in KERNELS:
        if features <= kernel.features and kernel.fits(call, card):
            return kernel
    unlisted = ", ".join(sorted(features - PORTABLE.features))
    raise NotImplementedError(f"no attention kernel that suits this call and this GPU supports {unlisted}")


def _clear(call: AttentionCall) -> None:
    """Without sequences, every row is padding."""
    outputs = call.outputs
    if outputs.clear_padding:
        outputs.out.detach().zero_()
        if outputs.lse is not None:
            outputs.lse.detach().fill_(-math.inf)


def _launch_on_hopper(call: AttentionCall, card: Card) -> None:
    """In a packed batch, short sequences go to the portable kernel. Here each would take a whole tile for each head."""
    queries = call.queries
    short_queries = max(SHORT_ROWS // call.group, 1)
    shortest = 0
    if call.tuning.longest_queries:
        shortest = queries.tokens - (queries.batch - 1) * call.tuning.longest_queries
    if not queries.is_packed or not splits.can_plan(call) or shortest > short_queries:
        hopper.attend(call, card)
        return
    hopper.attend(call, card, least_queries=short_queries + 1)
    portable.attend(call, card, most_queries=short_queries)


_SHARED_FEATURES = frozenset(
    {
        "queries.cu_seqlens",
        "kv.cu_seqlens",
        "kv.starts",
        "kv.lengths",
        "kv.page_table",
        "kv.fresh_k",
        "kv.fresh_v",
        "visibility.left",
        "visibility.right",
        "outputs.own_out",
        "outputs.lse",
        "outputs.clear_padding",
        "tuning.batch_invariant",
        "tuning.even_lengths",
        "tuning.expand_bytes",
        "tuning.longest_queries",
        "tuning.num_splits",
        "tuning.scratch_bytes",
    }
)
_PREFILL_FEATURES = _SHARED_FEATURES | {
    "visibility.key_ranges",
    "scoring.softcap",
    "scoring.sinks",
    "scoring.alibi_slopes",
    "outputs.carry",
    "outputs.carry_lse",
}
_HOPPER_FEATURES = _PREFILL_FEATURES | {
    "visibility.tree_mask",
    "visibility.mask",
    "visibility.mask_starts",
    "visibility.mask_offsets",
    "visibility.mask_bits",
    "visibility.mask_cached",
}

# The portable kernel lists all that Hopper's does, since it takes over some of that one's sequences. It is handed the
# whole of `Scoring`, so it lists a new option on scores without an edit here.
_PORTABLE_FEATURES = _HOPPER_FEATURES.union(
    [name for name, _, _ in optional_fields("scoring", Scoring)],
    {
        "kv.k_factor",
        "kv.v_factor",
        "kv.k_scale",
        "kv.v_scale",
        "visibility.skip_cached",
        "visibility.skip_fresh",
        "visibility.boundaries",
    },
)

_INT4_FEATURES = frozenset(
    {
        "kv.sealed",
        "kv.open_table",
        "kv.lengths",
        "kv.page_table",
        "visibility.left",
        "visibility.right",
        "visibility.key_ranges",
        "scoring.softcap",
        "scoring.sinks",
        "outputs.own_out",
        "outputs.lse",
        "outputs.carry",
        "outputs.carry_lse",
        "tuning.even_lengths",
        "tuning.expand_bytes",
        "tuning.num_splits",
        "tuning.scratch_bytes",
    }
)
_EXPAND_FEATURES = (_PREFILL_FEATURES - {"tuning.batch_invariant"}) | {
    "kv.sealed",
    "kv.open_table",
    "kv.k_factor",
    "kv.v_factor",
    "kv.k_scale",
    "kv.v_scale",
    "visibility.mask",
}

INT4 = AttentionKernel("int4", _INT4_FEATURES, int4.fits, int4.attend)
EXPAND = AttentionKernel("expand", _EXPAND_FEATURES, expand.fits, lambda call, card: expand.attend(call, card, attend))
LATENT = AttentionKernel("latent", _SHARED_FEATURES, latent.fits, latent.attend)
HOPPER = AttentionKernel("hopper", _HOPPER_FEATURES, hopper.fits, _launch_on_hopper)
PORTABLE = AttentionKernel("portable", _PORTABLE_FEATURES, lambda call, card: True, portable.attend)
KERNELS = (LATENT, HOPPER, INT4, EXPAND, PORTABLE)
