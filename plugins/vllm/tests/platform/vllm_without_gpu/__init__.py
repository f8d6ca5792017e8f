"""Runs vLLM's CUDA wheel on a CPU: the GPU's scheduler and model runner, with their kernels interpreted."""


def platform():
    return "vllm_without_gpu.platform.Platform"


def inspect_models_in_this_process():
    """vLLM imports each architecture in a new process, to keep CUDA out of this one. That takes longer than a test."""
    from vllm.model_executor.models import registry

    registry._run_in_subprocess = lambda function: function()
