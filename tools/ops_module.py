"""The torch.library namespace of this copy of the package. Builds ship this file as `_ops.py`."""

import torch

# `kernels` imports a build under its unique id, so each build in a process gets a namespace of its own.
_NAMESPACE = __name__.rpartition(".")[0].replace(".", "_")

ops = getattr(torch.ops, _NAMESPACE)


def add_op_namespace_prefix(op_name: str) -> str:
    """The qualified name under which to register `op_name`."""
    return f"{_NAMESPACE}::{op_name}"
