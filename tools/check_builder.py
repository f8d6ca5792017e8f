"""Runs the real kernel-builder on a staged copy of the source, and shows that it agrees with `make build`."""

import argparse
import json
import re
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path
from types import ModuleType
from typing import Any

import kernels
import torch
from torch.nn.functional import scaled_dot_product_attention

import card
import variants
from project import OPS_MODULE, ROOT, Project, ProjectError

METADATA = "metadata.json"


def run(*command: str | Path, cwd: Path) -> str:
    result = subprocess.run(command, cwd=cwd, capture_output=True, text=True)
    if result.returncode:
        raise ProjectError(f"`{' '.join(map(str, command))}` failed:\n{result.stdout}{result.stderr}")
    return result.stdout


def stage(project: Project, folder: Path) -> None:
    """Copies what the builder reads. It must not run in the checkout, where it would overwrite pyproject.toml."""
    ignore = shutil.ignore_patterns("__pycache__", ".*", OPS_MODULE)
    shutil.copytree(project.root / "torch-ext", folder / "torch-ext", symlinks=True, ignore=ignore)
    for name in ("build.toml", "CARD.md", "benchmarks/benchmark.py"):
        if (project.root / name).is_file():
            variants.write_files({name: (project.root / name).read_bytes()}, folder)


def check_config(builder: Path, staged: Path) -> None:
    """Builders up to 0.16 predate the key `edition`. For those, and only that key, the staged build.toml is changed."""
    try:
        run(builder, "check-config", cwd=staged)
    except ProjectError as error:
        if "unknown field `edition`" not in str(error):
            raise
        print("note: this builder rejects build.toml (unknown field `edition`); the staged copy goes without that line")
        config = staged / "build.toml"
        config.write_text(re.sub(r"(?m)^edition *=.*\n", "", config.read_text(encoding="utf-8")), encoding="utf-8")
        run(builder, "check-config", cwd=staged)


def read_build(folder: Path) -> dict[str, Any]:
    """Every file of a build by its path: bytes, or the parsed JSON for metadata."""
    build = {}
    for path in folder.rglob("*"):
        if path.is_file():
            content = path.read_bytes()
            build[path.relative_to(folder).as_posix()] = json.loads(content) if path.name == METADATA else content
    return build


def shared_part(build: dict[str, Any], project: Project) -> dict[str, Any]:
    """A build less what each tool generates in its own way: the id's suffix, `_ops.py` and the builder's alias."""
    generated = (OPS_MODULE, f"{project.module}/__init__.py")
    shared = {}
    for path, content in build.items():
        _variant, _, name = path.partition("/")
        if name == METADATA:
            hashes = {file: value for file, value in content["digest"]["files"].items() if file not in generated}
            content = content | {
                "id": content["id"].rpartition("_")[0],
                "digest": content["digest"] | {"files": hashes},
            }
        if name not in generated:
            shared[path] = content
    return shared


def require_equal(what: str, ours: dict[str, Any], theirs: dict[str, Any]) -> None:
    different = [name for name in sorted(ours | theirs) if ours.get(name) != theirs.get(name)]
    if different:
        raise ProjectError(f"{what} differ in: {', '.join(different)}")


def check_loaded(ours: ModuleType, theirs: ModuleType) -> None:
    """Both builds are in this process at once, so their op namespaces must not collide."""
    if ours is theirs:
        raise ProjectError("the two builds were loaded as one module")
    q, k, v = torch.randn(3, 2, 33, 4, 32, generator=torch.Generator().manual_seed(0))
    expected = scaled_dot_product_attention(q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2), is_causal=True)
    for package in (ours, theirs):
        torch.testing.assert_close(package.attention(q, k, v, causal=True), expected.transpose(1, 2))


def check(builder: Path, project: Project, scratch: Path) -> None:
    ours = scratch / "ours"
    theirs = scratch / "theirs"
    print(run(builder, "--version", cwd=scratch).strip())

    stage(project, theirs)
    check_config(builder, theirs)
    run(builder, "create-pyproject", "--unique-id", "staged", cwd=theirs)
    run(sys.executable, "setup.py", "build_kernel", cwd=theirs)
    run(builder, "hash", cwd=theirs)
    run(builder, "check-builds", cwd=theirs)
    print("ok: check-config, create-pyproject, build_kernel, hash and check-builds")

    variants.write(variants.render(project), ours / "build")
    our_build = read_build(ours / "build")
    shared = shared_part(our_build, project)
    require_equal("the builds", shared, shared_part(read_build(theirs / "build"), project))
    print(f"ok: both builds have the same {len(shared)} files, apart from {OPS_MODULE} and the builder's import alias")

    run(builder, "hash", cwd=ours)
    run(builder, "check-builds", cwd=ours)
    require_equal("our digests and the builder's", our_build, read_build(ours / "build"))
    print("ok: the builder accepts our build, and computes the same digests for it")

    their_card = run(builder, "fill-card", cwd=theirs)
    require_equal("the cards", {"CARD.md": card.render(project).strip()}, {"CARD.md": their_card.strip()})
    print("ok: the builder fills CARD.md as `make publish` does")

    check_loaded(kernels.get_local_kernel(ours / "build"), kernels.get_local_kernel(theirs / "build"))
    print(f"ok: kernels {kernels.__version__} loads both builds, and the attention of each matches PyTorch's")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("builder", type=Path, help="the kernel-builder executable")
    args = parser.parse_args()
    try:
        with tempfile.TemporaryDirectory() as scratch:
            check(args.builder.resolve(), Project.open(ROOT), Path(scratch))
    except (ProjectError, OSError) as error:
        sys.exit(f"check-builder failed: {error}")


if __name__ == "__main__":
    main()
