import collections
import functools

import torch
from vllm.model_executor.layers import utils as linear_maps
from vllm.v1.worker.cpu_worker import CPUWorker

import infer_ops

# Binds memory to a NUMA node. It is in the CPU extension, which the CUDA wheel lacks.
torch.ops._C.init_cpu_memory_env = lambda nodes: None
# So are the products that vLLM chooses for bf16 on a CPU with AMX.
linear_maps.check_cpu_sgl_kernel = lambda outputs, inputs, dtype: False

PAGED_ATTENTION = infer_ops.paged_attention


class Worker(CPUWorker):
    """Counts the kinds of attention call that reach infer-ops, so that a test can tell that it met its case."""

    def init_device(self):
        super().init_device()
        self.seen = collections.Counter()
        infer_ops.paged_attention = functools.partial(count_and_attend, self.seen)

    def attention_calls(self):
        return dict(self.seen)


def count_and_attend(seen, q, k_cache, v_cache, page_table, kv_lens, **options):
    queries = options["cu_seqlens_q"].diff()
    seen[f"{q.shape[1]} heads"] += 1
    seen[str(k_cache.dtype)] += 1
    if (queries == 1).any() and (queries > 1).any():
        seen["mixed"] += 1
    for name in ("window", "softcap", "sinks", "alibi_slopes"):
        if options[name] is not None:
            seen[name] += 1
    if options["batch_invariant"]:
        seen["batch_invariant"] += 1
    return PAGED_ATTENTION(q, k_cache, v_cache, page_table, kv_lens, **options)
