"""`compat.sglang.extend_attention_fwd`: SGLang's order, and what it adds to aiter's function."""

import math

import pytest
import torch

import reference
from batches import Batch, ints, poison, running_sum

PREFIXES, NEW = [11, 0, 4], [9, 6, 1]


class Requests(Batch):
    """Three requests with shuffled slots, and one more row of queries that belongs to none."""

    def __init__(self, device):
        super().__init__(device, [(new, prefix + new) for prefix, new in zip(PREFIXES, NEW, strict=True)])
        spare = self.randn(1, 4, 32).half()
        slots = torch.randperm(sum(PREFIXES), generator=self.generator).to(device)
        fresh, self.in_order, buffers = [], [], []
        for parts in self.k, self.v:
            fresh.append(torch.cat([x[n:] for x, n in zip(parts, PREFIXES, strict=True)] + [spare[:, :2]]))
            self.in_order.append(torch.cat([x[:n] for x, n in zip(parts, PREFIXES, strict=True)]))
            buffers.append(self.in_order[-1][slots.argsort()])
        q = torch.cat([*self.q, spare])
        self.out, self.lse = poison(q.shape, q.dtype, device), poison(q.shape[:2], torch.float32, device)
        self.arguments = {
            "q_extend": q, "k_extend": fresh[0], "v_extend": fresh[1], "o_extend": self.out,
            "k_buffer": buffers[0], "v_buffer": buffers[1],
            "qo_indptr": running_sum(NEW, device), "kv_indptr": running_sum(PREFIXES, device), "kv_indices": slots,
            "custom_mask": None, "is_causal": True, "mask_indptr": None, "max_len_extend": max(NEW),
            "k_scale": 1.0, "v_scale": 1.0,
        }  # fmt: skip

    def run(self, ops, **changes):
        ops.compat.sglang.extend_attention_fwd(**{**self.arguments, "lse_extend": self.lse, **changes})

    def expect(self, **options):
        assert self.out[-1].isnan().all() and self.lse[-1].isnan().all()
        self.check((self.out[:-1], self.lse[:-1]), **options)


@pytest.fixture
def requests(device):
    return Requests(device)


def random_masks(offsets, device):
    generator = torch.Generator().manual_seed(1)
    shapes = [(new, offset + prefix + new) for offset, prefix, new in zip(offsets, PREFIXES, NEW, strict=True)]
    masks = [torch.rand(shape, generator=generator) < 0.6 for shape in shapes]
    flat = torch.cat([mask.flatten() for mask in masks]).to(device, torch.int8)
    return masks, {"custom_mask": flat, "mask_indptr": running_sum([mask.numel() for mask in masks], device)}


def test_positional_order(ops, requests, device):
    offsets, sinks = [3, 0, 2], requests.randn(4)
    masks, given = random_masks(offsets, device)
    first = {**requests.arguments, **given, "k_scale": 0.5, "v_scale": 2.0}.values()
    rest = (
        0.3,
        2.0,
        False,
        6,
        sinks,
        ints(offsets, device),
        4,
        requests.lse,
        False,
        False,
        16,
        None,
        None,
        NEW,
        False,
        True,
    )
    assert ops.compat.sglang.extend_attention_fwd(*first, *rest) is None

    for k, v, prefix in zip(requests.k, requests.v, PREFIXES, strict=True):
        k[:prefix] *= 0.5
        v[:prefix] *= 2

    def each(index, queries, keys):
        factor = torch.arange(keys - queries, keys)[:, None].clamp_min(4).log() / math.log(4)
        return {"visible": masks[index][:, offsets[index] :] & reference.band(queries, keys, 6), "factor": factor}

    requests.expect(scale=0.3, softcap=2.0, sinks=sinks, each=each)


@pytest.mark.parametrize("causal", [True, False])
@pytest.mark.parametrize("window", [0, 2])
def test_the_window_is_two_sided_unless_causal(ops, requests, causal, window):
    requests.run(ops, is_causal=causal, sliding_window_size=window, sm_scale=0.0)
    requests.expect(causal=causal, window=window + 1 if window else None)


@pytest.mark.parametrize("skipped", ["prefix", "extend"])
def test_a_skipped_part_keeps_its_positions(ops, requests, skipped):
    nothing = requests.arguments["k_extend"][:0]
    unread = {"k_extend": nothing, "v_extend": nothing} if skipped == "extend" else {}
    requests.run(ops, sliding_window_size=5, **{f"skip_{skipped}": True}, **unread)

    def each(index, queries, keys):
        kept = (torch.arange(keys) < PREFIXES[index]) == (skipped == "extend")
        return {"visible": kept & reference.band(queries, keys, 5, 0)}

    requests.expect(each=each)


def test_identity_indices_and_a_strided_lse(ops, requests, device):
    requests.lse = poison((4, len(requests.out)), torch.float32, device).T
    requests.run(ops, k_buffer=requests.in_order[0], v_buffer=requests.in_order[1], identity_kv_indices=True)
    requests.expect(causal=True)


def test_block_boundaries(ops, requests, device):
    bounds = [(14, 18), (-1, 5), (2, 5)]
    requests.run(ops, block_boundaries=ints(bounds, device))

    def each(index, queries, keys):
        (state, question), key, query = bounds[index], torch.arange(keys), torch.arange(keys - queries, keys)[:, None]
        return {"visible": (key <= query) | (state >= 0) & ((key < state) | (query >= state) & (key < question))}

    requests.expect(each=each)


def test_a_mask_spares_the_prefix_and_turns_boundaries_off(ops, requests, device):
    masks, given = random_masks([0, 0, 0], device)
    requests.run(ops, block_boundaries=ints([(14, 18)] * 3, device), window_kv_offsets=ints([1, 2, 3], device), **given)
    requests.expect(each=lambda index, _, keys: {"visible": masks[index] | (torch.arange(keys) < PREFIXES[index])})


def test_compiles_as_one_graph(ops):
    requests = Requests("cpu")
    compiled = torch.compile(ops.compat.sglang.extend_attention_fwd, fullgraph=True, backend="aot_eager")
    compiled(**requests.arguments, lse_extend=requests.lse, sliding_window_size=3)
    requests.expect(causal=True, window=4)


@pytest.mark.parametrize(
    ("name", "value", "error"),
    [
        ("score_mod", abs, NotImplementedError),
        ("aux_tensors", [torch.ones(1)], NotImplementedError),
        ("kv_indices", None, TypeError),
        ("lse_extend", torch.zeros(4, 17), ValueError),
        ("block_boundaries", torch.zeros(2, 2, dtype=torch.int32), ValueError),
        ("page_size", 0, ValueError),
    ],
)
def test_bad_arguments(ops, name, value, error):
    with pytest.raises(error, match=name):
        Requests("cpu").run(ops, **{name: value})


def decode(ops, batch, *arguments, **options):
    """On shuffled slots, and with more room in `kv_indptr` than the batch takes, as in SGLang."""
    k, v, table, _ = batch.pages(1)
    slots = torch.cat([row[:length] for row, length in zip(table, batch.kv_lens, strict=True)])
    bounds = running_sum([*batch.kv_lens, 0], batch.device)
    q = torch.cat(batch.q)
    out = q.new_empty(len(q), q.shape[1], v.shape[3])
    scratch = None, None, None, 8
    ops.compat.sglang.decode_attention_fwd(q, k[:, 0], v[:, 0], out, bounds, slots, *scratch, *arguments, **options)
    return out


def test_decode(ops, device):
    batch = Batch(device, [(1, 21), (1, 0), (1, 5)])
    lse = torch.empty(3, 4, device=device)
    out = decode(ops, batch, 0.1, 2.0, 0.5, logit_cap=1.5, xai_temperature_len=4, lse_out=lse)

    def temperature(index, queries, keys):
        return {"factor": torch.tensor(max(keys - 1, 4)).log2() / 2}

    batch.check((out, lse), k_scale=2.0, v_scale=0.5, scale=0.1, softcap=1.5, each=temperature)


def test_decode_of_latents_with_sinks(ops):
    batch = Batch("cpu", [(1, 9)], heads=(4, 1), dims=(48, 32))
    sinks = batch.randn(4)
    out = decode(ops, batch, 0.1, 1.0, 1.0, sinks=sinks, has_mla=True)
    reference.check(out, None, batch.q[0], batch.k[0], batch.k[0][..., :32], scale=0.1, sinks=sinks)
    for name, value in ("lse_out", torch.empty(1, 4)), ("gate_sink", (out, sinks)):
        with pytest.raises(NotImplementedError, match=name):
            decode(ops, batch, 0.1, 1.0, 1.0, sinks=sinks, **{name: value})
