"""`sharded_attention`, in real processes that talk over gloo on loopback."""

import multiprocessing
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import reference
import sharded_cases

HERE = Path(__file__).resolve().parent


@pytest.fixture(autouse=True)
def loopback(monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo0" if sys.platform == "darwin" else "lo")
    monkeypatch.setenv("OMP_NUM_THREADS", "1")


@pytest.mark.parametrize("ranks", [2, 4])
def test_processes(build_dir, tmp_path, ranks):
    context = multiprocessing.get_context("forkserver")
    # One server imports these for all ranks, which is most of their time.
    context.set_forkserver_preload(["kernels", "pytest", "torch._dynamo", "torch._functorch.aot_autograd"])
    processes = [
        context.Process(target=sharded_cases.main, args=(build_dir, tmp_path / "store", rank, ranks))
        for rank in range(ranks)
    ]
    for process in processes:
        process.start()
    try:
        for process in processes:
            process.join(250)
        assert [process.exitcode for process in processes] == [0] * ranks
    finally:
        for process in processes:
            process.kill()


def test_the_torchrun_example(repo_id):
    rendezvous = "--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"
    command = sys.executable, "-m", "torch.distributed.run", *rendezvous, "--nproc-per-node=2"
    script = HERE.parents[1] / "examples" / "sharded.py"
    output = subprocess.check_output([*command, script, "--kernel", repo_id], text=True, timeout=250)
    differences = re.findall(r"on 2 ranks .* at most ([\d.]+)", output)
    assert len(differences) == 2 and max(map(float, differences)) < 0.02


@pytest.mark.gpu
def test_nccl_with_one_rank(ops, tmp_path):
    q, k = (torch.randn(300, heads, 128, device="cuda").bfloat16() for heads in (32, 8))
    torch.distributed.init_process_group("nccl", init_method=f"file://{tmp_path}/store", rank=0, world_size=1)
    try:
        result = ops.sharded_attention(q, k, k, causal=True, return_lse=True)
        reference.check(*result, q, k, k, visible=reference.band(300, 300, right=0))
    finally:
        torch.distributed.destroy_process_group()


def test_needs_a_process_group(ops):
    with pytest.raises(RuntimeError, match="init_process_group"):
        ops.sharded_attention(*torch.ones(3, 1, 1, 16))
