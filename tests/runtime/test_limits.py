"""The size limits of docs/conventions.md. Meta tensors have no memory, so the largest sizes cost nothing."""

import pytest
import torch


def floats(*shape):
    return torch.empty(*shape, device="meta")


def ints(*shape):
    return torch.empty(*shape, dtype=torch.int64, device="meta")


def attend(ops, queries=1, heads=1, keys=1, dim=8, **options):
    return ops.attention(floats(queries, heads, dim), floats(keys, 1, dim), floats(keys, 1, dim), **options)


def mass(ops, dim):
    return ops.scores.attention_mass(floats(1, 1, 1, dim), floats(1, 1, 1, dim), floats(1, 1, 1))


def compress(ops, keys=1, keep=1, dim=8):
    return ops.compress_kv(floats(1, keys, 1, dim), floats(1, keys, 1, dim), floats(1, 1, keys), keep)


def indexed(ops, rows):
    return ops.compat.flashinfer.sampling.sampling_from_probs(floats(rows, 8), ints(1), seed=0)


# The largest size, and a call of a given size.
LIMITS = {
    "head dim": (576, lambda ops, n: attend(ops, dim=n)),
    "queries times heads": (2**30 - 2, lambda ops, n: attend(ops, heads=n)),
    "queries plus keys": (2**30 - 2, lambda ops, n: attend(ops, keys=n - 1)),
    "splits": (256, lambda ops, n: attend(ops, num_splits=n)),
    "tree queries": (64, lambda ops, n: attend(ops, queries=n, causal=True, tree_mask=ints(n))),
    "merged dim": (8192, lambda ops, n: ops.merge_attention([floats(1, n)] * 2, [floats(1)] * 2)),
    "merged rows": (2**30 - 1, lambda ops, n: ops.merge_attention([floats(n, 1)] * 2, [floats(n)] * 2)),
    "vocabulary": (2**22, lambda ops, n: ops.sample(floats(1, n), seed=0)),
    "top_n": (1024, lambda ops, n: ops.sample(floats(1, 2000), seed=0, return_details=True, top_n=n)),
    "offset": (2**62, lambda ops, n: ops.sample(floats(1, 8), seed=0, offset=n)),
    "drafts": (255, lambda ops, n: ops.verify(floats(1, n + 1, 8), None, ints(1, n), seed=0)),
    "tree nodes": (64, lambda ops, n: ops.verify_tree(floats(1, n, 8), ints(1, n), ints(1, n), seed=0)),
    "indexed rows": (2**24, indexed),
    "padded tokens": (2**30, lambda ops, n: ops.unpad(ints(1, n), ints(1), token_num=1)),
    "packed tokens": (2**30, lambda ops, n: ops.get_padding_offset(ints(1, 1), ints(1), n)),
    "compressed keys": (2**24, lambda ops, n: compress(ops, keys=n)),
    "kept keys": (2**24, lambda ops, n: compress(ops, keep=n)),
    "compressed head dim": (576, lambda ops, n: compress(ops, dim=n)),
    "head dim of attention_mass": (256, mass),
}


@pytest.mark.parametrize("name", LIMITS)
def test_the_limit_is_accepted_and_one_more_is_refused(ops, name):
    largest, call = LIMITS[name]
    call(ops, largest)
    with pytest.raises(ValueError, match=rf"\b({largest}|{largest + 1})\b"):
        call(ops, largest + 1)


def test_sizes_are_refused_before_anything_is_allocated(ops):
    one = torch.ones(1, 1, 1, 512)
    with pytest.raises(ValueError, match="queries times heads"):
        ops.attention(one.expand(1, 2**31, 8, 512), one, one)
    huge = torch.ones(1, 1, dtype=torch.bool).expand(2**20, 2**20)
    with pytest.raises(ValueError, match="a padded batch holds at most"):
        ops.unpad(huge, mask=huge)
