"""Calls whose kernels are compiled without a GPU. `test_compile.py` runs this file with the interpreter off.

python compile_cases.py BUILD_DIR CARD CHECK
"""

import itertools
import json
import random
import sys
import warnings
from pathlib import Path

import kernels
import torch

import offline

BF16, FP16, FP32, E4M3 = torch.bfloat16, torch.float16, torch.float32, torch.float8_e4m3fn


def empty(*shape, dtype=BF16):
    return torch.empty(shape, dtype=dtype)


def index(*shape):
    return empty(*shape, dtype=torch.int32)


def paged(ops, queries, dims=(128, 128), dtype=BF16, kv_dtype=None, batch=2, width=64, shared=False, **options):
    k = empty(3, 16, 2, dims[0], dtype=kv_dtype or dtype)
    v = k[..., : dims[1]] if shared else empty(3, 16, 2, dims[1], dtype=k.dtype)
    q = empty(batch, queries, 8, dims[0], dtype=dtype)
    ops.paged_attention(q, k, v, index(batch, width), index(batch), **options)


def extend(ops, queries, dims=(128, 128), dtype=BF16, mask=None, **options):
    q, k, v, out = (
        empty(queries, heads, dim, dtype=dtype)
        for heads, dim in zip((8, 2, 2, 8), dims[:1] * 2 + dims[1:] * 2, strict=True)
    )
    ops.extend_attention_fwd(q, k, v, out, k, v, index(2), index(2), index(900), mask, True, index(2), 1, **options)


def dense(ops, tokens, dtype=BF16, packed=False):
    q, k = empty(tokens, 8, 128, dtype=dtype), empty(tokens, 2, 128, dtype=dtype)
    options = {"cu_seqlens_q": index(3), "cu_seqlens_k": index(3), "kv_lens": index(2), "return_lse": True}
    ops.attention(q, k, k, causal=True, num_splits=1, **(options if packed else {}))


def offloaded(ops):
    """The kernels that take a carry, writing to it and to the output."""
    q, k = empty(256, 8, 128), empty(256, 2, 128)
    for options in {}, {"window": 200}:
        ops.offloaded_attention(q, k, k, causal=True, sinks=empty(8), kv_chunk_size=128, **options)


def hopper(ops):
    """Each way in which the Hopper kernel gets its keys, at each head dim, and the planned decodes beside it."""
    for dim, v_dim, page_size in (64, 64, 128), (128, 128, 1), (192, 128, 16), (256, 256, 16):
        q, k, v = empty(300, 8, dim), empty(3, page_size, 2, dim), empty(3, page_size, 2, v_dim)
        options = {"window": 99, "softcap": 9.0, "sinks": empty(8)} if dim == 256 else {}
        ops.paged_attention(q, k, v, index(2, 9), index(2), cu_seqlens_q=index(3), **options)
    extend(ops, 300)
    q, k = empty(300, 8, 128), empty(300, 2, 128)
    ops.attention(q, k, k, key_ranges=index(300, 2), alibi_slopes=empty(8))
    ops.attention(q, k, k, mask=empty(300, 300, dtype=torch.bool))
    for dim in 96, 512:
        ops.attention(empty(300, 8, dim), empty(300, 2, dim), empty(300, 2, dim), causal=True)
    q, k = empty(26, 16, 576), empty(3, 1, 576)
    ops.paged_attention(q.view(2, 13, 16, 576), k, k[..., :512], index(2, 999), index(2))
    fresh, sums = empty(26, 1, 576), (index(2), index(2), index(9))
    ops.extend_attention_fwd(q, fresh, fresh[..., :512], q[..., :512], k, k[..., :512], *sums, None, True, None, 1)


def invariant(ops):
    """Split, planned and whole, and on Hopper its kernels."""
    for queries, options in (1, {"width": 999}), (1, {"width": 9999, "batch": 99}), (64, {"sinks": empty(8)}):
        paged(ops, queries, batch_invariant=True, **options)
    paged(ops, 64, (256, 256), batch_invariant=True, window=9)
    paged(ops, 8, (576, 512), kv_dtype=E4M3, shared=True, batch_invariant=True)
    q, k, latent = empty(300, 8, 128), empty(300, 2, 128), empty(999, 1, 576)
    ops.attention(q, k, k, causal=True, window=200, softcap=9.0, batch_invariant=True)
    ops.attention(empty(1, 16, 576), latent, latent[..., :512], batch_invariant=True)


def quick(ops):
    """One kernel of each family."""
    paged(ops, 1, kv_dtype=E4M3)
    dense(ops, 300, packed=True)
    ops.merge_attention([empty(3, 8, 128)] * 2, [empty(3, 8, dtype=FP32)] * 2)
    ops.sample(empty(2, 32000), top_k=50)
    cache = empty(3, 16, 2, 128, dtype=E4M3)
    ops.write_kv(empty(5, 2, 128), empty(5, 2, 128), cache, cache, index(5), k_scale=empty(2), v_scale=2.0)


def tiles(ops):
    """Each tile height at each class of head dim, in 16 and 32 bits."""
    for dims, queries in itertools.product([(64, 64), (128, 128), (192, 128), (256, 256)], [1, 8, 16, 64]):
        paged(ops, queries, dims, num_splits=2)
    for dims, queries in itertools.product([(512, 512), (576, 512), (576, 576)], [1, 64]):
        paged(ops, queries, dims, FP16)
    for queries in 1, 64:
        paged(ops, queries, (576, 512), shared=True)
        extend(ops, queries, (256, 256), k_scale=2.0)
    for dims in (17, 19), (64, 64), (256, 256), (576, 512):
        paged(ops, 64, dims, FP32)
    dense(ops, 300, FP16)


def narrow(ops):
    """Keys and values whose blocks differ in width, on the asynchronous products of sm_90 and sm_100."""
    for dims in (32, 16), (16, 64), (128, 32), (80, 80), (96, 40), (40, 32):
        paged(ops, 64, dims)
    paged(ops, 16, (32, 32), mask=empty(16, 1024, dtype=torch.bool))
    paged(ops, 64, (96, 96), kv_dtype=E4M3)
    extend(ops, 64, (80, 24))


def sampling(ops):
    target, drafts, each = empty(2, 3, 151936), index(2, 2), empty(2, dtype=FP32)
    history = {"prompt_tokens": index(2, 9), "output_tokens": index(2, 9), "repetition_penalty": each}
    ops.sample(target[:, 0], each, index(2), each, each, **history, return_details=True, top_n=3)
    ops.filter_logits(empty(2, 2**20 + 1, dtype=FP32), top_k=9, allowed_tokens=index(2, 2**15 + 1))
    ops.verify(target, target[:, :2], drafts, top_p=0.9, **history, seed=1, return_valid=True)
    ops.verify_tree(target, index(2, 3), index(2, 3).long(), 0.0, **history)
    theirs = ops.compat.flashinfer.sampling
    theirs.top_k_top_p_sampling_from_probs(empty(2, 7, dtype=FP16), 3, 0.9, index(4), "joint")
    theirs.top_p_renorm_probs(empty(2, 999, dtype=FP32), 0.9)
    theirs.chain_speculative_sampling(target[:, :2], drafts, target)


def compression(ops):
    ops.get_padding_offset(index(3, 9).long(), index(3), 20)
    ops.pad(ops.unpad(empty(3, 9, 4096), mask=index(3, 9), token_num=20).tokens, index(3), width=9, padding_side="left")
    ops.unpad(empty(3000, 1, 1, dtype=torch.bool), index(3000), token_num=1)
    paging = {"page_table": index(2, 9), "kv_lens": index(2)}
    for dtype, dim, layout in (BF16, 128, {}), (FP32, 256, {"kv_starts": index(2)}), (E4M3, 200, paging):
        k, q = empty(2, 16, 2, dim, dtype=dtype), empty(2, 5, 6, dim, dtype=FP16 if dtype == E4M3 else dtype)
        ops.scores.key_norm(k, **layout)
        ops.scores.attention_mass(q, k, empty(2, 5, 6, dtype=FP32), softcap=dim - 128 or None, **layout)
        options = {"counts": index(2), "protected": empty(1, dtype=torch.bool)} if layout else {}
        ops.compress_kv(k, k, ops.scores.key_difference(k, **layout), 3, **layout, **options)


def fused_layer(ops, rows, dtype=BF16, hidden=4096, inner=14336):
    x, weight, norm = empty(rows, hidden, dtype=dtype), empty(inner, hidden, dtype=dtype), empty(hidden, dtype=dtype)
    norm = ops.fused.Norm(norm)
    ops.fused.linears(x, [weight[:hidden], weight[:1024], weight[:1024]], [x[0], None, None], norm=norm)
    active = ops.fused.gated_linear(x, weight, weight, norm=norm)
    ops.fused.linear(active, weight.view(hidden, inner), residual=x)


def fused_experts(ops, tokens, dtype=BF16):
    x = empty(tokens, 2048, dtype=dtype)
    weights, indices = ops.fused.top_k_routing(x[:, :16], 4)
    gate_up, down = empty(16, 1536, 2048, dtype=dtype), empty(16, 2048, 768, dtype=dtype)
    ops.fused.experts(
        x, gate_up, down, indices.zero_(), weights, activation="gelu", norm=ops.fused.Norm(x[0]), residual=x
    )


def fused_clamped_experts(ops, tokens, dtype=BF16):
    x = empty(tokens, 2880, dtype=dtype)
    weights, indices = ops.fused.top_k_routing(x[:, :8], 4, scale=0.5, expert_scales=x[0, :8])
    gate_up, down = empty(8, 2880, 5760, dtype=dtype), empty(8, 2880, 2880, dtype=dtype)
    options = {"gate_up_bias": gate_up[:, 0], "down_bias": down[:, 0], "limit": 7.0, "up_offset": 1.0, "residual": x}
    ops.fused.experts(x, gate_up.mT, down.mT, indices.zero_(), weights, interleaved=True, **options)


def fused_delta_net(ops, tokens, rows, k_heads=16, heads=32, dim=128, **options):
    channels = (2 * k_heads + heads) * dim
    q, v, a = empty(*tokens, k_heads, dim), empty(*tokens, heads, dim), empty(*tokens, heads)
    weights = empty(channels, 4), empty(heads), empty(heads), empty(dim)
    caches = empty(2, channels, 4), empty(2, heads, dim, dim, dtype=FP32)
    ops.fused.gated_delta_net(q, q, v, v, a, a, *weights, *caches, index(rows), **options)


def fused_hybrids(ops):
    for tokens, dtype in (1, BF16), (1, FP32), (512, BF16):
        fused_clamped_experts(ops, tokens, dtype)
    for rows in 1, 64:
        fused_delta_net(ops, (rows, 1), rows)
    fused_delta_net(ops, (64, 5), 64, next_slots=index(64, 5))
    fused_delta_net(ops, (9,), 2, 1, 1, 24, cu_seqlens=index(3), conv_bias=empty(72), gate_activation="sigmoid")
    x, weight = empty(1, 4096), empty(4096, 4096)
    ops.fused.linears(x, [weight, weight, weight[:32], weight[:32]], norm=ops.fused.Norm(x[0]))
    ops.fused.linear(x, weight, residual=x, gate=x[:, :1])
    ops.fused.rms_norm(x, x[0], scale=x[0, :1])


def fused(ops):
    fused_hybrids(ops)
    for rows in 1, 5, 16, 32, 64:
        fused_layer(ops, rows)
    fused_layer(ops, 1, FP32, 1100, 2000)
    fused_layer(ops, 5, FP16, 1100, 2000)
    for tokens, dtype in (1, BF16), (8, BF16), (512, BF16), (512, FP32):
        fused_experts(ops, tokens, dtype)
    x = empty(3, 5120)
    ops.fused.add_rms_norm(x, x, x[0], zero_centered=True)
    ops.fused.gated_activation(x, x, "gelu_tanh")
    q, k, angles = empty(3, 32, 128), empty(3, 8, 128), empty(3, 128)
    ops.fused.rope(q, k, angles[:, :24], angles[:, :24], rotary_dim=48, interleaved=True)
    for cache in empty(2, 16, 8, 128), empty(2, 16, 8, 128, dtype=E4M3):
        ops.fused.rope_and_write_kv(q, k, k, angles, angles, cache, cache, index(3), q_norm=ops.fused.Norm(angles[0]))


def int4(ops):
    """Decode at each head dim and tile height, split and planned; writing; and prefill in pieces."""
    decodes = (64, 16, 1, BF16), (64, 8, 4, BF16), (128, 4, 1, BF16), (128, 4, 5, FP16), (256, 8, 4, BF16)
    for dim, group, tokens, dtype in decodes:
        cache = ops.int4.allocate(3, 2, 2, dim, dtype=dtype)
        options = {"softcap": 9.0, "sinks": empty(2 * group), "window": 999} if dim == 64 else {}
        ops.int4.attention(
            empty(9, tokens, 2 * group, dim, dtype=dtype), cache, index(9, 999), index(9, 2), index(9), **options
        )
    cache = ops.int4.allocate(3, 2, 1, 576, v_head_dim=512)
    ops.int4.attention(empty(1, 16, 576), cache, index(1, 9), index(1, 2), index(1))
    cache, k = ops.int4.allocate(3, 2, 8, 128), empty(600, 8, 128)
    ops.int4.attention(k, cache, index(1, 999), index(1, 2), index(1), k=k, v=k, cu_seqlens_q=index(2))
    ops.attention(k, k.to(E4M3), k.to(E4M3), k_scale=empty(8), causal=True)


def features(ops):
    quick(ops)
    offloaded(ops)
    hopper(ops)
    invariant(ops)
    paged(ops, 1, batch=99, width=999, return_lse=True)
    for queries, dims in (1, (128, 128)), (64, (128, 128)), (64, (256, 256)):
        biases = {"softcap": 30.0, "sinks": empty(8), "alibi_slopes": empty(8), "k_scale": empty(2), "window": 9}
        paged(ops, queries, dims, kv_dtype=torch.float8_e5m2, tree_mask=index(2, queries).long(), **biases)
        paged(ops, queries, dims, mask=empty(2, 8, queries, 1024, dtype=FP32), return_lse=True)
    paged(ops, 1, kv_dtype=torch.float8_e4m3fnuz, num_splits=2)
    options = {"sliding_window_size": 9, "window_kv_offsets": index(1), "xai_temperature_len": 9, "logit_cap": 3.0}
    extend(ops, 64, mask=empty(99, dtype=torch.bool), **options)
    ops.merge_attention(empty(5, 3, 8, 128), empty(5, 3, 8, dtype=FP32))


def sweep(ops):
    """Lengths, table widths and batch sizes that a service meets."""
    sizes = 1, 15, 16, 17, 33, 257
    for queries, width, batch in itertools.product(sizes + (8,), sizes, sizes):
        paged(ops, queries, batch=batch, width=width, return_lse=True)
    for tokens in sizes:
        dense(ops, 128 + tokens, packed=True)
        history = {
            "output_tokens": index(tokens, tokens),
            "presence_penalty": tokens / 2,
            "seed": tokens**7,
            "offset": tokens,
        }
        ops.sample(empty(tokens, 50257), tokens / 2, tokens, empty(2 * tokens)[tokens:], **history)
        ops.compat.flashinfer.sampling.sampling_from_logits(empty(tokens, 128), index(8))
        k = empty(tokens, 16 + tokens, 2, 64)
        ops.compress_kv(k, k, ops.scores.key_norm(k), tokens, protect_last=tokens)


def unprepared(ops, card):
    """How many variants `warmup` compiles for some models, and those that later calls need besides."""
    generator, counts, missing = random.Random(0), [], []
    for heads, kv_heads, dim, page_size, options in [
        (32, 8, 128, 16, {}),
        (8, 8, 64, 128, {"window": 4096}),
        (28, 4, 128, 1, {"batch_invariant": True}),
        (16, 1, 576, 64, {}),
        (8, 2, 128, None, {}),
    ]:
        with offline.pretend(ops, card) as known:
            shape = {"heads": heads, "kv_heads": kv_heads, "head_dim": dim, "v_head_dim": min(dim, 512)}
            ops.warmup(**shape, values_in_keys=dim > 512, page_size=page_size, device="cpu", **options)
        with offline.pretend(ops, card) as needed:
            for _ in range(150):
                batch, queries, keys = (int(2 ** generator.uniform(0, most)) for most in (9, 8, 18))
                q = empty(batch, min(queries, 4096 // batch), heads, dim)
                k = empty(*((9, page_size) if page_size else (keys,)), kv_heads, dim)
                v, sums = k[..., :512] if dim > 512 else torch.empty_like(k), {"cu_seqlens_q": index(batch + 1)}
                if page_size:
                    cache = k, v, index(batch, keys // page_size + 1), index(batch)
                    ops.paged_attention(q, *cache, **options)
                    ops.paged_attention(q.flatten(0, 1), *cache, **sums, **options)
                else:
                    ops.attention(q, *(x.expand(batch, *x.shape) for x in (k, v)), causal=True)
                    ops.attention(q.flatten(0, 1), k, v, cu_seqlens_k=index(batch + 1), **sums)
                needed[:] = {launch.variant: launch for launch in needed}.values()
        counts.append(len(variants := {launch.variant for launch in known}))
        missing += [launch.variant for launch in needed if launch.variant not in variants]
    return {"counts": counts, "missing": missing}


CHECKS = {each.__name__: each for each in (quick, tiles, narrow, features, sampling, compression, fused, int4, sweep)}
CHECKS["unknown_triton"] = sweep


def main(build, card, check):
    ops = kernels.get_local_kernel(Path(build))
    if check == "warmup":
        return print(json.dumps(unprepared(ops, card)))
    with warnings.catch_warnings(record=True) as caught, offline.pretend(ops, card) as launches:
        warnings.simplefilter("always")
        if check == "unknown_triton":
            offline.triton.__version__ = "4.0.0"
        CHECKS[check](ops)
    report = []
    for launch in {launch.variant: launch for launch in launches}.values():
        json.dumps([value for name, value in launch.bound[0].items() if name.isupper()])  # as for a hook on the JIT
        entry = {"kernel": launch.name, "tiles": str(launch.bound[0].get("TILES")), "limit": offline.CARDS[card][2]}
        if check not in ("sweep", "unknown_triton"):
            compiled = launch.compile()
            entry |= {"shared": compiled.metadata.shared, "mixed": offline.mixed_swizzles(compiled.asm.get("ptx", ""))}
        report.append(entry)
    print(json.dumps({"variants": report, "warnings": [str(warning.message) for warning in caught]}))


if __name__ == "__main__":
    main(*sys.argv[1:])
