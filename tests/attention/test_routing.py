"""Which kernel a call reaches on an H100. Nothing is compiled or launched."""

import dataclasses
import importlib

import pytest
import torch

from batches import ints

INDEX = ints([0, 256], "cpu")
FLOATS = torch.ones(16)
EVERY_KERNEL = {"prefill": "hopper", "latent": "latent"}
NOT_LATENT = {"prefill": "hopper", "latent": "portable"}
ONLY_PORTABLE = {"prefill": "portable", "latent": "portable"}

# For each optional field: a value that is not its default, and the kernel that each kind of call then reaches.
FEATURES = {
    "queries.cu_seqlens": (INDEX, EVERY_KERNEL),
    "kv.cu_seqlens": (INDEX, EVERY_KERNEL),
    "kv.starts": (INDEX[:1], EVERY_KERNEL),
    "kv.lengths": (INDEX[1:], EVERY_KERNEL),
    "kv.page_table": (INDEX[None, :1], EVERY_KERNEL),
    "kv.k_factor": (2.0, ONLY_PORTABLE),
    "kv.v_factor": (2.0, ONLY_PORTABLE),
    "kv.k_scale": (FLOATS[:1], ONLY_PORTABLE),
    "kv.v_scale": (FLOATS[:1], ONLY_PORTABLE),
    "visibility.left": (200, EVERY_KERNEL),
    "visibility.right": (0, EVERY_KERNEL),
    "visibility.skip_cached": (True, ONLY_PORTABLE),
    "visibility.skip_fresh": (True, ONLY_PORTABLE),
    "visibility.boundaries": (INDEX[None], ONLY_PORTABLE),
    "visibility.key_ranges": (INDEX[None, None], NOT_LATENT),
    "visibility.tree_mask": (INDEX.long(), NOT_LATENT),
    "visibility.mask": (FLOATS.bool(), NOT_LATENT),
    "visibility.mask_starts": (INDEX, NOT_LATENT),
    "visibility.mask_offsets": (INDEX, NOT_LATENT),
    "visibility.mask_bits": (True, NOT_LATENT),
    "visibility.mask_cached": (False, NOT_LATENT),
    "scoring.softcap": (30.0, NOT_LATENT),
    "scoring.sinks": (FLOATS, NOT_LATENT),
    "scoring.alibi_slopes": (FLOATS[None], NOT_LATENT),
    "scoring.alibi_signed": (True, ONLY_PORTABLE),
    "scoring.xai_length": (9, ONLY_PORTABLE),
    "outputs.own_out": (True, EVERY_KERNEL),
    "outputs.lse": (FLOATS, EVERY_KERNEL),
    "outputs.clear_padding": (False, EVERY_KERNEL),
    "outputs.carry": (FLOATS, NOT_LATENT),
    "outputs.carry_lse": (FLOATS, NOT_LATENT),
    "tuning.batch_invariant": (True, EVERY_KERNEL),
    "tuning.num_splits": (1, EVERY_KERNEL),
    "tuning.scratch_bytes": (0, EVERY_KERNEL),
}


@pytest.fixture
def core(ops):
    return importlib.import_module(f"{ops.__name__}._attention")


@pytest.fixture
def route(core, monkeypatch):
    """The name of the kernel that a call gets."""
    monkeypatch.setattr(core.routing.hopper, "is_available", lambda: True)
    return lambda call, arch=90: core.routing.choose(call, core.routing.Card(arch, 132, 232_448)).name


def plain_call(core, kind):
    qk_dim, v_dim = {"prefill": (128, 128), "latent": (576, 512)}[kind]
    q = torch.empty(1, 256, 16, qk_dim, dtype=torch.bfloat16)
    k = torch.empty(1, 256, 1, qk_dim, dtype=torch.bfloat16)
    return core.dense(q, k, k[..., :v_dim], out=q.new_empty(1, 256, 16, v_dim))


@pytest.mark.parametrize("kind", ["prefill", "latent"])
@pytest.mark.parametrize("feature", FEATURES)
def test_each_feature_reaches_its_kernel(core, route, feature, kind):
    value, kernels = FEATURES[feature]
    call = plain_call(core, kind)
    assert call.features == set()
    record, field = feature.split(".")
    setattr(getattr(call, record), field, value)
    assert call.features == {feature}
    assert route(call) == kernels[kind]
    assert route(call, arch=80) == "portable"


@pytest.mark.parametrize("kind", ["prefill", "latent"])
def test_fresh_keys_reach_both_of_hoppers_kernels(core, route, kind):
    call = plain_call(core, kind)
    call.kv.page_table = INDEX[None, :1]
    call.kv.fresh_k = call.kv.k
    call.kv.fresh_v = call.kv.v
    assert route(call) == EVERY_KERNEL[kind]


@pytest.mark.parametrize("arch", [80, 90])
def test_a_4_bit_cache_reaches_its_own_kernel_or_is_expanded(core, route, arch):
    call = plain_call(core, "prefill")
    call.kv.sealed = call.kv.open_table = INDEX
    assert route(call, arch) == "expand"
    call.queries.q = call.queries.q[:, :64]
    assert route(call, arch) == "int4"
    call.scoring.xai_length = 9
    with pytest.raises(NotImplementedError, match="no attention kernel"):
        route(call, arch)
    call.scoring.xai_length = 0
    call.kv.fresh_k = call.kv.fresh_v = call.kv.k
    assert route(call, arch) == "expand"


def test_a_long_prefill_over_fp8_is_expanded_on_hopper(core, route):
    k = torch.empty(4096, 8, 128, dtype=torch.float8_e4m3fn)
    long, short = (core.dense(torch.empty(tokens, 32, 128, dtype=torch.bfloat16), k, k) for tokens in (512, 64))
    assert (route(long), route(short), route(long, arch=89)) == ("expand", "portable", "portable")


def test_the_portable_kernel_lists_every_field_but_those_of_int4_and_no_kernel_lists_another(core):
    fields = set()
    for record in dataclasses.fields(core.AttentionCall):
        fields.update(name for name, _, _ in core.call.optional_fields(record.name, record.type))
    assert core.routing.PORTABLE.features == fields - {"kv.sealed", "kv.open_table"}
    assert all(kernel.features <= fields for kernel in core.routing.KERNELS)


@pytest.mark.parametrize("kind", ["prefill", "latent"])
@pytest.mark.parametrize("name", ["kv", "visibility", "scoring"])
def test_a_field_that_no_kernel_lists_is_refused(core, route, kind, name):
    call = plain_call(core, kind)
    old = getattr(call, name)
    extended = dataclasses.make_dataclass("Extended", [("novelty", float, 0.0)], bases=(type(old),))
    new = extended(**{field.name: getattr(old, field.name) for field in dataclasses.fields(old)})
    setattr(call, name, new)
    assert route(call) == EVERY_KERNEL[kind]
    new.novelty = 1.0
    with pytest.raises(NotImplementedError, match=f"supports {name}.novelty"):
        route(call)
