"""A drop-in repeats the launches of an earlier call only if no torch op computes any of its inputs or results."""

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
