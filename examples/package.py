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
        config = tomlkit.parse((ROOT / "build.toml").read_text()).unwrap()
        repo = config["general"]["hub"]["repo-id"]
        _use_local_build(repo)
    return get_kernel(repo, version=1, trust_remote_code=True)


def _use_local_build(repo: str) -> None:
    """Adds `repo=build/` to LOCAL_KERNELS, unless the user has already given that repo a folder."""
    overrides = [entry for entry in os.environ.get("LOCAL_KERNELS", "").split(":") if entry]
    if any(entry.startswith(f"{repo}=") for entry in overrides):
        return
    if not (ROOT / "build").is_dir():
        sys.exit("There is no local build: run `make build` first.")
    overrides.append(f"{repo}={ROOT / 'build'}")
    os.environ["LOCAL_KERNELS"] = ":".join(overrides)
