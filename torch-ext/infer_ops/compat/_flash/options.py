"""Reads the options of every form of flash-attn's functions into one record."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from torch import Tensor

from ..._attention.launch.tuning import MAX_SPLITS
from ..._runtime import checks as check
from .._refusals import unsupported

Window = Sequence[int] | Tensor | None

# These size or schedule the originals' kernels, and change no result.
HINTS = frozenset("fa_version max_seqlen_k max_seqlen_q pack_gqa scheduler_metadata sm_margin ver".split())
UNSUPPORTED = {
    **dict.fromkeys(["score_mod", "aux_tensors", "aux_tensor_leading_dims"], "a custom term in the logits"),
    **dict.fromkeys(["rel_bias", "rel_bias_prep_cache", "rel_bias_presheared"], "a relative bias"),
    **dict.fromkeys(["mask_mod", "block_sparse_tensors", "dynamic_causal"], "a custom mask"),
    **dict.fromkeys(["gather_kv_indices", "gather_kv_valid_length"], "a choice of keys for each query"),
    **dict.fromkeys(["sfq", "sfk", "sfv"], "block scales"),
    "cp_tot_seqused_k": "context parallelism",
    "only_qv": "logits from the values alone",
    "output_scale": "an fp8 result",
}


class Options(NamedTuple):
    """Only tensors and plain values, so that a call which takes them one by one can be replayed."""

    scale: float | None
    left: int  # negative for all keys, as is `right`
    right: int
    softcap: float | None
    chunk: int
    num_splits: int
    return_lse: bool
    alibi_slopes: Tensor | None
    s_aux: Tensor | None
    sinks: Tensor | None
    qv: Tensor | None
    scale_counts_qv: bool  # whether the default scale counts its channels too. vLLM's does not
    q_descale: Tensor | None
    k_descale: Tensor | None
    v_descale: Tensor | None
    out: Tensor | None


def read(
    softmax_scale: float | None,
    causal: bool,
    window_size: Window,
    softcap: float | None,
    *,
    dropout_p: float = 0.0,
    attention_chunk: int | None = 0,
    num_splits: int = 0,
    return_attn_probs: bool = False,
    return_softmax_lse: bool = False,
    alibi_slopes: Tensor | None = None,
    s_aux: Tensor | None = None,
    sinks: Tensor | None = None,
    qv: Tensor | None = None,
    q_v: Tensor | None = None,
    q_descale: Tensor | None = None,
    k_descale: Tensor | None = None,
    v_descale: Tensor | None = None,
    out: Tensor | None = None,
    cp_world_size: int = 1,
    cp_rank: int = 0,
    **others: Any,
) -> Options:
    """`num_splits` is 1 to keep the keys whole. Any other is only a bound in the originals, and is left to us."""
    for name, value in others.items():
        if name in UNSUPPORTED:
            unsupported(UNSUPPORTED[name], **{name: value})
        elif name not in HINTS:
            raise TypeError(f"unexpected keyword argument {name!r}")
    if check.number("dropout_p", dropout_p) != 0:
        raise NotImplementedError(f"dropout_p must be 0, since infer-ops is for inference; got {dropout_p}")
    if check.integer("cp_world_size", cp_world_size) != 1 or check.integer("cp_rank", cp_rank) != 0:
        raise NotImplementedError("cp_world_size and cp_rank (context parallelism) are not supported; leave 1 and 0")
    left, right = _window_sides(window_size)
    if check.flag("causal", causal):
        right = 0
    wants_probs = check.flag("return_attn_probs", return_attn_probs)
    wants_lse = check.flag("return_softmax_lse", return_softmax_lse)
    keeps_whole = check.integer("num_splits", num_splits, minimum=0) == 1
    return Options(
        scale=softmax_scale,
        left=left,
        right=right,
        softcap=softcap,
        chunk=0 if attention_chunk is None else check.integer("attention_chunk", attention_chunk, 0, 2**30),
        num_splits=1 if keeps_whole else 0,
        return_lse=wants_probs or wants_lse,
        alibi_slopes=alibi_slopes,
        s_aux=s_aux,
        sinks=sinks,
        qv=either("qv", qv, "q_v", q_v),
        scale_counts_qv=q_v is None,
        q_descale=q_descale,
        k_descale=k_descale,
        v_descale=v_descale,
        out=out,
    )


def with_splits(options: Options, num_splits: int) -> Options:
    """flash-attn 2 takes the number exactly."""
    return options._replace(num_splits=min(check.integer("num_splits", num_splits, minimum=0), MAX_SPLITS))


def either(name: str, value: Tensor | None, other_name: str, other: Tensor | None) -> Tensor | None:
    """Of two names for one argument."""
    if value is not None and other is not None:
        raise ValueError(f"pass {name} or {other_name}, not both")
    return other if value is None else value


def _window_sides(window_size: Any) -> tuple[int, int]:
    if window_size is None:
        return -1, -1
    if isinstance(window_size, Tensor):
        window_size = window_size.tolist()
    if not isinstance(window_size, (tuple, list)) or len(window_size) != 2:
        raise TypeError(f"window_size must be a pair (left, right), got {window_size!r}")
    left, right = (side.tolist() if isinstance(side, Tensor) else side for side in window_size)
    return check.integer("window_size", left), check.integer("window_size", right)
