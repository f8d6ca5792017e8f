"""The forms of flash-attn's functions in FlashAttention-3, vLLM and SGLang, and flash-attn 2's other names."""

import pytest
import torch
from test_flashinfer_layers import turned

import reference
from batches import Batch, ints, running_sum

MIXED = [(3, 21), (1, 9), (0, 4), (6, 6)]
FP8 = torch.float8_e4m3fn


@pytest.fixture
def fa3(ops):
    return ops.compat.flash_attn_3


def by_token(result):
    return result[0], result[1].T


def packed(batch):
    sums = [running_sum(lengths, batch.device) for lengths in (batch.q_lens, batch.kv_lens)]
    return *map(torch.cat, (batch.q, batch.k, batch.v)), *sums


@pytest.mark.parametrize("module", ["top level", "flash_attn_3"])
def test_the_call_of_sglang(ops, fa3, device, module):
    batch = Batch(device, MIXED)
    k_cache, v_cache, table, lengths = batch.pages(1)
    q, _, _, q_sums, k_sums = packed(batch)
    sinks = batch.randn(4)
    out = torch.empty_like(q)
    function = (fa3 if module == "flash_attn_3" else ops).flash_attn_with_kvcache
    hints = {"max_seqlen_q": 6, "sm_margin": 0, "pack_gqa": None, "ver": 3, "cu_seqlens_k_new": k_sums}
    hints["scheduler_metadata"] = fa3.get_scheduler_metadata(4, 6, 21, 4, 2, 32, lengths)
    layout = {"page_table": table, "cache_seqlens": lengths, "cu_seqlens_q": q_sums}
    options = {"causal": True, "window_size": (4, 0), "softcap": 1.5, "sinks": sinks, "return_softmax_lse": True}
    result = function(q=q, k_cache=k_cache, v_cache=v_cache, out=out, **layout, **options, **hints)
    assert result[0] is out
    batch.check(by_token(result), causal=True, window=5, softcap=1.5, sinks=sinks)


@pytest.mark.parametrize("module", ["top level", "vllm_flash_attn"])
@pytest.mark.parametrize("kv_dtype", [None, FP8])
def test_the_call_of_vllm(ops, module, kv_dtype):
    """It passes descales whatever the dtype, and they count only for fp8."""
    batch = Batch("cpu", MIXED, kv_dtype=kv_dtype)
    k, v, table, lengths = batch.pages(4)
    q = torch.cat(batch.q)
    function = (ops if module == "top level" else ops.compat.vllm_flash_attn).flash_attn_varlen_func
    descales = {"q_descale": torch.full((4, 2), 9.0), "k_descale": torch.tensor(0.5).expand(4, 2)}
    descales["v_descale"] = torch.tensor([2.0, 3.0]).expand(4, 2)
    layout = {"cu_seqlens_q": running_sum(batch.q_lens, "cpu"), "seqused_k": lengths, "block_table": table}
    hints = {"max_seqlen_q": 6, "max_seqlen_k": 21, "fa_version": 3, "num_splits": 32, "window_size": None}
    out = torch.empty_like(q)
    result = function(q=q, k=k, v=v, out=out, causal=True, return_softmax_lse=True, **layout, **descales, **hints)
    assert result[0] is out and len(result) == 2
    batch.check(by_token(result), causal=True, **({"k_scale": 0.5, "v_scale": [2.0, 3.0]} if kv_dtype else {}))


def test_fp8_queries_with_descales_for_each_sequence(fa3):
    batch = Batch("cpu", MIXED, dtype=FP8)
    descales = 2.0 ** torch.randint(-2, 2, (3, 4, 2), generator=batch.generator)
    given = dict(zip(["q_descale", "k_descale", "v_descale"], descales, strict=True))
    result = fa3.flash_attn_varlen_func(*packed(batch), **given, return_attn_probs=True)
    assert result[0].dtype == torch.bfloat16
    scaled = []
    for parts, scales in zip((batch.q, batch.k, batch.v), descales, strict=True):
        scales = scales.repeat_interleave(parts[0].shape[1] // 2, 1)
        scaled.append([(x.float() * scale[:, None]).bfloat16() for x, scale in zip(parts, scales, strict=True)])
    batch.q, batch.k, batch.v = scaled
    batch.check(by_token(result))


@pytest.mark.parametrize("causal", [False, True])
def test_chunks_and_unused_queries(fa3, device, causal):
    batch = Batch(device, MIXED)
    used = [2, 1, 0, 3]
    options = {"attention_chunk": 4, "window_size": torch.tensor([2, -1]), "causal": causal, "return_attn_probs": True}
    result = fa3.flash_attn_varlen_func(*packed(batch), seqused_q=ints(used, device), **options)

    def visible(index, queries, keys):
        position = keys - used[index] + torch.arange(queries)[:, None]
        key = torch.arange(keys)
        in_reach = (key >= position - 2) & (key <= (position if causal else keys))
        return {"visible": in_reach & (key // 4 == position // 4) & (position < keys)}

    batch.check(by_token(result), each=visible)


@pytest.mark.parametrize("spare_pages", [None, 0, 100])
def test_qv_adds_products_with_the_values(fa3, spare_pages):
    """None keeps keys and values side by side in one tensor, as engines do."""
    batch = Batch("cpu", MIXED, heads=(4, 1), dims=(48, 32))
    batch.v = [k[..., :32] for k in batch.k]
    cache, _, table, lengths = batch.pages(4)
    v, k = cache.split([32, 16], 3)
    if spare_pages is not None:
        v, k = (torch.cat([x, x.new_zeros(spare_pages, *x.shape[1:])]) for x in (v, k))
    qv, q = torch.cat(batch.q).split([32, 16], 2)
    layout = {"page_table": table, "cache_seqlens": lengths, "cu_seqlens_q": running_sum(batch.q_lens, "cpu")}
    batch.check(by_token(fa3.flash_attn_with_kvcache(q, k, v, qv=qv, return_softmax_lse=True, **layout)))


def test_vllms_default_scale_leaves_out_q_v(ops):
    batch = Batch("cpu", MIXED, dims=(48, 32))
    batch.v = [k[..., :32] for k in batch.k]
    q, k, v, q_sums, k_sums = packed(batch)
    function = ops.compat.vllm_flash_attn.flash_attn_varlen_func
    result = function(q[..., 32:], k[..., 32:], v, 6, q_sums, 21, k_sums, q_v=q[..., :32], return_softmax_lse=True)
    batch.check(by_token(result), scale=0.25)


def test_a_packed_append_with_rotary_positions_of_its_own(fa3):
    batch = Batch("cpu", [(3, 11), (1, 5)], dtype=torch.float32)
    added = [2, 4]
    starts = [20, 3]
    angles = batch.randn(30, 8).double()
    q = torch.cat(batch.q)
    new_k, new_v = (
        torch.cat([x[-count:] for x, count in zip(parts, added, strict=True)]) for parts in (batch.k, batch.v)
    )
    k_cache, v_cache, table, lengths = batch.pages(4)
    for index, (count, start) in enumerate(zip(added, starts, strict=True)):
        batch.q[index] = turned(batch.q[index], angles[start : start + batch.q_lens[index]], True)
        batch.k[index][-count:] = turned(batch.k[index][-count:], angles[start : start + count], True)

    padding = torch.ones(1, 2, 32)  # a row outside every sequence
    new = torch.cat([new_k, padding]), torch.cat([new_v, padding])
    layout = {"page_table": table.flip(0), "cache_batch_idx": ints([1, 0], "cpu")}
    layout |= {"cu_seqlens_q": running_sum(batch.q_lens, "cpu"), "cu_seqlens_k_new": running_sum(added, "cpu")}
    layout |= {"cache_seqlens": lengths - ints(added, "cpu"), "rotary_seqlens": ints(starts, "cpu")}
    rotary = {"rotary_cos": angles.cos().float(), "rotary_sin": angles.sin().float()}
    result = fa3.flash_attn_with_kvcache(
        q, k_cache, v_cache, *new, causal=True, return_softmax_lse=True, **layout, **rotary
    )
    batch.check(by_token(result), causal=True)
    assert k_cache[table[1, 1], 1:].isnan().all()


def test_stacked_tensors(ops, fa3):
    qkv = Batch("cpu", []).randn(2, 5, 3, 4, 16)
    q, k, v = qkv.unbind(2)
    window = torch.tensor([2, 1])
    expected = torch.stack(
        [reference.attend(*parts, visible=reference.band(5, 5, 2, 1))[0] for parts in zip(q, k, v, strict=True)]
    )
    sums = ints([0, 5, 10], "cpu")
    flat = qkv.flatten(0, 1)
    for out in [
        ops.flash_attn_qkvpacked_func(qkv, window_size=window),
        ops.flash_attn_kvpacked_func(q, qkv[:, :, 1:], window_size=tuple(window)),
        ops.flash_attn_varlen_qkvpacked_func(flat, sums, 5, window_size=window),
        ops.flash_attn_varlen_kvpacked_func(flat[:, 0], flat[:, 1:], sums, sums, 5, 5, window_size=window),
        fa3.flash_attn_qkvpacked_func(qkv, window_size=window),
        fa3.flash_attn_qkvpacked_func(qkv.flatten(2, 3), window_size=window, num_heads_q=4),
        fa3.flash_attn_varlen_func(q, k, v, None, None, window_size=window),
    ]:
        torch.testing.assert_close(out.view_as(q), expected.float())


def test_combine(fa3):
    batch = Batch("cpu", [])
    outs = batch.randn(3, 2, 5, 4, 8)
    lses = batch.randn(3, 2, 5, 4)
    out = torch.empty(2, 5, 4, 8)
    result = fa3.flash_attn_combine(outs, lses, out)
    assert result[0] is out
    torch.testing.assert_close(result, ((lses.softmax(0)[..., None] * outs).sum(0), lses.logsumexp(0)))


def test_padding_by_masks_with_gaps(ops):
    padding = ops.compat.flash_attn.bert_padding
    x = torch.arange(1.0, 9.0).view(2, 4, 1)
    used = torch.tensor([[1, 0, 1, 0], [0, 1, 0, 0]])
    unused = torch.tensor([[0, 0, 0, 1], [0, 0, 0, 0]])
    tokens, indices, sums, longest, counts = padding.unpad_input(x, used, unused)
    assert (tokens[:, 0].tolist(), sums.tolist(), longest, counts.tolist()) == ([1, 3, 4, 6], [0, 3, 4], 3, [2, 1])
    assert torch.equal(padding.pad_input(tokens, indices, 2, 4), x * (used + unused)[..., None])


def test_rotary_embedding_of_one_tensor(ops):
    apply = ops.compat.flash_attn.layers.rotary.apply_rotary_emb
    batch = Batch("cpu", [])
    x = batch.randn(2, 3, 2, 16)
    angles = batch.randn(9, 4)
    tables = angles.cos(), angles.sin()
    expected = torch.stack([turned(row, angles[6:].double(), False) for row in x])
    torch.testing.assert_close(apply(x, *tables, seqlen_offsets=6), expected)
    flat = x.flatten(0, 1)
    expected = turned(flat, angles[[4, 5, 0, 1, 2, 3]].double(), True)
    assert apply(flat, *tables, True, True, ints([4, 0], "cpu"), ints([0, 2, 6], "cpu")) is flat
    torch.testing.assert_close(flat, expected)


def test_rotary_embedding_stays_inside_its_sequences_and_its_tables(ops):
    apply = ops.compat.flash_attn.layers.rotary.apply_rotary_emb
    x = torch.ones(5, 1, 2)
    half_turns = -torch.ones(3, 1), torch.zeros(3, 1)
    result = apply(x, *half_turns, cu_seqlens=ints([1, 4], "cpu"), max_seqlen=3)
    assert result[:, 0, 0].tolist() == [1, -1, -1, -1, 1]
    with pytest.raises(ValueError, match="cos must have a row for each of 5 positions"):
        apply(x, *half_turns, cu_seqlens=ints([0, 5], "cpu"), max_seqlen=5)
    with pytest.raises(ValueError, match="cos must have a row for each of 5 positions"):
        apply(x[None], *half_turns, seqlen_offsets=ints([0], "cpu"))


@pytest.mark.parametrize(
    ("name", "value", "error"),
    [
        ("score_mod", abs, NotImplementedError),
        ("only_qv", True, NotImplementedError),
        ("cp_world_size", 2, NotImplementedError),
        ("output_scale", torch.ones(1), NotImplementedError),
        ("rotary_seqlens", torch.ones(1), TypeError),
        ("windowsize", (1, 0), TypeError),
    ],
)
def test_a_keyword_that_we_lack_is_named(ops, fa3, name, value, error):
    for function in ops.flash_attn_varlen_func, fa3.flash_attn_varlen_func:
        with pytest.raises(error, match=name):
            function(*packed(Batch("cpu", MIXED)), **{name: value})
