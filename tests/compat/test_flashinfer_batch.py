"""`compat.flashinfer`: the batch wrappers, with `plan` and `run`."""

import functools
import math

import pytest
import torch
from test_flashinfer import rope

import reference
from batches import Batch, ints, running_sum

LN2 = math.log(2)
MIXED = [(3, 21), (1, 9), (0, 4), (6, 6), (2, 0)]
DECODES = [(1, 21), (1, 8), (1, 0), (1, 1)]
SIZES = (4, 2, 32)  # heads, KV heads and head dim
PAGE = 4


@pytest.fixture
def flashinfer(ops):
    return ops.compat.flashinfer


def listed(batch, page_size=PAGE, device=None):
    """The batch's cache, and its pages as FlashInfer lists them."""
    k, v, table, _ = batch.pages(page_size)
    counts = [-(-length // page_size) for length in batch.kv_lens]
    indices = torch.cat([row[:count] for row, count in zip(table, counts, strict=True)])
    last = [(length - 1) % page_size + 1 if length else 0 for length in batch.kv_lens]
    device = device or batch.device
    return (k, v), (running_sum(counts, device), indices.to(device), ints(last, device))


def workspace(device="cpu"):
    return torch.empty(0, dtype=torch.uint8, device=device)


def natural(result):
    return result[0], result[1] * LN2


def planned(flashinfer, kind, batch, kv_layout="NHD", **options):
    """A wrapper with its plan, and the arguments of its `run`."""
    q = torch.cat(batch.q)
    queries = running_sum(batch.q_lens, "cpu")
    if kind == "Ragged":
        wrapper = flashinfer.BatchPrefillWithRaggedKVCacheWrapper(workspace(q.device), kv_layout)
        wrapper.plan(queries, running_sum(batch.kv_lens, q.device), *SIZES, **options)
        kv = torch.cat(batch.k), torch.cat(batch.v)
        return wrapper, (q, *(x if kv_layout == "NHD" else x.transpose(0, 1) for x in kv))
    cache, pages = listed(batch)
    if kind == "Paged":
        wrapper = flashinfer.BatchPrefillWithPagedKVCacheWrapper(workspace(q.device), kv_layout)
        wrapper.plan(queries, *pages, *SIZES, PAGE, **options)
    else:
        wrapper = flashinfer.BatchDecodeWithPagedKVCacheWrapper(workspace(q.device), kv_layout)
        wrapper.plan(*pages, *SIZES, PAGE, **options)
    return wrapper, (q, cache if kv_layout == "NHD" else torch.stack(cache, 1).transpose(2, 3).contiguous())


each_wrapper = pytest.mark.parametrize("kind", ["Paged", "Ragged", "Decode"])
each_prefill = pytest.mark.parametrize("kind", ["Paged", "Ragged"])


def batch_for(kind, device="cpu", **options):
    return Batch(device, DECODES if kind == "Decode" else MIXED, **options)


def causal(kind):
    return {} if kind == "Decode" else {"causal": True}


@each_wrapper
def test_options_on_logits(flashinfer, device, kind):
    batch = batch_for(kind, device)
    options = {"window_left": 6, "logits_soft_cap": 1.5, "sm_scale": 0.1, **causal(kind)}
    wrapper, arguments = planned(flashinfer, kind, batch, "HND", **options)
    sinks = batch.randn(4)
    result = wrapper.run_return_lse(*arguments, q_scale=2.0, k_scale=1.5, sinks=sinks)
    batch.check(natural(result), causal=True, window=7, scale=0.3, softcap=1.5, sinks=sinks)


@each_wrapper
def test_results_go_into_the_callers_tensors(flashinfer, kind):
    batch = batch_for(kind)
    wrapper, arguments = planned(flashinfer, kind, batch, o_data_type=torch.float32)
    out = torch.empty(arguments[0].shape)
    lse = torch.empty(out.shape[:2])
    assert wrapper.run(*arguments, out=out, lse=lse, v_scale=0.5) is out
    batch.check(natural((out, lse)), v_scale=0.5)
    assert wrapper.run(*arguments).dtype == torch.float32


@each_prefill
def test_a_natural_lse_with_heads_first(flashinfer, kind):
    batch = batch_for(kind)
    wrapper, arguments = planned(flashinfer, kind, batch)
    out, lse = wrapper.run(*arguments, return_lse=True, lse_base="ln", lse_layout="HN")
    assert lse.is_contiguous()
    batch.check((out, lse.T))


@each_wrapper
def test_forward_replaces_the_plans_options(flashinfer, kind):
    batch = batch_for(kind)
    wrapper, arguments = planned(flashinfer, kind, batch, logits_soft_cap=0.5, window_left=1)
    result = wrapper.forward_return_lse(*arguments, sm_scale=0.3, **causal(kind))
    batch.check(natural(result), causal=True, scale=0.3)
    assert torch.equal(wrapper.forward(*arguments, sm_scale=0.3, **causal(kind)), result[0])
    assert (wrapper._window_left, wrapper._logits_soft_cap, wrapper._sm_scale, wrapper._causal) == (-1, 0, 0.3, True)


@each_wrapper
def test_rope_counts_positions_within_each_request(flashinfer, kind):
    batch = batch_for(kind, dtype=torch.float32)
    options = {"pos_encoding_mode": "ROPE_LLAMA", "rope_theta": 50.0, "rope_scale": 2.0, "q_data_type": "float32"}
    wrapper, arguments = planned(flashinfer, kind, batch, **options)
    outs = wrapper.run(*arguments).split(batch.q_lens)
    for out, q, k, v in zip(outs, batch.q, batch.k, batch.v, strict=True):
        expected = reference.attend(rope(q, len(k) - len(q), 50.0, 2.0), rope(k, 0, 50.0, 2.0), v)[0]
        torch.testing.assert_close(out, expected.float())


@each_wrapper
def test_alibi_has_the_lse_of_the_single_request_function(flashinfer, kind):
    batch = batch_for(kind)
    wrapper, arguments = planned(flashinfer, kind, batch, pos_encoding_mode="ALIBI")
    slopes = torch.tensor([2.0**-2, 2.0**-4, 2.0**-6, 2.0**-8])[:, None, None]

    def bias(index, queries, keys):
        return {"bias": slopes * (torch.arange(keys) - torch.arange(queries)[:, None])}

    batch.check(natural(wrapper.run_return_lse(*arguments)), each=bias)


def random_masks(batch):
    masks = [batch.randn(*shape) > 0 for shape in zip(batch.q_lens, batch.kv_lens, strict=True)]
    return masks, torch.cat([mask.flatten() for mask in masks])


@each_prefill
@pytest.mark.parametrize("is_packed", [False, True])
def test_a_mask_replaces_causal(flashinfer, kind, is_packed):
    batch = batch_for(kind)
    masks, flat = random_masks(batch)
    given = {"custom_mask": flat}
    if is_packed:
        bounds = running_sum([mask.numel() for mask in masks], "cpu")
        given = {"custom_mask": ~flat, "packed_custom_mask": flashinfer.segment_packbits(flat, bounds, "little")[0]}
    wrapper, arguments = planned(flashinfer, kind, batch, causal=True, **given)
    batch.check(natural(wrapper.run_return_lse(*arguments)), each=lambda index, *_: {"visible": masks[index]})


def test_fp8_queries_with_a_scale_for_each_head(flashinfer):
    fp8 = torch.float8_e4m3fn
    batch = batch_for("Paged", kv_dtype=fp8)
    batch.q = [q.to(fp8).half() for q in batch.q]
    wrapper, (q, cache) = planned(flashinfer, "Paged", batch, q_data_type=fp8, o_data_type="float16")
    scales = torch.full((4,), 0.5), torch.tensor([1.0, 3.0]), torch.tensor([2.0, 0.25])
    result = wrapper.run(q.to(fp8), cache, *scales, return_lse=True)
    batch.check(natural(result), k_scale=0.5 * scales[1], v_scale=scales[2])


def test_the_ragged_wrappers_lengths_and_output_scale(flashinfer):
    batch = Batch("cpu", [(2, 9), (1, 5)])
    wrapper, arguments = planned(flashinfer, "Ragged", batch, seq_lens=ints([7, 2], "cpu"))
    batch.k = [batch.k[0][:7], batch.k[1][:2]]
    batch.v = [batch.v[0][:7], batch.v[1][:2]]
    batch.check(natural(wrapper.run_return_lse(*arguments, o_scale=4.0)), v_scale=0.25)


@pytest.mark.parametrize(("options", "right"), [({}, 0), ({"window_right": 1}, 1), ({"is_causal": False}, None)])
def test_several_queries_for_each_decode(flashinfer, options, right):
    batch = Batch("cpu", [(3, 21), (3, 5)])
    wrapper, arguments = planned(flashinfer, "Decode", batch, q_len_per_req=3, **options)
    result = wrapper.run_return_lse(*arguments, window_left=4)
    batch.check(natural(result), each=lambda _, queries, keys: {"visible": reference.band(queries, keys, 4, right)})


def test_pages_of_one_token_may_lack_their_axis(flashinfer):
    batch = batch_for("Decode")
    (k, v), pages = listed(batch, page_size=1)
    wrapper = flashinfer.BatchDecodeWithPagedKVCacheWrapper(workspace(), "HND")
    wrapper.begin_forward(*pages, *SIZES, 1, data_type=torch.float16)
    for cache in (k[:, 0], v[:, 0]), torch.cat([k, v], 1):
        batch.check(natural(wrapper.run_return_lse(torch.cat(batch.q), cache)))


@pytest.mark.parametrize("options", [{"fixed_split_size": 64}, {"disable_split_kv": True}], ids=str)
def test_fixed_splits_ask_for_batch_invariance(ops, flashinfer, monkeypatch, options):
    seen = []
    monkeypatch.setattr(ops._attention, "attend", lambda call, _: seen.append(call.tuning.batch_invariant))
    for given in options, {"fixed_split_size": -1}:
        wrapper, arguments = planned(flashinfer, "Decode", batch_for("Decode"), **given)
        wrapper.run(*arguments)
    assert seen == [True, False]


def test_a_cascade_joins_a_shared_prefix_to_each_request(flashinfer):
    parts = Batch("cpu", [(0, 9), (2, 5), (3, 3)])
    cache, (indptr, indices, last) = listed(parts)
    levels = [
        (ints([0, 5], "cpu"), indptr[:2], indices, last[:1]),
        (ints([0, 2, 5], "cpu"), indptr[1:], indices, last[1:]),
    ]
    wrapper = flashinfer.MultiLevelCascadeAttentionWrapper(2, workspace())
    wrapper.plan(*map(list, zip(*levels, strict=True)), *SIZES, PAGE, causal=True)
    outs = wrapper.run(torch.cat(parts.q), cache).split([2, 3])
    for out, q, k, v in zip(outs, parts.q[1:], parts.k[1:], parts.v[1:], strict=True):
        k = torch.cat([parts.k[0], k])
        reference.check(out, None, q, k, torch.cat([parts.v[0], v]), visible=reference.band(len(q), len(k), right=0))


@pytest.mark.parametrize("kind", ["Decode", "Prefill"])
def test_a_prefix_in_plain_tensors_joins_each_request(flashinfer, kind):
    batch = Batch("cpu", [(1, 5), (1, 3)] if kind == "Decode" else [(2, 5), (3, 3)])
    prefix = Batch("cpu", [(0, 9)])
    cache, pages = listed(batch)
    wrapper = getattr(flashinfer, f"Batch{kind}WithSharedPrefixPagedKVCacheWrapper")(workspace())
    tensors = torch.cat(batch.q), prefix.k[0], prefix.v[0], cache
    scale = None
    if kind == "Decode":
        wrapper.begin_forward(*pages, *SIZES, PAGE)
        outs = wrapper.forward(*tensors)
    else:
        scale = 0.4
        wrapper.begin_forward(running_sum(batch.q_lens, "cpu"), *pages, *SIZES, PAGE)
        outs = wrapper.forward(*tensors, causal=True, sm_scale=scale)
    for out, q, k, v in zip(outs.split(list(batch.q_lens)), batch.q, batch.k, batch.v, strict=True):
        k = torch.cat([prefix.k[0], k])
        v = torch.cat([prefix.v[0], v])
        reference.check(out, None, q, k, v, scale=scale, visible=reference.band(len(q), len(k), right=0))


class Graph:
    """A CUDA graph of `run`. On the CPU, a repeat with the very tensors and options that the first plan left."""

    def __init__(self, wrapper, run):
        self.result = run()
        self.wrapper = wrapper
        self.run = run
        self.plan = wrapper._last_plan
        self.graph = None
        if self.result[0].is_cuda:
            self.graph = torch.cuda.CUDAGraph()
            with torch.cuda.graph(self.graph):
                self.result = run()

    def replay(self):
        if self.graph is not None:
            self.graph.replay()
            return self.result
        self.wrapper._last_plan = self.plan
        return self.run()


on_each_device = pytest.mark.parametrize("place", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])


def index_buffers(place, *sizes):
    return [torch.full((size,), -7, dtype=torch.int32, device=place) for size in sizes]


def fill(buffers, values):
    for buffer, value in zip(buffers, values, strict=True):
        buffer[: len(value)] = value


@on_each_device
@pytest.mark.parametrize("is_fast", [False, True])
def test_a_decode_graph_follows_later_plans(flashinfer, place, is_fast):
    buffers = index_buffers(place, 4, 2000, 3)
    wrapper = flashinfer.CUDAGraphBatchDecodeWithPagedKVCacheWrapper(workspace(place), *buffers)
    q = torch.zeros(3, 4, 32, dtype=torch.float16, device=place)
    pools = torch.zeros(2, 900, PAGE, 2, 32, dtype=torch.float16, device=place).unbind()
    wrapper.plan(*listed(Batch(place, [(1, 1)] * 3))[1], *SIZES, PAGE)
    graph = Graph(wrapper, lambda: wrapper.run(q, pools, return_lse=True))
    for lengths in [3000, 0, 5], [8, 130, 77]:
        batch = Batch(place, [(1, length) for length in lengths])
        cache, pages = listed(batch, device="cpu")
        fill([q, *pools], [torch.cat(batch.q), *cache])
        if is_fast:
            fill(buffers, pages)
            functools.partial(flashinfer.fast_decode_plan, wrapper)(*(x * 0 for x in pages), *SIZES, PAGE)
        else:
            wrapper.plan(*pages, *SIZES, PAGE)
        batch.check(natural(graph.replay()))


@on_each_device
@each_prefill
def test_a_prefill_graph_follows_later_plans_and_masks(flashinfer, place, kind):
    masks = {"custom_mask_buf": torch.zeros(40, dtype=torch.uint8, device=place)}
    q = torch.zeros(9, 4, 32, dtype=torch.float16, device=place)
    pools = torch.zeros(2, 50, PAGE, 2, 32, dtype=torch.float16, device=place).unbind()
    if kind == "Paged":
        buffers = index_buffers(place, 3, 3, 20, 2)
        wrapper = flashinfer.BatchPrefillWithPagedKVCacheWrapper(workspace(place), "NHD", True, *buffers, **masks)
        arguments = (q, pools)
    else:
        buffers = index_buffers(place, 3, 3)
        wrapper = flashinfer.BatchPrefillWithRaggedKVCacheWrapper(workspace(place), "NHD", True, *buffers, **masks)
        arguments = (q, *(pool.flatten(0, 1) for pool in pools))

    graph = None
    for lengths in [(1, 1), (1, 2)], [(3, 21), (5, 7)], [(0, 4), (9, 30)]:
        batch = Batch(place, lengths)
        own, flat = random_masks(batch)
        queries = running_sum(batch.q_lens, place)
        if kind == "Paged":
            cache, pages = listed(batch)
            fill([q, *pools], [torch.cat(batch.q), *cache])
            wrapper.plan(queries, *pages, *SIZES, PAGE, custom_mask=flat)
        else:
            fill(arguments, map(torch.cat, (batch.q, batch.k, batch.v)))
            wrapper.plan(queries, running_sum(batch.kv_lens, place), *SIZES, custom_mask=flat)
        graph = graph or Graph(wrapper, lambda: wrapper.run(*arguments, return_lse=True))
        result = [x[: sum(batch.q_lens)] for x in natural(graph.replay())]
        batch.check(result, each=lambda index, *_, own=own: {"visible": own[index]})


def test_a_plan_that_does_not_fit_a_graph_leaves_its_buffers_alone(flashinfer):
    buffers = index_buffers("cpu", 3, 3, 4, 2)
    wrapper = flashinfer.BatchPrefillWithPagedKVCacheWrapper(workspace(), "NHD", True, *buffers, max_total_num_rows=4)
    for message, lengths, options in [
        ("qo_indptr_buf has 3 entries", [(1, 1)], {}),
        ("paged_kv_indices_buf has 4 entries", [(1, 9), (1, 9)], {}),
        ("max_total_num_rows", [(4, 4), (1, 1)], {}),
        ("custom_mask_buf", [(1, 1), (1, 1)], {"custom_mask": torch.ones(2, dtype=torch.bool)}),
    ]:
        batch = Batch("cpu", lengths)
        with pytest.raises(ValueError, match=message):
            wrapper.plan(running_sum(batch.q_lens, "cpu"), *listed(batch)[1], *SIZES, PAGE, **options)
    assert (torch.cat(buffers) == -7).all()
    with pytest.raises(ValueError, match="paged_kv_indptr_buffer must be given"):
        flashinfer.BatchDecodeWithPagedKVCacheWrapper(workspace(), use_cuda_graph=True)


@pytest.mark.parametrize("mode", ["ROPE_LLAMA", "ALIBI"])
def test_neither_plan_nor_run_reads_the_device(flashinfer, mode):
    """Tensors on the meta device have no values to read."""
    empty = functools.partial(torch.empty, device="meta")
    lists = [empty(size, dtype=torch.int32) for size in (3, 3, 5, 2)]
    wrapper = flashinfer.BatchPrefillWithPagedKVCacheWrapper(workspace("meta"))
    wrapper.plan(
        *lists, *SIZES, PAGE, custom_mask=empty(9, dtype=torch.bool), pos_encoding_mode=mode, q_data_type="float32"
    )
    out, lse = wrapper.run_return_lse(empty(7, 4, 32), empty(6, 2, PAGE, 2, 32))
    assert (out.shape, lse.shape) == ((7, 4, 32), (7, 4))


@pytest.mark.parametrize(
    ("kind", "option", "value"),
    [
        ("Paged", "prefix_len_ptr", torch.zeros(5)),
        ("Paged", "seq_lens_q", torch.ones(5, dtype=torch.int32)),
        ("Ragged", "v_indptr", torch.zeros(6, dtype=torch.int32)),
        ("Ragged", "use_token_head_sf", True),
        ("Decode", "v_sf_swizzled", True),
    ],
)
def test_an_option_of_plan_that_we_lack_is_named(flashinfer, kind, option, value):
    with pytest.raises(NotImplementedError, match=option):
        planned(flashinfer, kind, batch_for(kind), **{option: value})


@each_wrapper
def test_run_refuses_what_differs_from_the_plan(flashinfer, kind):
    wrapper, (q, *kv) = planned(flashinfer, kind, batch_for(kind), has_sinks=False)
    for error, message, call in [
        (ValueError, "q_data_type", lambda: wrapper.run(q.bfloat16(), *kv)),
        (ValueError, "q must have shape", lambda: wrapper.run(q[:, :2], *kv)),
        (ValueError, "sinks must be None", lambda: wrapper.run(q, *kv, sinks=torch.zeros(4))),
        (NotImplementedError, "kv_cache_sf", lambda: wrapper.run(q, *kv, kv_cache_sf=q)),
        (NotImplementedError, "args", lambda: wrapper.run(q, *kv, q)),
        (NotImplementedError, "jit_args", lambda: type(wrapper)(workspace(), jit_args=[])),
        (RuntimeError, "plan must be called", lambda: type(wrapper)(workspace()).run(q, *kv)),
    ]:
        with pytest.raises(error, match=message):
            call()
