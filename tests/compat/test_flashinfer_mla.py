"""`compat.flashinfer.mla`."""

import pytest
import torch
from test_flashinfer_batch import PAGE, Graph, fill, index_buffers, listed, natural, on_each_device, workspace

from batches import Batch, ints, running_sum

LATENT = 32
SIZES = {"num_heads": 4, "head_dim_ckv": LATENT, "head_dim_kpe": 16, "page_size": PAGE, "sm_scale": 0.2}
OPTIONS = SIZES | {"causal": True, "q_data_type": torch.float16, "kv_data_type": torch.float16}


@pytest.fixture
def mla(ops):
    return ops.compat.flashinfer.mla


def latents(device, lengths=((3, 21), (1, 9), (2, 0))):
    """The batch, its queries, its cache and the first four arguments of `plan`."""
    batch = Batch(device, lengths, heads=(4, 1), dims=(LATENT + 16, LATENT))
    batch.v = [k[..., :LATENT] for k in batch.k]
    (cache, _), (indptr, indices, _) = listed(batch)
    lists = running_sum(batch.q_lens, device), indptr, indices, ints(batch.kv_lens, device)
    return batch, torch.cat(batch.q), cache[:, :, 0], lists


def halves(tensor):
    return tensor[..., :LATENT], tensor[..., LATENT:]


def test_views_of_one_cache_are_read_where_they_lie(ops, mla, device, monkeypatch):
    batch, q, cache, lists = latents(device)
    wrapper = mla.BatchMLAPagedAttentionWrapper(workspace(device))
    wrapper.plan(*lists, **OPTIONS)
    attend = ops._attention.attend
    calls = []
    monkeypatch.setattr(ops._attention, "attend", lambda call, *rest: (calls.append(call), attend(call, *rest)))
    batch.check(natural(wrapper.run(*halves(q), *halves(cache), return_lse=True)), causal=True, scale=0.2)
    assert calls[0].kv.k.data_ptr() == cache.data_ptr() and calls[0].kv.values_in_keys


@pytest.mark.parametrize("spare_pages", [0, 100])
def test_separate_tensors_with_scales(mla, spare_pages):
    batch, q, cache, lists = latents("cpu")
    ckv, kpe = (x.clone() for x in halves(torch.cat([cache, cache.new_zeros(spare_pages, *cache.shape[1:])])))
    wrapper = mla.BatchMLAPagedAttentionWrapper(workspace())
    wrapper.plan(metadata=mla.MLAPlanMetadata.csr(*lists), lse_mode="basee", **OPTIONS)
    query = tuple(x.clone() for x in halves(q))
    result = wrapper.run(query=query, kv_cache=(ckv * 2, kpe * 4), ckv_scale=0.5, kpe_scale=0.25, return_lse=True)
    batch.check(result, causal=True, scale=0.2)


def test_a_table_of_pages_in_the_plan_or_in_the_call(mla):
    batch, q, _, (queries, *_) = latents("cpu")
    cache, _, table, lengths = batch.pages(PAGE)
    sinks = batch.randn(4)
    wrapper = mla.BatchMLAPagedAttentionWrapper(workspace())
    given = {"query": q, "kv_cache": cache[:, :, 0], "sinks": sinks, "return_lse": True, "return_lse_base_on_e": True}
    wrapper.plan(metadata=mla.MLAPlanMetadata.dense(queries, table, lengths), use_sinks=True, **OPTIONS)
    batch.check(wrapper.run(**given), causal=True, scale=0.2, sinks=sinks)
    wrapper.plan(cum_seq_lens_q=queries, block_tables=table * 0, seq_lens=lengths * 0, use_sinks=True, **OPTIONS)
    result = wrapper.run(**given, kv_len=lengths, page_table=table, bmm1_scale=torch.tensor([0.1]), bmm2_scale=2.0)
    batch.check(result, causal=True, scale=0.1, v_scale=2.0, sinks=sinks)


@on_each_device
def test_a_graph_follows_later_plans(mla, place):
    wrapper = mla.BatchMLAPagedAttentionWrapper(workspace(place), True, *index_buffers(place, 3, 3, 50, 2))
    q = torch.zeros(4, 4, LATENT + 16, dtype=torch.float16, device=place)
    pool = torch.zeros(40, PAGE, LATENT + 16, dtype=torch.float16, device=place)
    graph = None
    for lengths in [(2, 2), (2, 3)], [(1, 90), (3, 9)]:
        batch, own_q, cache, lists = latents(place, lengths)
        fill([q, pool], [own_q, cache])
        wrapper.plan(*lists, **OPTIONS)
        graph = graph or Graph(wrapper, lambda: wrapper.run(*halves(q), *halves(pool), return_lse=True))
        batch.check(natural(graph.replay()), causal=True, scale=0.2)


@pytest.mark.parametrize(
    "option", ["profiler_buffer", "o_scale", "ckv_scale_arr", "skip_softmax_threshold_scale_factor"]
)
def test_an_option_that_we_lack_is_named(mla, option):
    _, q, cache, lists = latents("cpu")
    wrapper = mla.BatchMLAPagedAttentionWrapper(workspace())
    wrapper.plan(*lists, **OPTIONS)
    with pytest.raises(NotImplementedError, match=option):
        wrapper.run(query=q, kv_cache=cache, **{option: 2.0})
