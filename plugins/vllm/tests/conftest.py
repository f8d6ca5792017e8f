"""Tests in the real vLLM, on a CPU. `make test-vllm` makes their environment, and installs the checkout in it."""

import os
import tempfile

import pytest

# At import, since vLLM and Triton read these as they are imported.
SCRATCH = tempfile.TemporaryDirectory()
os.environ.update(
    # Nothing leaves this machine. Without an address of its own, vLLM asks for the route to a public one.
    VLLM_NO_USAGE_STATS="1",
    DO_NOT_TRACK="1",
    HF_HUB_OFFLINE="1",
    HF_HUB_DISABLE_TELEMETRY="1",
    VLLM_HOST_IP="127.0.0.1",
    VLLM_LOOPBACK_IP="127.0.0.1",
    GLOO_SOCKET_IFNAME="lo",
    VLLM_CACHE_ROOT=SCRATCH.name,
    VLLM_CONFIG_ROOT=SCRATCH.name,
    # vLLM's own kernels are interpreted. It keeps Triton without a GPU only if the list of GPUs is set and empty.
    TRITON_INTERPRET="1",
    INFER_OPS_INTERPRET="0",
    CUDA_VISIBLE_DEVICES="",
    VLLM_CPU_OMP_THREADS_BIND="nobind",
    OMP_NUM_THREADS="1",
    TOKENIZERS_PARALLELISM="false",
    VLLM_ENABLE_V1_MULTIPROCESSING="0",
    VLLM_WORKER_MULTIPROC_METHOD="fork",
)
pytest.register_assert_rewrite("engines")
