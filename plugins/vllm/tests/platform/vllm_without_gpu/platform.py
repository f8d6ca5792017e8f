import os

from vllm.platforms.cpu import CpuPlatform
from vllm.platforms.interface import DeviceCapability


class Platform(CpuPlatform):
    @classmethod
    def get_attn_backend_cls(cls, selected_backend, attn_selector_config, num_heads=None):
        """vLLM's CPU platform ignores the choice. Like its CUDA platform, this one asks the chosen back end."""
        backend = selected_backend.get_class()
        h100 = DeviceCapability(9, 0)
        if reasons := backend.validate_configuration(device_capability=h100, **attn_selector_config._asdict()):
            raise ValueError(f"{selected_backend} is not valid for this configuration: {reasons}")
        return selected_backend.get_path()

    @classmethod
    def check_and_update_config(cls, vllm_config):
        parallel = vllm_config.parallel_config
        executor = parallel.distributed_executor_backend
        parallel.worker_cls = "vllm_without_gpu.worker.Worker"
        super().check_and_update_config(vllm_config)
        # The CPU platform starts new processes to bind their threads, and each would import vLLM again.
        parallel.distributed_executor_backend = executor
        os.environ["VLLM_WORKER_MULTIPROC_METHOD"] = "fork"
