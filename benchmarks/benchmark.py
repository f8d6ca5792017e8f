"""For `kernels benchmark`. It is published alone, so it imports nothing from this folder.

Its wall-clock times include the host's. The docs' figures come from `run.py`.
"""

import torch
from kernels.benchmark import Benchmark
from torch import Tensor

BATCH = 4
PAGE_SIZE = 16


def sdpa(q: Tensor, k: Tensor, v: Tensor, causal: bool) -> Tensor:
    out = torch.nn.functional.scaled_dot_product_attention(
        q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2), is_causal=causal, enable_gqa=True
    )
    return out.transpose(1, 2)


class Attention(Benchmark):
    seed = 0

    def setup(self) -> None:
        if self.device == "cpu":
            tokens = 256
            dtype = torch.float32
        else:
            tokens = 4096
            dtype = torch.float16
        self.q = torch.randn(BATCH, tokens, 32, 128, dtype=dtype, device=self.device)
        self.k = torch.randn(BATCH, tokens, 8, 128, dtype=dtype, device=self.device)
        self.v = torch.randn_like(self.k)
        self.page_table = torch.arange(BATCH * tokens // PAGE_SIZE, device=self.device).view(BATCH, -1)
        self.kv_lens = torch.full((BATCH,), tokens, device=self.device)

    def benchmark_prefill(self) -> None:
        self.out = self.kernel.attention(self.q, self.k, self.v, causal=True)

    def verify_prefill(self) -> Tensor:
        return sdpa(self.q, self.k, self.v, causal=True)

    def benchmark_paged_decode(self) -> None:
        k_cache = self.k.view(-1, PAGE_SIZE, 8, 128)
        v_cache = self.v.view(-1, PAGE_SIZE, 8, 128)
        self.out = self.kernel.paged_attention(self.q[:, -1:], k_cache, v_cache, self.page_table, self.kv_lens)

    def verify_paged_decode(self) -> Tensor:
        return sdpa(self.q[:, -1:], self.k, self.v, causal=False)
