"""Changes and builds the copy of the source that the `checkout` fixture gives."""

import shutil
import subprocess
import sys

BACKENDS = ("cpu", "cuda", "metal", "rocm", "xpu")


def package(checkout):
    return checkout / "torch-ext" / "infer_ops"


def edit(path, old, new):
    assert old in path.read_text()
    path.write_text(path.read_text().replace(old, new))


def shrink(checkout):
    """Leaves a package of three files, for tests of how files travel. Each file costs two requests to download."""
    folder = package(checkout)
    shutil.rmtree(folder)
    (folder / "nested").mkdir(parents=True)
    (folder / "__init__.py").write_text("__all__ = []\n")
    (folder / "_ops.pyi").touch()
    (folder / "nested" / "__init__.py").touch()


def make_unique(checkout):
    """Gives the build an id of its own. `kernels` returns the module that it already has for a known id."""
    (package(checkout) / "_origin.py").write_text(f"# {checkout}\n")


def try_build(checkout):
    command = [sys.executable, checkout / "tools" / "build.py"]
    # -S hides site-packages: a build needs only the standard library, which has no TOML parser before Python 3.11.
    if sys.version_info >= (3, 11):
        command.insert(1, "-S")
    return subprocess.run(command, capture_output=True, text=True)


def build(checkout):
    result = try_build(checkout)
    assert result.returncode == 0, result.stderr
    return checkout / "build"
