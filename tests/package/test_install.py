"""Each way to `pip install` gives a working `import infer_ops`. Nothing is downloaded: torch is the suite's own."""

import importlib.metadata
import os
import shutil
import subprocess
import sys
import zipfile

import pytest

from hub import read_tree

# Ask for distributions, not modules: the checkout's build/ folder would pass for the module `build`.
MISSING = [name for name in ("pip", "hatchling", "build") if not any(importlib.metadata.distributions(name=name))]
pytestmark = pytest.mark.skipif(bool(MISSING), reason=f"needs {' and '.join(MISSING)}")

USE = """
import sys, torch
sys.modules["kernels"] = sys.modules["transformers"] = None  # neither is a dependency
import infer_ops

assert infer_ops.__file__.startswith(sys.argv[1]), infer_ops.__file__
assert not [name for name in sys.modules if name.startswith(("vllm", "infer_ops_vllm"))]
q, k, v = torch.randn(3, 2, 9, 4, 16)
expected = torch.nn.functional.scaled_dot_product_attention(*(x.transpose(1, 2) for x in (q, k, v)), is_causal=True)
torch.testing.assert_close(infer_ops.attention(q, k, v, causal=True), expected.transpose(1, 2))
"""


def run(*command, cwd, **variables):
    inherited = {name: value for name, value in os.environ.items() if not name.startswith("GIT_")}
    result = subprocess.run(command, cwd=cwd, env=inherited | variables, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr


def install(requirement, checkout):
    """Every way must install the same bytes. So it is enough that one of them is also run."""
    site = checkout.with_name("site")
    offline = ["--no-index", "--no-deps", "--no-build-isolation", "--no-cache-dir", "--no-compile"]
    run(sys.executable, "-m", "pip", "install", *offline, "--target", site, requirement, cwd=checkout)

    expected = read_tree(checkout / "torch-ext" / "infer_ops")
    expected["_ops.py"] = (checkout / "tools" / "ops_module.py").read_bytes()
    assert read_tree(site / "infer_ops") == expected
    (distribution,) = importlib.metadata.distributions(path=[str(site)])
    assert distribution.name == "infer-ops" and distribution.version.startswith("1.")
    folders = {"infer_ops", "infer_ops_vllm", f"infer_ops-{distribution.version}.dist-info"}
    assert {path.name for path in site.iterdir()} == folders
    assert read_tree(site / "infer_ops_vllm") == read_tree(checkout / "plugins" / "vllm" / "infer_ops_vllm")
    (plugin,) = distribution.entry_points
    assert (plugin.group, plugin.value) == ("vllm.general_plugins", "infer_ops_vllm:register")
    return site


def test_pip_install_from_the_checkout(checkout):
    install(".", checkout)


def test_a_wheel_built_from_the_sdist(checkout):
    run(sys.executable, "-m", "build", "--no-isolation", cwd=checkout)
    (wheel,) = checkout.glob("dist/infer_ops-*-py3-none-any.whl")
    with zipfile.ZipFile(wheel) as archive:
        assert any(name.endswith("/LICENSE") for name in archive.namelist())
    site = install(wheel, checkout)

    shutil.rmtree(checkout)
    path = os.pathsep.join(filter(None, [str(site), os.environ.get("PYTHONPATH")]))
    run(sys.executable, "-c", USE, site, cwd=site.parent, PYTHONPATH=path)


@pytest.mark.skipif(not shutil.which("git"), reason="needs git")
def test_pip_install_from_a_git_url(checkout):
    identity = ["-c", "user.name=Test", "-c", "user.email=test@example.invalid"]
    for command in (["init"], ["add", "."], [*identity, "commit", "-m", "Test"]):
        run("git", *command, cwd=checkout, GIT_CONFIG_GLOBAL=os.devnull)
    install(f"git+{checkout.as_uri()}", checkout)
