"""A vLLM attention back end on infer-ops: `vllm serve MODEL --attention-backend CUSTOM`.

vLLM finds `register` through an entry point, and calls it in each of its processes. Nothing else is imported until the
back end is chosen.
"""

import warnings

BACKEND = "infer_ops_vllm.backend.InferOpsBackend"


def register() -> None:
    """Never raises, since that would stop vLLM even for those who chose another back end."""
    try:
        from vllm.v1.attention.backends.registry import AttentionBackendEnum, register_backend
    except ImportError as error:
        warnings.warn(f"infer-ops' attention back end needs vLLM 0.35 or later: {error}", stacklevel=2)
        return

    custom = AttentionBackendEnum.CUSTOM
    if custom.is_overridden() and custom.get_path() != BACKEND:
        warnings.warn(
            f"--attention-backend CUSTOM already means {custom.get_path()}. For infer-ops' back end, "
            "set VLLM_PLUGINS to a list that has infer_ops and leaves out the other plugin",
            stacklevel=2,
        )
        return
    register_backend(custom, BACKEND)
