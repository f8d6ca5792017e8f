"""Makes other libraries' names import our drop-ins, in this process and in those that it starts."""

import atexit
import importlib
import os
import shutil
import sys
import tempfile
from pathlib import Path
from types import ModuleType
from typing import NamedTuple

from .._runtime import checks as check
from . import flash_attn, flash_attn_3, flashinfer


class Original(NamedTuple):
    drop_in: ModuleType
    distribution: str  # under which programs look its version up
    version: str


ORIGINALS = {
    "flashinfer": Original(flashinfer, "flashinfer-python", flashinfer.__version__),
    "flash_attn": Original(flash_attn, "flash-attn", flash_attn.__version__),
    "flash_attn_interface": Original(flash_attn_3, "flash-attn-3", "3.0.0"),
}

# The package may have come from the Hub, under a name that no other process knows. So this loads it by its file.
MODULE_TEXT = '''\
"""Written by infer-ops' compat.stand_in. Importing this module gives a drop-in."""

import importlib.util
import sys

if {package!r} not in sys.modules:
    spec = importlib.util.spec_from_file_location({package!r}, {file!r})
    sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(sys.modules[spec.name])
sys.modules[__name__] = importlib.import_module({drop_in!r})
'''


def stand_in(*names: str, folder: str | os.PathLike[str] | None = None) -> Path:
    """Makes `import name` give our drop-in, with its submodules, here and in every process that starts from here.

    It writes a small module for each name into a folder, and puts that first on `sys.path` and `PYTHONPATH`.
    Call it before anything imports the original.

    Args:
        names: any of "flashinfer", "flash_attn", and "flash_attn_interface", which is FlashAttention-3.
        folder: where to keep the modules, for other programs' `PYTHONPATH`. By default they end with this process.

    Returns:
        The folder.
    """
    if not names:
        raise ValueError(f"names must hold at least one of {tuple(ORIGINALS)}")
    for name in names:
        check.choice("names", name, tuple(ORIGINALS))
        if sys.modules.get(name) not in (None, ORIGINALS[name].drop_in):
            raise RuntimeError(f"{name} is already imported, so its users would keep it: call stand_in earlier")

    path = _temporary_folder() if folder is None else Path(folder).resolve()
    for name in names:
        _check_free(path, name)
    for name in names:
        _write(path, name, ORIGINALS[name])
        sys.modules[name] = ORIGINALS[name].drop_in
    sys.path[:] = _put_first(path, sys.path)
    inherited = os.environ.get("PYTHONPATH")
    os.environ["PYTHONPATH"] = os.pathsep.join(_put_first(path, inherited.split(os.pathsep) if inherited else []))
    importlib.invalidate_caches()
    return path


def _put_first(path: Path, entries: list[str]) -> list[str]:
    return [str(path), *(entry for entry in entries if entry != str(path))]


def _temporary_folder() -> Path:
    path = Path(tempfile.mkdtemp(prefix="infer-ops-"))
    owner = os.getpid()

    def remove() -> None:
        if os.getpid() == owner:  # a forked child inherits this handler
            shutil.rmtree(path, ignore_errors=True)

    atexit.register(remove)
    return path


def _check_free(folder: Path, name: str) -> None:
    module = folder / f"{name}.py"
    is_ours = module.exists() and module.read_text(encoding="utf-8").startswith(MODULE_TEXT.partition("\n")[0])
    if (folder / name).exists() or (module.exists() and not is_ours):
        raise FileExistsError(f"folder already holds another {name}: {folder}")


def _write(folder: Path, name: str, original: Original) -> None:
    package = sys.modules[__name__.rsplit(".", 2)[0]]
    record = folder / f"{original.distribution.replace('-', '_')}-{original.version}.dist-info"
    record.mkdir(parents=True, exist_ok=True)
    metadata = f"Metadata-Version: 2.1\nName: {original.distribution}\nVersion: {original.version}\n"
    (record / "METADATA").write_text(metadata, encoding="utf-8")
    (record / "top_level.txt").write_text(f"{name}\n", encoding="utf-8")
    text = MODULE_TEXT.format(package=package.__name__, file=package.__file__, drop_in=original.drop_in.__name__)
    (folder / f"{name}.py").write_text(text, encoding="utf-8")
