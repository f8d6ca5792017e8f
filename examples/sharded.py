"""Prefill and decode over KV that is spread across processes. Start it with torchrun."""

import argparse
import os

import torch
import torch.distributed as dist

from package import load_package


def join_process_group() -> torch.device:
    """Returns this rank's device: a GPU if there is one for every rank, and else the CPU."""
    if torch.cuda.device_count() < int(os.environ["LOCAL_WORLD_SIZE"]):
        dist.init_process_group("gloo")
        return torch.device("cpu")
    device = torch.device("cuda", int(os.environ["LOCAL_RANK"]))
    dist.init_process_group("nccl", device_id=device)
    return device


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kernel", help="a published copy of the package to trust and run (default: the local build)")
    ops = load_package(parser.parse_args().kernel)
    if "LOCAL_RANK" not in os.environ:
        parser.error("start this with torchrun, such as: torchrun --standalone --nproc-per-node 2 examples/sharded.py")
    device = join_process_group()
    rank = dist.get_rank()
    ranks = dist.get_world_size()

    # Every rank draws the same tensors, so that it can check the result. An engine would hold only its own shard.
    torch.manual_seed(0)
    q = torch.randn(1000, 8, 128).to(device, torch.bfloat16)  # [tokens, heads, dim]
    k = torch.randn(1000, 2, 128).to(device, torch.bfloat16)
    v = torch.randn(1000, 2, 128).to(device, torch.bfloat16)
    shard_lens = [len(shard) for shard in k.tensor_split(ranks)]
    own_k = k.split(shard_lens)[rank]
    own_v = v.split(shard_lens)[rank]

    for name, queries in {"Prefill": q, "Decode": q[-1:]}.items():
        out = ops.sharded_attention(queries, own_k, own_v, causal=True, shard_lens=shard_lens)
        difference = (out - ops.attention(queries, k, v, causal=True)).abs().max()
        if rank == 0:
            print(f"{name} on {ranks} ranks ({device.type}): at most {difference:.4f} from attention in one process")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
