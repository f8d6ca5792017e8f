"""Turns a source tree into the build variants that `kernels` loads."""

import base64
import hashlib
import json
import tempfile
from pathlib import Path

from project import OPS_MODULE, Project


def render(project: Project) -> dict[str, bytes]:
    """Every file of the build, by its path under `build/`."""
    files = project.sources() | {OPS_MODULE: Path(__file__).with_name("ops_module.py").read_bytes()}
    hashes = {name: _digest(data) for name, data in files.items()}
    common = {
        "name": project.name,
        "version": project.version,
        "license": project.license,
        "python-depends": project.python_depends,
        "digest": {"algorithm": "sha256", "files": hashes},
    }
    # A hash of the content, not of the commit: two different builds never share an id, even from a dirty tree.
    unique_id = hashlib.sha256(_to_json(common)).hexdigest()[:12]

    build = {}
    for backend in project.backends:
        metadata = common | {"id": f"_{project.module}_{backend}_{unique_id}", "backend": {"type": backend}}
        for name, data in files.items():
            build[f"torch-{backend}/{name}"] = data
        build[f"torch-{backend}/metadata.json"] = _to_json(metadata)
    return build


def write(build: dict[str, bytes], out: Path) -> list[Path]:
    """Replaces the variants under `out`, once all the new ones are complete, and returns their folders."""
    out.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=out, prefix=".staging-") as scratch:
        new = Path(scratch, "new")
        write_files(build, new)
        # The old variants move into the scratch folder, and are deleted with it.
        for metadata in list(out.glob("torch-*/metadata.json")):
            metadata.parent.rename(Path(scratch, metadata.parent.name))
        return [variant.rename(out / variant.name) for variant in sorted(new.iterdir())]


def write_files(files: dict[str, bytes], folder: Path) -> None:
    for name, data in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(data)


def _digest(data: bytes) -> str:
    return base64.b64encode(hashlib.sha256(data).digest()).decode()


def _to_json(value: object) -> bytes:
    return (json.dumps(value, indent=2, sort_keys=True) + "\n").encode()
