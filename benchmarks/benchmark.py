"""For `kernels benchmark`, which uploads this file alone. Its wall-clock times include the host's; see `run.py`."""

import torch
from kernels.benchmark import Benchmark


def sdpa(q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, causal: bool) -> torch.Tensor:
    q, k, v = (x.transpose(1, 2) for x in (q, k, v))
    out = torch.nn.functional.scaled_dot_product_attention(q, k, v, is_causal=causal, enable_gqa=True)
    return out.transpose(1, 2)


class Attention(Benchmark):
    seed = 0

    def setup(self) -> None:
        tokens, dtype = (256, torch.float32) if self.device == "cpu" else (4096, torch.float16)
        self.q, self.k, self.v = (torch.randn(4, tokens, n, 128, dtype=dtype, device=self.device) for n in (32, 8, 8))
        self.table = torch.arange(4 * tokens // 16, device=self.device).view(4, -1)
        self.lengths = torch.full((4,), tokens, device=self.device)

    def benchmark_prefill(self) -> None:
        self.out = self.kernel.attention(self.q, self.k, self.v, causal=True)

    def verify_prefill(self) -> torch.Tensor:
        return sdpa(self.q, self.k, self.v, causal=True)

    def benchmark_paged_decode(self) -> None:
        k, v = (x.view(-1, 16, 8, 128) for x in (self.k, self.v))
        self.out = self.kernel.paged_attention(self.q[:, -1:], k, v, self.table, self.lengths)

    def verify_paged_decode(self) -> torch.Tensor:
        return sdpa(self.q[:, -1:], self.k, self.v, causal=False)
