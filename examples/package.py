"""How the examples get the package."""

import os
import sys
from pathlib import Path
from types import ModuleType

import tomlkit
from kernels import get_kernel

ROOT = Path(__file__).resolve().parent.parent


def load_package(repo: str | None) -> ModuleType:
    """Only a repo that the user names is ever downloaded."""
    if repo is None:
        repo = str(tomlkit.parse((ROOT / "build.toml").read_text()).unwrap()["general"]["hub"]["repo-id"])
        overrides = [entry for entry in os.environ.get("LOCAL_KERNELS", "").split(":") if entry]
        if not any(entry.startswith(f"{repo}=") for entry in overrides):
            if not (ROOT / "build").is_dir():
                sys.exit("There is no local build: run `make build` first.")
            os.environ["LOCAL_KERNELS"] = ":".join([*overrides, f"{repo}={ROOT / 'build'}"])
    return get_kernel(repo, version=1, trust_remote_code=True)
