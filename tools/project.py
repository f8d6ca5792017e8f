"""Reads a source tree: its build.toml and the files that ship."""

import sys
from dataclasses import dataclass
from pathlib import Path

if sys.version_info >= (3, 11):
    import tomllib
else:
    import tomli as tomllib

ROOT = Path(__file__).resolve().parent.parent
OPS_MODULE = "_ops.py"


class ProjectError(Exception):
    """A fault in the source tree or the arguments, which the command reports without a traceback."""


@dataclass(frozen=True)
class Project:
    root: Path
    name: str
    version: int
    license: str
    backends: list[str]
    python_depends: list[str]
    repo_id: str
    extensions: list[str]

    @classmethod
    def open(cls, root: Path) -> "Project":
        path = root / "build.toml"
        try:
            config = tomllib.loads(path.read_text(encoding="utf-8"))
            general = config["general"]
            return cls(
                root=root,
                name=general["name"],
                version=general["version"],
                license=general["license"],
                backends=general["backends"],
                python_depends=general.get("python-depends", []),
                repo_id=general["hub"]["repo-id"],
                extensions=config["torch-noarch"].get("pyext", ["py", "pyi"]),
            )
        except (OSError, tomllib.TOMLDecodeError) as error:
            raise ProjectError(f"cannot read {path}: {error}") from error
        except KeyError as error:
            raise ProjectError(f"{path} lacks the key {error}") from error

    @property
    def module(self) -> str:
        return self.name.replace("-", "_")

    @property
    def package(self) -> Path:
        return self.root / "torch-ext" / self.module

    def sources(self) -> dict[str, bytes]:
        """The package's files by relative path. Refuses what a Nix build would silently leave out."""
        if not (self.package / "__init__.py").is_file():
            raise ProjectError(f"{self.package} has no __init__.py")
        files = {}
        for path in [self.package.parent, self.package, *sorted(self.package.rglob("*"))]:
            if path.is_symlink():
                raise ProjectError(f"{path} is a symlink, which kernel-builder drops: put the real file there")
            if path.is_dir():
                continue
            name = path.relative_to(self.package)
            if name == Path(OPS_MODULE) or any(part.startswith(".") or part == "__pycache__" for part in name.parts):
                continue
            if path.suffix[1:] not in self.extensions:
                raise ProjectError(f"{path} would not ship: add its extension to pyext in build.toml, or move it")
            files[name.as_posix()] = path.read_bytes()
        return files
