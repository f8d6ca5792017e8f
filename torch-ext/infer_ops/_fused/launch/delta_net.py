"""Launches Gated DeltaNet."""

from torch import Tensor, float32

from ..._runtime import driver
from ..._runtime.sizes import ceil_div, power_of_two
from ..call import DeltaNetCall
from ..kernels.specs import DeltaNetShape, Heads, Pool
from . import elementwise, tuning


def delta_net(call: DeltaNetCall) -> None:
    from ..kernels.delta_net import advance, finish

    tokens, k_heads, group, v_dim = call.v.shape
    k_dim = call.q.shape[3]
    heads = k_heads * group
    rows = call.state_slots.shape[0]
    device = call.q.device
    card = driver.card(device)
    taps = call.conv_weight.shape[1]
    history = call.conv_cache.shape[2]
    driver.mark_written(call.conv_cache, call.state_cache)
    shared = {
        "q": _heads(call.q),
        "k": _heads(call.k),
        "v": _heads(call.v),
        "conv_cache": _pool(call.conv_cache[:, None]),
        "state_slots": call.state_slots,
        "next_slots": call.next_slots,
        "cu_seqlens": call.cu_seqlens,
        "mixed": driver.scratch(call.q, (tokens, heads, v_dim), float32),
        "length": tokens // max(rows, 1),
        "tokens": tokens,
        "slot_count": call.state_cache.shape[0],
        "SHAPE": DeltaNetShape(k_heads, group, k_dim, v_dim, taps, history, call.activation, call.gate_activation),
        **driver.chained(card),
    }

    block, warps = tuning.state_tiles(card, rows * heads, k_dim, v_dim)
    driver.launch(
        advance,
        rows * heads * ceil_div(v_dim, block),
        device,
        a=_heads(call.a),
        b=_heads(call.b),
        conv_weight=call.conv_weight,
        conv_bias=call.conv_bias,
        a_log=call.a_log,
        dt_bias=call.dt_bias,
        state_cache=_pool(call.state_cache),
        prefetching_programs=_prefetching_programs(call.state_cache, block),
        ONE_TOKEN=tokens == rows and call.cu_seqlens is None,
        BLOCK=block,
        num_warps=warps,
        **shared,
    )
    head_block = min(power_of_two(heads), max(elementwise.BLOCK_ELEMENTS // 2 // power_of_two(v_dim), 1))
    driver.launch(
        finish,
        tokens * ceil_div(heads, head_block) + rows * (2 * k_heads + heads),
        device,
        z=_heads(call.z),
        out=call.out,
        norm_weight=call.norm_weight,
        eps=call.eps,
        rows=rows,
        HEAD_BLOCK=head_block,
        num_warps=4,
        **shared,
    )


def _heads(x: Tensor) -> Heads:
    token = x.stride(0) if x.shape[0] > 1 else 0
    return Heads(x, token, driver.stride(x, 1), driver.stride(x, 2))


def _pool(x: Tensor) -> Pool:
    return Pool(x, *(driver.stride(x, dim) for dim in range(4)))


def _prefetching_programs(state_cache: Tensor, block: int) -> int:
    """The programs of a head each fetch an equal run of its state, which must be dense and aligned for that."""
    _, _, k_dim, v_dim = state_cache.shape
    slot_stride, head_stride, *inner_strides = state_cache.stride()
    itemsize = state_cache.element_size()
    program_bytes = k_dim * block * itemsize
    offsets = state_cache.data_ptr(), slot_stride * itemsize, head_stride * itemsize, program_bytes
    if inner_strides != [v_dim, 1] or v_dim % block or any(offset % 16 for offset in offsets):
        return 0
    return tuning.PREFETCH_BYTES // program_bytes
