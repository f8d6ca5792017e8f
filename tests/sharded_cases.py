"""What each process of `test_sharded.py` runs."""

import datetime

import kernels
import pytest
import torch
import torch.distributed as dist

from batches import Batch, filled, ints

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
SHARDS = {2: [[45, 45], [1, 89], [90, 0]], 4: [[0, 31, 0, 59], [20, 1, 68, 1]]}


def exact(ops, rank, lengths, queries, given, **options):
    batch = Batch(DEVICE, [(queries, sum(lengths))] * 2, dims=(32, 16))
    k, v = (torch.stack(x).split(lengths, 1)[rank] for x in (batch.k, batch.v))
    known = {"shard_lens": lengths} if given else {}
    result = ops.sharded_attention(torch.stack(batch.q), k, v, return_lse=True, **known, **options)
    batch.check([x.flatten(0, 1) for x in result], **options)
    first = result[0].clone()
    dist.broadcast(first, 0)
    assert torch.equal(result[0], first)


def edges(ops, rank, ranks):
    q, none, v = filled([0], DEVICE), filled([], DEVICE), filled([rank], DEVICE)
    out, lse = ops.sharded_attention(q, none, none, return_lse=True)
    assert not out.any() and lse.isneginf().all()
    assert ops.sharded_attention(none, v, v).shape == none.shape
    assert (ops.sharded_attention(q, v, v, kv_starts=ints([1], DEVICE)) == ranks / 2).all()

    last_two = dist.new_group([ranks - 2, ranks - 1])
    if rank >= ranks - 2:
        assert (ops.sharded_attention(q, v, v, group=last_two) == ranks - 1.5).all()
    else:
        with pytest.raises(ValueError, match="group must include the calling process"):
            ops.sharded_attention(q, v, v, group=last_two)

    compiled = torch.compile(ops.sharded_attention, fullgraph=True, backend="aot_eager")
    assert (compiled(q, v, v, causal=True, shard_lens=[1] * ranks) == (ranks - 1) / 2).all()


def gradients(ops, rank, ranks):
    for dtype in torch.float32, torch.float16:
        q = filled([0], DEVICE, dtype=dtype).requires_grad_()
        v = filled([rank], DEVICE, dtype=dtype)
        for inputs in (q, v, v), (q[None], v[None], v[None]):
            out, lse = ops.sharded_attention(*inputs, return_lse=True)
            assert (out == (ranks - 1) / 2).all()
            for result in out, lse:
                with pytest.raises(NotImplementedError, match="forward only"):
                    result.sum().backward()


def errors(ops, rank, ranks):
    q = filled([0], DEVICE)
    for group in "x", 0:
        with pytest.raises(TypeError, match="group must be a torch.distributed process group or None, got"):
            ops.sharded_attention(q, q, q, group=group)
    with pytest.raises(ValueError, match="window must be at least 1" if rank == 1 else "rank 1 refused"):
        ops.sharded_attention(q, q, q, window=0 if rank == 1 else 1)
    with pytest.raises((TypeError, ValueError), match="q must" if rank == 1 else "rank 1 refused"):
        ops.sharded_attention(q.double() if rank == 1 else q, q, q)
    with pytest.raises(ValueError, match=r"rank 0 has \[1, 1, 1, 16, 16\] and rank 1 \[1, 2, 1, 16, 16\]"):
        ops.sharded_attention(q.repeat(rank + 1, 1, 1), q, q)
    with pytest.raises(ValueError, match="the same causal and window"):
        ops.sharded_attention(q, q, q, causal=rank == 0)
    with pytest.raises(ValueError, match=rf"shard_lens\[{rank}\] is 2, but this rank's k has 1"):
        ops.sharded_attention(q, q, q, shard_lens=[2] * ranks)


def main(build, store, rank, ranks):
    ops = kernels.get_local_kernel(build)
    timeout = datetime.timedelta(seconds=200)
    dist.init_process_group("gloo", init_method=f"file://{store}", rank=rank, world_size=ranks, timeout=timeout)
    errors(ops, rank, ranks)
    sinks = torch.arange(4.0, device=DEVICE)
    for lengths in SHARDS[ranks]:
        for queries in 1, 90, 100:
            exact(ops, rank, lengths, queries, queries == 1, causal=True)
        exact(ops, rank, lengths, 9, False, window=30, softcap=2.0, sinks=sinks)
    edges(ops, rank, ranks)
    gradients(ops, rank, ranks)
    dist.destroy_process_group()
