"""Builds the package and publishes it to the Hub: the build to branch v<version>, and the card to main."""

import argparse
import dataclasses
import sys
from http import HTTPStatus
from pathlib import Path

import huggingface_hub
from huggingface_hub import CommitOperationAdd, CommitOperationDelete, HfApi
from huggingface_hub.errors import HfHubHTTPError
from huggingface_hub.hf_api import RepoFile
from packaging.version import Version

import card
import variants
from project import ROOT, Project, ProjectError

PLACEHOLDER_OWNER = "your-org"
OLDEST_CLIENT = Version("2.8")
ACCESS_HINT = "Run `hf auth login` with a write token. Creating a kernel repo also needs Hugging Face's approval."
# On a version branch, these folders hold the latest release and nothing else.
RELEASE_FOLDERS = ("build/", "benchmarks/")


def check_destination(repo_id: str) -> None:
    owner, _, name = repo_id.partition("/")
    if not owner or not name or "/" in name:
        raise ProjectError(f"the repo must be OWNER/NAME, got {repo_id!r}")
    if owner == PLACEHOLDER_OWNER:
        raise ProjectError(f"{repo_id} is a placeholder: set repo-id in build.toml, or pass --repo-id")
    if Version(huggingface_hub.__version__) < OLDEST_CLIENT:
        raise ProjectError(f"needs huggingface_hub {OLDEST_CLIENT} or later, got {huggingface_hub.__version__}")


def release_files(project: Project) -> dict[str, bytes]:
    """What the version branch holds, by path. Built afresh, so that a stale `build/` is never published."""
    files = {f"build/{name}": data for name, data in variants.render(project).items()}
    for script in sorted(project.root.glob("benchmarks/benchmark*.py")):
        files[f"benchmarks/{script.name}"] = script.read_bytes()
    return files | {"LICENSE": (project.root / "LICENSE").read_bytes()}


def commit(api: HfApi, repo_id: str, branch: str, files: dict[str, bytes], replace: tuple[str, ...] = ()) -> None:
    """Writes `files` and deletes all else in the folders `replace`, in one commit: no reader sees half a release."""
    tree = api.list_repo_tree(repo_id, repo_type="kernel", revision=branch, recursive=True)
    present = [entry.path for entry in tree if isinstance(entry, RepoFile)]
    deletions = [CommitOperationDelete(path) for path in present if path.startswith(replace) and path not in files]
    additions = [CommitOperationAdd(path, data) for path, data in files.items()]
    api.create_commit(
        repo_id, [*deletions, *additions], commit_message="Publish a build", repo_type="kernel", revision=branch
    )


def publish(project: Project, private: bool) -> str:
    """Returns the address of the published branch. Every local check comes before the first request."""
    check_destination(project.repo_id)
    files = release_files(project)
    readme = card.render(project)

    api = HfApi()
    branch = f"v{project.version}"
    api.create_repo(project.repo_id, repo_type="kernel", private=private or None, exist_ok=True)
    api.create_branch(project.repo_id, repo_type="kernel", branch=branch, exist_ok=True)
    commit(api, project.repo_id, branch, files, replace=RELEASE_FOLDERS)
    commit(api, project.repo_id, "main", {"README.md": readme.encode()})
    return f"{api.endpoint}/kernels/{project.repo_id}/tree/{branch}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--repo-id", help="OWNER/NAME (default: repo-id in build.toml)")
    parser.add_argument("--private", action="store_true", help="if the repo is new, make it private")
    parser.add_argument("--source", type=Path, default=ROOT, help="the folder with build.toml (default: this checkout)")
    args = parser.parse_args()
    try:
        project = Project.open(args.source)
        if args.repo_id is not None:
            project = dataclasses.replace(project, repo_id=args.repo_id)
        print(f"published {publish(project, args.private)}")
    except HfHubHTTPError as error:
        message = f"publish failed: {error}"
        if error.response.status_code in (HTTPStatus.UNAUTHORIZED, HTTPStatus.FORBIDDEN):
            message += f"\n{ACCESS_HINT}"
        sys.exit(message)
    except (ProjectError, OSError, ValueError) as error:
        sys.exit(f"publish failed: {error}")
    except huggingface_hub.utils.httpx.TransportError as error:
        sys.exit(f"publish failed: cannot reach {HfApi().endpoint}: {error}")


if __name__ == "__main__":
    main()
