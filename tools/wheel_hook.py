"""The Hatch hook that gives a pip install its `_ops.py`."""

import shutil
from pathlib import Path
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface


class OpsModuleHook(BuildHookInterface[Any]):
    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        module = Path(self.root, "tools", "ops_module.py")
        if version == "editable":
            shutil.copyfile(module, Path(self.root, "torch-ext", "infer_ops", "_ops.py"))
        else:
            build_data["force_include"][str(module)] = "infer_ops/_ops.py"
