"""Prefill and decode over KV that is spread across processes. Start it with torchrun."""

import argparse
import os

import torch
import torch.distributed as dist

from package import load_package


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kernel", help="a published copy of the package to trust and run (default: the local build)")
    ops = load_package(parser.parse_args().kernel)
    if "LOCAL_RANK" not in os.environ:
        parser.error("start this with torchrun, such as: torchrun --standalone --nproc-per-node 2 examples/sharded.py")
    has_gpus = torch.cuda.device_count() >= int(os.environ["LOCAL_WORLD_SIZE"])
    device = torch.device(f"cuda:{os.environ['LOCAL_RANK']}" if has_gpus else "cpu")
    dist.init_process_group("nccl" if has_gpus else "gloo", device_id=device if has_gpus else None)
    rank, ranks = dist.get_rank(), dist.get_world_size()

    # Every rank draws the same tensors, so that it can check the result. An engine would hold only its own shard.
    torch.manual_seed(0)
    q, k, v = (torch.randn(1000, heads, 128).to(device, torch.bfloat16) for heads in (8, 2, 2))
    shard_lens = [len(shard) for shard in k.tensor_split(ranks)]
    own_k, own_v = k.split(shard_lens)[rank], v.split(shard_lens)[rank]

    for name, queries in ("Prefill", q), ("Decode", q[-1:]):
        out = ops.sharded_attention(queries, own_k, own_v, causal=True, shard_lens=shard_lens)
        difference = (out - ops.attention(queries, k, v, causal=True)).abs().max()
        if rank == 0:
            print(f"{name} on {ranks} ranks ({device.type}): at most {difference:.4f} from attention in one process")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
