"""`warmup`. That it reaches every variant is checked without a GPU too, in test_compile.py."""

import pytest
import torch

SHAPE = {"heads": 12, "kv_heads": 3, "head_dim": 128}


def test_it_leaves_the_generator_alone(ops, device):
    get_state = torch.cuda.get_rng_state if device.type == "cuda" else torch.get_rng_state
    state = get_state()
    assert ops.warmup(heads=2, kv_heads=1, head_dim=16, vocab_size=4096, device=device) is None
    assert torch.equal(get_state(), state)


@pytest.mark.parametrize(
    "options, error, message",
    [
        ({"heads": 7}, ValueError, "7 heads must be a positive multiple"),
        ({"head_dim": None}, TypeError, "head_dim must be an integer"),
        ({"page_size": 0}, ValueError, "page_size must be at least 1"),
        ({"window": 0}, ValueError, "window must be at least 1"),
        ({"index_dtype": torch.int16}, TypeError, "index_dtype"),
        ({"dtype": "bfloat16"}, TypeError, "^dtype must be one of torch.float16, .* got 'bfloat16'"),
        ({"dtype": torch.float64}, TypeError, "^dtype must be one of"),
        ({"kv_dtype": torch.float16}, TypeError, "kv_dtype must be one of torch.bfloat16, torch.float8"),
        ({"logits_dtype": torch.int32}, TypeError, "logits_dtype must be one of"),
        ({"device": "gpu"}, ValueError, "device must be one that torch can use on this machine, got 'gpu'"),
        ({"device": "cuda:99"}, ValueError, "device must be one that torch can use"),
        ({"device": 1.5}, TypeError, "device must be a torch.device or its name, got float"),
        ({"values_in_keys": True, "v_head_dim": 256}, ValueError, "v_head_dim must be at most"),
    ],
)
def test_bad_arguments(ops, options, error, message):
    with pytest.raises(error, match=message):
        ops.warmup(**SHAPE | {"device": "cpu"} | options)


@pytest.mark.gpu
def test_nothing_compiles_afterwards(ops, monkeypatch):
    import triton

    compiled = []
    monkeypatch.setattr(triton.knobs.runtime, "jit_post_compile_hook", lambda repr, **_: compiled.append(repr))
    ops.warmup(**SHAPE, vocab_size=5000)
    assert compiled
    compiled.clear()
    k, v = torch.ones(2, 4, 16, 3, 128, dtype=torch.bfloat16, device="cuda")
    for batch, queries, pages in (1, 1, 1), (3, 5, 70), (33, 1, 999), (1, 17, 5000), (5, 300, 40), (100, 7, 300):
        q = k.new_ones(batch, queries, 12, 128)
        table = torch.zeros(batch, pages, dtype=torch.int32, device="cuda")
        lengths, sums = table[:, 0] + 16 * pages, queries * torch.arange(batch + 1, dtype=torch.int32, device="cuda")
        ops.write_kv(k.new_ones(batch, 3, 128), k.new_ones(batch, 3, 128), k, v, sums[1:])
        assert ops.paged_attention(q, k, v, table, lengths).eq(1).all()
        assert ops.paged_attention(q.flatten(0, 1), k, v, table, lengths, cu_seqlens_q=sums).eq(1).all()
        ops.sample(k.new_ones(batch, 5000), 0.7, top_p=0.9)
    assert compiled == []
