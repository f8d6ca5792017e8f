# Every build adds _ops.py: kernel-builder writes its own, and the others copy tools/ops_module.py.
from typing import Any

ops: Any

def add_op_namespace_prefix(op_name: str) -> str: ...
