"""Publishing to, and loading from, a Hub on loopback."""

import importlib.metadata
import importlib.util
import json
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import huggingface_hub
import kernels
import pytest
import torch
from packaging.version import Version

from checkouts import build, make_unique, shrink
from hub import Hub, read_tree

REPO = "test-org/infer-ops"
TESTS = Path(__file__).parents[1]

can_upload = pytest.mark.skipif(
    Version(huggingface_hub.__version__) < Version("2.8") or not importlib.util.find_spec("jinja2"),
    reason="publishing a kernel repo needs huggingface_hub 2.8 and jinja2",
)


@pytest.fixture
def hub(tmp_path):
    with Hub() as server, server.as_endpoint(tmp_path / "cache"):
        yield server


def get(version=1):
    return kernels.get_kernel(REPO, version=version, trust_remote_code=True)


def check_attention(ops):
    q, k, v = torch.randn(3, 2, 9, 4, 16, generator=torch.Generator().manual_seed(0))
    expected = torch.nn.functional.scaled_dot_product_attention(*(x.transpose(1, 2) for x in (q, k, v)), is_causal=True)
    torch.testing.assert_close(ops.attention(q, k, v, causal=True), expected.transpose(1, 2))


def mark_release(checkout, version, number):
    """Sets the version, and adds a module with a torch op, of the same name in every release, that adds `number`."""
    config = checkout / "build.toml"
    config.write_text(config.read_text().replace("version = 1", f"version = {version}"))
    (checkout / "torch-ext" / "infer_ops" / "release.py").write_text(
        "import torch\n"
        "from ._ops import add_op_namespace_prefix, ops\n"
        '@torch.library.custom_op(add_op_namespace_prefix("release"), mutates_args=())\n'
        "def release(x: torch.Tensor) -> torch.Tensor:\n"
        f"    return x + {number}\n"
    )


def release_module(ops):
    return importlib.import_module(f"{ops.__name__}.release")


def release_number(ops):
    return release_module(ops).ops.release(torch.zeros(())).item()


def python(hub, folder, *args, **variables):
    environment = hub.environment(folder.with_name("home"), **variables)
    return subprocess.run([sys.executable, *args], cwd=folder, env=environment, capture_output=True, text=True)


def publish(hub, checkout, *args):
    return python(hub, checkout, "tools/publish.py", *args, HF_TOKEN="hf_loopback")


@pytest.mark.kernels_ci
def test_the_suite_runs_on_an_artifact_that_kernels_loaded(ops, build_dir):
    metadata = json.loads((build_dir / "metadata.json").read_text())
    assert ops.__name__ == metadata["id"]
    assert ops in [loaded.module for loaded in kernels.get_loaded_kernels()]
    assert "attention" in ops.__all__ and all(hasattr(ops, name) for name in ops.__all__)
    check_attention(ops)


@can_upload
def test_publishing_fills_branch_v1_and_get_kernel_loads_it(hub, checkout):
    mark_release(checkout, version=1, number=10)
    (checkout / "benchmarks").mkdir(exist_ok=True)
    for name in ("benchmark.py", "private_helper.py"):
        (checkout / "benchmarks" / name).write_text("")
    result = publish(hub, checkout, "--repo-id", REPO)
    assert result.returncode == 0, result.stderr
    assert f"{hub.url}/kernels/{REPO}/tree/v1" in result.stdout

    repo = hub.repos[REPO]
    assert repo.branches.keys() == {"main", "v1"} and not repo.private
    extras = {"benchmarks/benchmark.py": b"", "LICENSE": (checkout / "LICENSE").read_bytes()}
    assert repo.files("v1") == read_tree(build(checkout), "build/") | extras
    assert repo.files("main").keys() == {"README.md"}
    card = repo.files("main")["README.md"].decode()
    assert f'get_kernel("{REPO}", version=1,' in card and "license: apache-2.0\n" in card

    ops = get()
    assert release_number(ops) == 10
    check_attention(ops)
    table = "".join(line for line in card.splitlines() if line.startswith("| `"))
    assert [name for name in ops.__all__ if f"`{name}`" not in table] == [], "say in CARD.md what these are for"


@can_upload
def test_the_cards_benchmark_commands_work(hub, checkout, build_dir, monkeypatch):
    pytest.importorskip("tabulate")
    make_unique(checkout)
    backend = json.loads((build_dir / "metadata.json").read_text())["backend"]["type"]
    if backend in ("cuda", "rocm") and not torch.cuda.is_available():
        # `kernels benchmark` insists on the device that torch was built for.
        backend = "cpu"
        monkeypatch.setattr(torch.version, "cuda", None)
        monkeypatch.setattr(torch.version, "hip", None)
    # One variant is enough, and the others would take four times as long to download.
    config = checkout / "build.toml"
    config.write_text(re.sub(r"(?m)^backends = .*", f'backends = ["{backend}"]', config.read_text()))
    assert publish(hub, checkout, "--repo-id", REPO).returncode == 0
    card = hub.repos[REPO].files("main")["README.md"].decode()
    (script,) = re.findall(r"```sh\n(.*?)```", card, re.DOTALL)
    _install, download, benchmark = map(shlex.split, script.splitlines())

    assert download[0] == "hf"
    result = python(hub, checkout, "-m", "huggingface_hub.cli.hf", *download[1:], HF_HUB_DISABLE_UPDATE_CHECK="1")
    assert result.returncode == 0, result.stderr

    monkeypatch.chdir(checkout)
    monkeypatch.setattr(sys, "argv", [*benchmark, "--iterations", "2", "--warmup", "0", "--output", "times.json"])
    (command,) = importlib.metadata.entry_points(group="console_scripts", name=benchmark[0])
    command.load()()
    results = json.loads((checkout / "times.json").read_text())["results"]
    assert {result["workload"]: result["verified"] for result in results} == {
        "Attention.prefill": True,
        "Attention.paged_decode": True,
    }


@can_upload
def test_publishing_again_replaces_the_build_in_one_commit_and_spares_other_versions(hub, checkout):
    shrink(checkout)
    old = checkout / "torch-ext" / "infer_ops" / "old.py"
    old.write_text("")
    assert publish(hub, checkout, "--repo-id", REPO, "--private").returncode == 0
    repo = hub.repos[REPO]
    assert repo.private and "build/torch-cpu/old.py" in repo.files("v1")

    old.unlink()
    mark_release(checkout, version=1, number=11)
    hub.requests.clear()
    assert publish(hub, checkout, "--repo-id", REPO).returncode == 0
    assert hub.requests.count(f"POST /api/kernels/{REPO}/commit/v1") == 1
    assert "build/torch-cpu/old.py" not in repo.files("v1")

    v1 = repo.branches["v1"]
    mark_release(checkout, version=2, number=12)
    assert publish(hub, checkout, "--repo-id", REPO).returncode == 0
    assert repo.branches["v1"] == v1
    assert (release_number(get(1)), release_number(get(2))) == (11, 12)


@can_upload
@pytest.mark.parametrize(
    ("repo", "card", "message"),
    [
        ("your-org/infer-ops", "", "is a placeholder"),
        ("infer-ops", "", "must be OWNER/NAME"),
        (REPO, "{{ typo }}", "'typo' is undefined"),
    ],
)
def test_publishing_checks_before_it_sends_anything(hub, checkout, repo, card, message):
    shrink(checkout)
    (checkout / "CARD.md").write_text(card)
    result = publish(hub, checkout, "--repo-id", repo)
    assert result.returncode == 1
    assert result.stderr.startswith("publish failed: ") and message in result.stderr
    assert hub.requests == []


@can_upload
def test_publishing_without_access_says_what_to_do(hub, checkout):
    shrink(checkout)
    hub.read_only = True
    result = publish(hub, checkout, "--repo-id", REPO)
    assert result.returncode == 1
    assert "hf auth login" in result.stderr and "Traceback" not in result.stderr


def test_two_versions_share_a_process(hub, checkout):
    for version in (1, 2):
        mark_release(checkout, version, number=20 + version)
        hub.add_build(REPO, build(checkout), version)
    first = get(1)
    second = get(2)
    release_module(first)
    release_module(second)  # in a shared namespace, its op would now replace the first one's

    assert (release_number(first), release_number(second)) == (21, 22)
    check_attention(first)
    check_attention(second)


OFFLINE = f"""
import kernels, pytest, torch

ops = kernels.get_kernel("{REPO}", version=1, trust_remote_code=True)
q, k, v = torch.randn(3, 1, 5, 2, 16)
torch.testing.assert_close(ops.attention(q, k, v, causal=True)[:, 0], v[:, 0])
with pytest.raises(ValueError, match="Version 2 not found"):
    kernels.get_kernel("{REPO}", version=2, trust_remote_code=True)
"""


def test_a_downloaded_version_loads_offline(hub, checkout, tmp_path):
    folder = build(checkout)
    for version in (1, 2):
        hub.add_build(REPO, folder, version)
    kernels.install_kernel(REPO, version=1, trust_remote_code=True)
    hub.requests.clear()

    result = python(hub, checkout, "-c", OFFLINE, HF_HUB_OFFLINE="1", KERNELS_CACHE=str(tmp_path / "cache"))
    assert result.returncode == 0, result.stderr
    assert hub.requests == []


@pytest.mark.parametrize("route", ["hub", "local"])
@pytest.mark.parametrize(("name", "change"), [("__init__.py", "edit"), ("extra.py", "add"), ("_ops.pyi", "delete")])
def test_a_tampered_build_is_refused_before_it_runs(hub, checkout, tmp_path, monkeypatch, route, name, change):
    shrink(checkout)
    mark_release(checkout, version=1, number=30)
    folder = build(checkout)
    witness = tmp_path / "ran"
    for variant in folder.iterdir():
        if change == "delete":
            (variant / name).unlink()
        else:
            (variant / name).write_text(f"open({str(witness)!r}, 'w').close()\n")
    if route == "hub":
        hub.add_build(REPO, folder)
    else:
        monkeypatch.setenv("LOCAL_KERNELS", f"{REPO}={folder}")

    with pytest.raises(RuntimeError, match=f"(?s)do not match the digest.*{name}"):
        get()
    assert not witness.exists()


@pytest.mark.parametrize("local", [False, True], ids=["INFER_OPS_REPO", "LOCAL_KERNELS"])
def test_a_variable_chooses_what_the_suite_tests(hub, checkout, tmp_path, local):
    """Runs this suite's conftest.py with no tools/ or torch-ext/ beside it, so that it cannot build for itself."""
    mark_release(checkout, version=1, number=40)
    hub.add_build(REPO, build(checkout))
    variables = {"INFER_OPS_REPO": REPO}
    if local:
        mark_release(checkout, version=1, number=41)
        variables["LOCAL_KERNELS"] = f"{REPO}={build(checkout)}"

    suite = tmp_path / "suite" / "tests"
    suite.mkdir(parents=True)
    for helper in TESTS.glob("*.py"):
        shutil.copy(helper, suite)
    check = f"assert 'x + {41 if local else 40}' in (build_dir / 'release.py').read_text()"
    (suite / "test_origin.py").write_text(f"def test_origin(build_dir):\n    {check}\n")
    result = python(hub, suite, "-m", "pytest", PYTEST_DISABLE_PLUGIN_AUTOLOAD="1", **variables)
    assert result.returncode == 0, result.stdout + result.stderr
    assert (hub.requests == []) == local
