"""Random sequences, laid out for each of the attention functions with NaN in all the memory that they do not own."""

import copy
import itertools
import math

import torch

import reference

FP8 = (torch.float8_e4m3fn, torch.float8_e5m2, torch.float8_e4m3fnuz)


def ints(values, device, dtype=torch.int32):
    return torch.tensor(values, dtype=dtype, device=device)


def running_sum(lengths, device, start=0):
    return ints(list(itertools.accumulate(lengths, initial=start)), device)


def poison(shape, dtype, device):
    return torch.full(shape, math.nan, device=device).to(dtype)


def raw(tensor):
    """A view that every indexing op supports, even of fp8."""
    return tensor.view(torch.uint8) if tensor.dtype in FP8 else tensor


def filled(values, device, heads=1, dim=16, dtype=torch.float16):
    """[tokens, heads, dim], with each token's vector full of its value."""
    return torch.tensor(values, dtype=dtype, device=device)[:, None, None].repeat(1, heads, dim)


class Batch:
    """`lengths` holds (queries, keys) for each sequence. Each layout method returns packed `(out, lse)`."""

    def __init__(self, device, lengths, heads=(4, 2), dims=(32, 32), dtype=torch.float16, kv_dtype=None, seed=0):
        self.device, self.generator = device, torch.Generator().manual_seed(seed)
        self.q_lens, self.kv_lens = [n for n, _ in lengths], [m for _, m in lengths]
        self.q = [self.randn(n, heads[0], dims[0]).to(dtype) for n in self.q_lens]
        self.k, self.v = ([self.randn(m, heads[1], d).to(kv_dtype or dtype) for m in self.kv_lens] for d in dims)

    def randn(self, *shape):
        return torch.randn(shape, generator=self.generator).to(self.device)

    def _packed_call(self, function, *arguments, **options):
        q = torch.cat(self.q)
        out = poison((*q.shape[:2], self.v[0].shape[2]), options.pop("out_dtype", q.dtype), self.device)
        sums = running_sum(self.q_lens, self.device)
        return function(q, *arguments, cu_seqlens_q=sums, out=out, return_lse=True, **options)

    def packed(self, ops, **options):
        k, v = (torch.cat([raw(x) for x in parts]).view(parts[0].dtype) for parts in (self.k, self.v))
        return self._packed_call(ops.attention, k, v, cu_seqlens_k=running_sum(self.kv_lens, self.device), **options)

    def padded(self, ops, **options):
        """Batched keys with padding on both sides; batched queries too, if they are equally many."""
        starts = [3 * index % 7 for index in range(len(self.k))]
        k, v = (
            poison((len(x), max(self.kv_lens) + 9, *x[0].shape[1:]), x[0].dtype, self.device) for x in (self.k, self.v)
        )
        for index, (start, length) in enumerate(zip(starts, self.kv_lens, strict=True)):
            k[index, start : start + length], v[index, start : start + length] = self.k[index], self.v[index]
        options |= {"kv_starts": ints(starts, self.device), "kv_lens": ints(self.kv_lens, self.device)}
        if len(set(self.q_lens)) > 1:
            return self._packed_call(ops.attention, k, v, **options)
        return [x.flatten(0, 1) for x in ops.attention(torch.stack(self.q), k, v, return_lse=True, **options)]

    def pages(self, page_size):
        """Shuffled pages. Page 0 holds NaN, and is what unused table entries point at."""
        counts = [-(-length // page_size) for length in self.kv_lens]
        ids = (torch.randperm(sum(counts) + 2, generator=self.generator) + 1).to(self.device)
        table = torch.zeros(len(counts), max(counts) + 1, dtype=torch.int32, device=self.device)
        k, v = (poison((len(ids) + 1, page_size, *x[0].shape[1:]), x[0].dtype, self.device) for x in (self.k, self.v))
        for index, own in enumerate(ids[: sum(counts)].split(counts)):
            table[index, : len(own)] = own
            token = torch.arange(self.kv_lens[index], device=self.device)
            place = own[token // page_size], token % page_size
            raw(k)[place], raw(v)[place] = raw(self.k[index]), raw(self.v[index])
        return k, v, table, ints(self.kv_lens, self.device)

    def paged(self, ops, page_size=16, causal=False, **options):
        return self._packed_call(ops.paged_attention, *self.pages(page_size), causal=causal, **options)

    def key_ranges(self, kind):
        """Packed `[T, 2]`, and the `each` for `check` that says the same. They narrow the reach `left, right`."""
        parts = []
        for queries, keys in zip(self.q_lens, self.kv_lens, strict=True):
            position = torch.arange(keys - queries, keys)
            block = position.div(150, rounding_mode="floor") * 150
            ranges = {
                "blocks": (position * 0, torch.where(block % 300 == 0, block + 150, position + 1)),
                "chunks": (block, position + 1),
                "any": torch.randint(-20, keys + 20, (2, queries), generator=self.generator),
            }[kind]
            parts.append(torch.stack(list(ranges), 1))

        def each(index, queries, keys, left=None, right=None):
            key = torch.arange(keys)
            inside = (key >= parts[index][:, :1]) & (key < parts[index][:, 1:])
            return {"visible": inside & reference.band(queries, keys, left, right)}

        return torch.cat(parts).to(self.device), each

    def mask_in_blocks(self, heads):
        """Squares that are hidden, whole or random, the `each` for it, and a batch with NaN in a key that it hides."""
        shape = len(self.q), heads, max(self.q_lens), max(self.kv_lens)
        kinds = torch.randint(3, (*shape[:2], -(-shape[2] // 128), -(-shape[3] // 256)), generator=self.generator)
        kinds = kinds.repeat_interleave(128, 2).repeat_interleave(256, 3)[:, :, : shape[2], : shape[3]]
        mask = (kinds == 1) | ((kinds == 2) & (torch.rand(shape, generator=self.generator) < 0.5))
        mask[..., 37] = False

        def each(index, queries, keys, left=None, right=None):
            return {"visible": mask[index, :, :queries, :keys] & reference.band(queries, keys, left, right)}

        spoiled = copy.copy(self)
        spoiled.k, spoiled.v = ([x.clone() for x in parts] for parts in (self.k, self.v))
        for tensor in *spoiled.k, *spoiled.v:
            tensor[37:38] = torch.nan
        return mask.to(self.device), each, spoiled

    def check(self, result, causal=False, window=None, k_scale=1.0, v_scale=1.0, each=None, **options):
        """`each(index, queries, keys)` gives a sequence's own options for the reference."""
        outs, lses = (x.split(self.q_lens) for x in result)
        reach = None if window is None else window - 1
        k_scale, v_scale = (torch.as_tensor(x).to(self.device).double().reshape(-1, 1) for x in (k_scale, v_scale))
        for index, (q, k, v) in enumerate(zip(self.q, self.k, self.v, strict=True)):
            own = {"visible": reference.band(len(q), len(k), reach, 0 if causal else reach), **options}
            own |= each(index, len(q), len(k)) if each else {}
            reference.check(outs[index], lses[index], q, k.double() * k_scale, v.double() * v_scale, **own)


def tree_words(parents):
    """Each node's bit, with those of its ancestors, as a signed 64-bit word."""
    words = []
    for node, parent in enumerate(parents):
        words.append(1 << node | (words[parent] if parent >= 0 else 0))
    return [word - (word >> 63 << 64) for word in words]
