"""`extend_attention_fwd`, argument by argument."""

import inspect
import math

import pytest
import torch

import reference
from batches import Batch, filled, ints, poison, raw, running_sum

SHORT = [(4, 74), (1, 1), (0, 9), (7, 7), (3, 140)]  # new tokens, all tokens
TALL = [(130, 270), (70, 70)]
LENGTHS = pytest.mark.parametrize("lengths", [SHORT, TALL], ids=["short", "tall"])


class Extend(Batch):
    def __init__(self, device, lengths, cache_dtype=None, **options):
        super().__init__(device, lengths, **options)
        self.prefixes = [keys - new for new, keys in lengths]
        self.slots = torch.randperm(sum(self.prefixes) + 3, generator=self.generator)[3:].to(device)
        self.fresh, self.buffers = [], []
        for parts in self.k, self.v:
            dtype = cache_dtype or parts[0].dtype
            for part, prefix in zip(parts, self.prefixes, strict=True):
                part[:prefix] = part[:prefix].to(dtype).to(part.dtype)
            buffer = poison((len(self.slots) + 3, *parts[0].shape[1:]), dtype, device)
            raw(buffer)[self.slots] = raw(
                torch.cat([x[:n] for x, n in zip(parts, self.prefixes, strict=True)]).to(dtype)
            )
            self.buffers.append(buffer)
            self.fresh.append(torch.cat([x[n:] for x, n in zip(parts, self.prefixes, strict=True)]))

    def run(self, ops, causal=True, masks=None, longest=None, **options):
        q = torch.cat(self.q)
        out = poison((*q.shape[:2], self.v[0].shape[2]), q.dtype, self.device)
        sums = [running_sum(lengths, self.device) for lengths in (self.q_lens, self.prefixes)]
        flat = masks and torch.cat([mask.flatten() for mask in masks])
        starts = masks and running_sum([mask.numel() for mask in masks], self.device).long()
        arguments = (
            *self.fresh,
            out,
            *self.buffers,
            *sums,
            self.slots,
            flat,
            causal,
            starts,
            longest or max(self.q_lens),
        )
        assert ops.extend_attention_fwd(q, *arguments, **options) is None
        return out

    def expect(self, out, each, k_scale=1.0, v_scale=1.0):
        for index, own in enumerate(out.split(self.q_lens)):
            q, k, v = self.q[index], self.k[index].double(), self.v[index].double()
            k[: self.prefixes[index]] *= k_scale
            v[: self.prefixes[index]] *= v_scale
            reference.check(own, None, q, k, v, **each(index, len(q), len(k)))


def causal(index, queries, keys):
    return {"visible": reference.band(queries, keys, right=0)}


def test_signature_is_the_originals(ops):
    assert " ".join(inspect.signature(ops.extend_attention_fwd).parameters) == (
        "q_extend k_extend v_extend o_extend k_buffer v_buffer qo_indptr kv_indptr kv_indices custom_mask is_causal "
        "mask_indptr max_len_extend sm_scale logit_cap skip_prefix_custom_mask config k_scale v_scale "
        "sliding_window_size sinks window_kv_offsets xai_temperature_len force_v2_prefill"
    )


@pytest.mark.gpu
@pytest.mark.parametrize("longest", [1, 128, 130, 400, 10**9])
def test_a_wrong_max_len_extend_changes_no_result(ops, longest):
    lengths = [(400, 900), (0, 30), (128, 128), (1, 600), (257, 300)]
    batch = Extend(torch.device("cuda"), lengths, heads=(4, 2), dims=(128, 128))
    batch.expect(batch.run(ops, longest=longest), causal)


def test_one_request_of_many_tiles_among_decodes(ops, device):
    batch = Extend(device, [(1, 9)] * 3 + [(17, 70), (0, 4), (8, 8), (9, 90)] + [(1, 40)] * 4, heads=(4, 1))
    batch.expect(batch.run(ops), causal)


@LENGTHS
@pytest.mark.parametrize("is_causal", [False, True])
@pytest.mark.parametrize("window", [-1, 0, 1, 127])
def test_causal_and_window(ops, device, lengths, is_causal, window):
    batch = Extend(device, lengths, heads=(2, 1))
    out = batch.run(ops, is_causal, sliding_window_size=window)
    left, right = window if window > 0 else None, 0 if is_causal else None
    batch.expect(out, lambda i, n, m: {"visible": reference.band(n, m, left, right)})


@pytest.mark.kernels_ci
@pytest.mark.parametrize("lengths", [SHORT, [(3, 700)]], ids=["batch", "alone"])
@pytest.mark.parametrize("scales", [{"k_scale": 4.0}, {"v_scale": 0.25}, {"k_scale": 0.25, "v_scale": 2.0}], ids=str)
def test_scales_cover_only_the_fp8_prefix(ops, device, lengths, scales):
    batch = Extend(device, lengths, cache_dtype=torch.float8_e4m3fn)
    given = {name: torch.tensor([x], device=device) if len(scales) == 2 else x for name, x in scales.items()}
    batch.expect(batch.run(ops, **given), causal, **scales)


def test_scaled_prefix_beside_an_unscaled_token(ops, device):
    q = torch.zeros(1, 1, 16, dtype=torch.float16, device=device)
    q[..., 0] = 1
    cached, two, out, sums = (
        filled([2], device).to(torch.float8_e4m3fn),
        filled([2], device),
        q * 0,
        ints([0, 1], device),
    )
    arguments = q, q * 0, two, out, cached, cached, sums, sums, sums[:1], None, True, None, 1
    ops.extend_attention_fwd(*arguments, sm_scale=math.log(3), k_scale=0.5, v_scale=4.0)
    assert (out == 6.5).all()


@LENGTHS
def test_cap_then_temperature_with_sinks(ops, device, lengths):
    batch = Extend(device, lengths)
    sinks = batch.randn(4).bfloat16() + 3
    out = batch.run(ops, sm_scale=0.6, logit_cap=3.0, xai_temperature_len=4, sinks=sinks, k_scale=2.0)

    def each(index, queries, keys):
        factor = torch.tensor([math.log2(t) / 2 if t > 4 else 1.0 for t in range(keys - queries, keys)])[:, None]
        return causal(index, queries, keys) | {"scale": 0.6, "softcap": 3.0, "factor": factor, "sinks": sinks}

    batch.expect(out, each, k_scale=2.0)


@LENGTHS
@pytest.mark.parametrize("skip_prefix", [False, True])
@pytest.mark.parametrize("window", [-1, 50])
def test_mask_replaces_causal_and_has_offsets_only_with_a_window(ops, device, lengths, skip_prefix, window):
    batch = Extend(device, lengths, heads=(2, 1))
    offsets = [5 * index + 2 for index in range(len(lengths))]
    used = offsets if window > 0 else [0] * len(lengths)
    masks = [batch.randn(n, offset + m) > 0.3 for (n, m), offset in zip(lengths, used, strict=True)]
    options = {"skip_prefix_custom_mask": skip_prefix, "window_kv_offsets": ints(offsets, device)}
    out = batch.run(ops, True, masks, sliding_window_size=window, **options)

    def each(index, queries, keys):
        visible = masks[index][:, used[index] :].cpu().clone()
        visible[:, : keys - queries] |= skip_prefix
        return {"visible": visible & reference.band(queries, keys, window if window > 0 else None)}

    batch.expect(out, each)


def test_int8_mask_with_a_window_and_no_offsets(ops, device):
    batch = Extend(device, [(5, 30)])
    mask = (batch.randn(5, 30) > 0).to(torch.int8) * -2
    out = batch.run(ops, True, [mask], sliding_window_size=9, skip_prefix_custom_mask=False)
    batch.expect(out, lambda i, n, m: {"visible": (mask.cpu() != 0) & reference.band(n, m, 9)})


def test_no_prefix_at_all(ops, device):
    batch = Extend(device, [(5, 5), (2, 2)])
    batch.buffers = [buffer[:0] for buffer in batch.buffers]
    batch.expect(batch.run(ops), causal)


def test_tuning_arguments_and_zero_scale_change_nothing(ops, device):
    batch = Extend(device, SHORT)
    tuned = batch.run(ops, sm_scale=0.0, config={"BLOCK_M": 64, "USE_MLS": True}, force_v2_prefill=True)
    assert torch.equal(tuned, batch.run(ops))


@pytest.mark.parametrize("keys", [9, 900])
def test_rows_outside_the_batch_are_left_alone(ops, device, keys):
    v, out = filled([1] * keys, device), filled([7] * 6, device)
    sums, slots = ints([0, keys], device), torch.arange(keys, device=device)
    ops.extend_attention_fwd(v[:6], v[:6], v[:6], out, v, v, ints([1, 4], device), sums, slots, None, True, None, 1)
    assert out[:, 0, 0].tolist() == [7, 1, 1, 1, 7, 7]


def test_short_mask_hides_what_it_lacks_and_debug_mode_says_so(ops, device, monkeypatch):
    v, out, sums = filled([1, 3], device), filled([7, 7], device), ints([0, 2], device)
    mask = torch.ones(9, dtype=torch.bool, device=device)[:3]
    arguments = v * 0, v, v, out, v, v, sums, sums * 0, sums[:0], mask, True, sums, 2
    ops.extend_attention_fwd(*arguments)
    assert out[:, 0, 0].tolist() == [2, 1]
    monkeypatch.setenv("INFER_OPS_DEBUG", "1")
    with pytest.raises(ValueError, match="custom_mask must have at least 4 elements, got 3"):
        ops.extend_attention_fwd(*arguments)
