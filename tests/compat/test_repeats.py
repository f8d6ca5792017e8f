"""A drop-in repeats the launches of an earlier call only if no torch op computes any of its inputs or results."""

import functools
import types

import pytest
import torch

from batches import ints


@pytest.fixture
def repeats(ops, monkeypatch):
    """On a card that starts nothing, runs a call twice. Tells whether the second skipped even building its record."""
    pytest.importorskip("triton")
    driver = ops._runtime.driver
    compiled = types.SimpleNamespace(run=lambda *arguments: None, function=0, packed_metadata=())

    def launch(kernel, programs, device, /, **arguments):
        if driver.this_thread.tape is not None:
            driver.this_thread.tape.launches.append(driver.Launch(kernel, programs, arguments, compiled))

    monkeypatch.setattr(ops._runtime.dispatch, "uses_triton", lambda tensor: True)
    monkeypatch.setattr(driver, "allocate", lambda *layout: torch.empty_strided(*layout[:2], dtype=layout[2]))
    monkeypatch.setattr(driver, "launch", launch)
    monkeypatch.setattr(driver, "current_stream", lambda tensor: 0)
    built = []
    attend = ops._attention.attend
    monkeypatch.setattr(ops._attention, "attend", lambda *arguments: (built.append(True), attend(*arguments)))

    def run(call):
        built.clear()
        call()
        call()
        return len(built) == 1

    run.built = built
    return run


def qkv():
    return [torch.zeros(3, heads, 16, dtype=torch.float16) for heads in (4, 2, 2)]


def test_extend(ops, repeats):
    q, k, v = qkv()
    sums = ints([0, 3], "cpu")
    given = (q, k, v, q.clone(), k, v, sums, sums, ints([0, 1, 2], "cpu"), None, True, None, 3)
    assert repeats(lambda: ops.extend_attention_fwd(*given))
    assert not repeats(lambda: ops.extend_attention_fwd(q, k, v, q, *given[4:]))

    sglang = ops.compat.sglang.extend_attention_fwd
    lse = torch.zeros(3, 4)
    assert repeats(lambda: sglang(*given, None, None, lse_extend=lse))
    narrow = lse.half()
    assert not repeats(lambda: sglang(*given, None, None, lse_extend=narrow))


def test_flash_attn(ops, repeats):
    q, k, v = qkv()
    sums = ints([0, 3], "cpu")
    table = ints([[0]], "cpu")
    assert repeats(lambda: ops.flash_attn_func(q[None], k[None], v[None], window_size=(1, 0), return_attn_probs=True))
    assert repeats(lambda: ops.flash_attn_varlen_func(q, k, v, sums, sums, 3, 3))
    assert not repeats(lambda: ops.flash_attn_varlen_func(q, k[None], v[None], sums, sums, 3, 3, block_table=table))


def test_flash_attn_over_a_cache(ops, repeats):
    q, k, v = (x[None] for x in qkv())
    cached = functools.partial(ops.compat.flash_attn_3.flash_attn_with_kvcache, cache_seqlens=ints([0], "cpu"))
    assert repeats(lambda: cached(q, k, v, page_table=ints([[0]], "cpu"), return_softmax_lse=True))
    assert not repeats(lambda: cached(q, k, v, k.clone(), v.clone()))
    assert not repeats(lambda: cached(q, k, v, qv=q.clone()))
    assert not repeats(lambda: cached(q, k, v, attention_chunk=2))

    fp8 = k.repeat(3, 1, 1, 1).to(torch.float8_e4m3fn)
    plain = functools.partial(ops.compat.flash_attn_3.flash_attn_func, q.repeat(3, 1, 1, 1), fp8, fp8)
    assert repeats(lambda: plain(k_descale=torch.ones(1).expand(3, 2), v_descale=torch.ones(2).expand(3, 2)))
    assert not repeats(lambda: plain(k_descale=torch.ones(3, 2)))
    assert not repeats(lambda: plain(v_descale=torch.ones(3, 2)))


def test_a_wrapper_repeats_the_launches_of_an_earlier_plan(ops, repeats):
    q = qkv()[0]
    cache = torch.zeros(9, 2, 4, 2, 16, dtype=torch.float16)
    wrapper = ops.compat.flashinfer.BatchDecodeWithPagedKVCacheWrapper(q)
    pages = iter([4, 5, 5, 5])

    def step(**options):
        count = next(pages)
        lists = [0, 1, 2, count], range(count), [1, 2, 3]
        wrapper.plan(*(ints(each, "cpu") for each in lists), 4, 2, 16, 4, **options)
        wrapper.run(q, cache, return_lse=True)

    assert repeats(step)
    assert not repeats(lambda: step(pos_encoding_mode="ROPE_LLAMA"))


def test_a_wrapper_does_not_repeat_a_plan_with_other_options(ops, repeats):
    q, k, v = qkv()
    sums = ints([0, 3], "cpu")
    wrapper = ops.compat.flashinfer.BatchPrefillWithRaggedKVCacheWrapper(q)
    for options in {}, {"causal": True}, {"sm_scale": 0.5}, {"custom_mask": torch.ones(9, dtype=torch.bool)}:
        wrapper.plan(sums, sums, 4, 2, 16, **options)
        assert repeats(lambda: wrapper.run(q, k, v))


def test_mla_is_repeated_only_while_the_parts_lie_side_by_side(ops, repeats, monkeypatch):
    mla = ops.compat.flashinfer.mla
    join = mla._pages.join_caches
    monkeypatch.setattr(mla._pages, "join_caches", lambda *parts: (repeats.built.append(True), join(*parts))[1])
    monkeypatch.setattr(ops._attention, "attend", ops._attention.op.attend)  # so that only joins are counted
    q, other_q = torch.zeros(2, 1, 4, 48, dtype=torch.float16)
    cache, other_cache = torch.zeros(2, 1, 4, 48, dtype=torch.float16)
    wrapper = mla.BatchMLAPagedAttentionWrapper(q)
    lists = (ints(each, "cpu") for each in ([0, 1], [0, 1], [0], [3]))
    wrapper.plan(*lists, 4, 32, 16, 4, True, 0.2, torch.float16, torch.float16)

    def run(rotary_q=q, rotary_cache=cache, **options):
        return lambda: wrapper.run(q[..., :32], rotary_q[..., 32:], cache[..., :32], rotary_cache[..., 32:], **options)

    assert repeats(run())
    assert not repeats(run(rotary_q=other_q))
    assert not repeats(run(rotary_cache=other_cache))
    assert not repeats(run(kpe_scale=0.5))


def test_a_norm_is_repeated_only_if_its_kernel_writes_the_result(ops, repeats, monkeypatch):
    norm = ops.compat.flashinfer.norm
    run = norm.RMS_NORM
    monkeypatch.setattr(norm, "RMS_NORM", lambda call: (repeats.built.append(True), run(call)))
    x, residual = torch.zeros(2, 3, 16).unbind()
    weight = torch.ones(16)
    assert repeats(lambda: norm.rmsnorm(x, weight, out=x))
    assert not repeats(lambda: norm.rmsnorm(x[:, :8], weight[:8], out=x[:, :8]))
    residual = residual.clone()
    assert repeats(lambda: norm.fused_add_rmsnorm(x, residual, weight))
    assert not repeats(lambda: norm.fused_add_rmsnorm(x[:, :8], residual[:, :8].clone(), weight[:8]))


@pytest.mark.parametrize(
    "options, is_repeated",
    [
        ({"return_lse": True}, True),
        ({"pos_encoding_mode": "ROPE_LLAMA"}, False),
        ({"pos_encoding_mode": "ALIBI", "return_lse": True}, False),
        ({"o_dtype": torch.float8_e4m3fn}, False),
        ({"scale_q": torch.ones(4)}, False),
    ],
    ids=str,
)
def test_flashinfer(ops, repeats, options, is_repeated):
    q, k, v = qkv()
    assert repeats(lambda: ops.compat.flashinfer.single_prefill_with_kv_cache(q, k, v, **options)) == is_repeated
