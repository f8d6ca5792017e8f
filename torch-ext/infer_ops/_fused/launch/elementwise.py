"""Launches the norm, the activation and the rotary embedding."""

from typing import Any

from torch import Tensor

from ..._kv.formats.fp8 import FP8_FORMATS
from ..._kv.launch import target
from ..._runtime import driver
from ..._runtime.driver import view
from ..._runtime.sizes import ceil_div, power_of_two
from ..call import ActivationCall, CacheWrite, Normalization, NormCall, RopeCall
from ..kernels.specs import Rotation
from . import arguments

BLOCK_ELEMENTS = 1024
ELEMENTS_PER_WARP = 256  # 16 bytes for each thread

_NO_WRITE = {
    **dict.fromkeys(["v", "k_cache", "v_cache", "slots", "FORMAT"]),
    **dict.fromkeys(["slot_count", "K_STEP", "V_STEP", "PAGE_SIZE"], 0),
}


def rms_norm(call: NormCall) -> None:
    from ..kernels.norm import rms_norm

    rows, width = call.x.shape
    block_rows = max(BLOCK_ELEMENTS // power_of_two(width), 1)
    driver.launch(
        rms_norm,
        ceil_div(rows, block_rows) if width else 0,
        call.x.device,
        x=call.x,
        x_stride=arguments.row_stride(call.x),
        addend=call.addend,
        total=call.total,
        residual=call.residual,
        scale=call.scale,
        out=call.out,
        rows=rows,
        **arguments.norm(call.norm),
        WIDTH=width,
        ROWS=block_rows,
        **driver.chained(driver.card(call.x.device)),
        num_warps=_warps(block_rows * power_of_two(width)),
    )


def normalized(x: Tensor, norm: Normalization) -> Tensor:
    """In scratch memory, for a kernel that cannot apply the norm itself."""
    if norm.weight is None:
        return x
    out = driver.scratch(x, tuple(x.shape), x.dtype)
    rms_norm(NormCall(x, out, norm))
    return out


def activation(call: ActivationCall) -> None:
    from ..kernels.activation import activate

    rows, width = call.x.shape
    driver.launch(
        activate,
        rows * ceil_div(width, BLOCK_ELEMENTS),
        call.x.device,
        x=call.x,
        x_stride=arguments.row_stride(call.x),
        up=call.up,
        up_stride=0 if call.up is None else arguments.row_stride(call.up),
        out=call.out,
        width=width,
        BLOCK=BLOCK_ELEMENTS,
        ACTIVATION=call.activation,
        **driver.chained(driver.card(call.x.device)),
    )


def rope(call: RopeCall) -> None:
    from ..kernels.rope import rope

    batch, length, heads, dim = call.q.shape
    kv_heads = call.k.shape[2]
    head_block = min(power_of_two(max(heads, kv_heads)), max(BLOCK_ELEMENTS // power_of_two(dim), 1))
    blocks = ceil_div(heads, head_block) + ceil_div(kv_heads, head_block)
    driver.launch(
        rope,
        batch * length * blocks,
        call.q.device,
        q=view(call.q),
        k=view(call.k),
        q_out=call.q_out,
        k_out=call.k_out,
        cos=view(call.cos),
        sin=view(call.sin),
        length=length,
        q_norm_weight=call.q_norm.weight,
        q_eps=call.q_norm.eps,
        Q_ZERO_CENTERED=call.q_norm.zero_centered,
        k_norm_weight=call.k_norm.weight,
        k_eps=call.k_norm.eps,
        K_ZERO_CENTERED=call.k_norm.zero_centered,
        k_factor=call.write.k_factor,
        v_factor=call.write.v_factor,
        **_write_arguments(call.write),
        HEADS=heads,
        KV_HEADS=kv_heads,
        HEAD_BLOCK=head_block,
        ROTATION=Rotation(dim, call.rotary_dim, call.interleaved, call.cos.shape[-1] < call.rotary_dim),
        **driver.chained(driver.card(call.q.device)),
        num_warps=_warps(head_block * power_of_two(dim)),
    )


def _write_arguments(write: CacheWrite) -> dict[str, Any]:
    if write.v is None or write.k_cache is None or write.v_cache is None:
        return _NO_WRITE
    pages, page_size = write.k_cache.shape[:2]
    return {
        "v": view(write.v),
        "k_cache": target(write.k_cache),
        "v_cache": target(write.v_cache),
        "slots": write.slots,
        "slot_count": pages * page_size,
        "K_STEP": write.k_cache.stride(3),
        "V_STEP": write.v_cache.stride(3),
        "PAGE_SIZE": max(page_size, 1),
        "FORMAT": FP8_FORMATS.get(write.k_cache.dtype),
    }


def _warps(elements: int) -> int:
    return min(max(elements // ELEMENTS_PER_WARP, 1), 16)
