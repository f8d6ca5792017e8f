"""A small Hugging Face Hub on loopback: enough of the HTTP API to publish and download kernel repos."""

import base64
import hashlib
import json
import os
import re
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qs, unquote, urlsplit

import pytest
from huggingface_hub import constants


def read_tree(folder, prefix=""):
    files = [path for path in folder.rglob("*") if path.is_file()]
    return {prefix + path.relative_to(folder).as_posix(): path.read_bytes() for path in files}


def blob_id(data):
    return hashlib.sha1(b"blob %d\0" % len(data) + data).hexdigest()


class Repo:
    def __init__(self, private=False):
        self.private = private
        self.commits = {}  # commit id -> {path: bytes}
        self.branches = {}  # name -> commit id
        self.commit("main", {})

    def commit(self, branch, files):
        """Makes `files` the whole content of `branch`."""
        listing = sorted((path, blob_id(data)) for path, data in files.items())
        sha = blob_id(repr((self.branches.get(branch), listing)).encode())
        self.commits[sha] = dict(files)
        self.branches[branch] = sha
        return sha

    def resolve(self, revision):
        return revision if revision in self.commits else self.branches[revision]

    def files(self, revision):
        return self.commits[self.resolve(revision)]


class Hub(ThreadingHTTPServer):
    """Serves `repos` while it is open as a context manager, and logs each request in `requests`."""

    # A client downloads on many threads. A connection that finds the queue full waits a second to try again.
    request_queue_size = 128

    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.repos = {}
        self.requests = []
        self.read_only = False

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=(0.02,), daemon=True).start()
        return self

    def __exit__(self, *exception):
        self.shutdown()
        self.server_close()

    def add_build(self, repo_id, build, version=1):
        self.repos.setdefault(repo_id, Repo()).commit(f"v{version}", read_tree(build, "build/"))

    def environment(self, home, **variables):
        """The environment of a subprocess that knows only this Hub, and none of the user's caches or tokens."""
        own = ("HF_", "HUGGING", "KERNELS_", "LOCAL_KERNELS", "INFER_OPS_REPO", "PYTEST_")
        inherited = {name: value for name, value in os.environ.items() if not name.startswith(own)}
        return inherited | {"HF_ENDPOINT": self.url, "HF_HOME": str(home), "HF_HUB_DISABLE_TELEMETRY": "1"} | variables

    @contextmanager
    def as_endpoint(self, cache):
        """Points this process at this Hub and at a cache of its own, until the block ends."""
        with pytest.MonkeyPatch.context() as patch:
            patch.setenv("KERNELS_CACHE", str(cache))
            patch.delenv("LOCAL_KERNELS", raising=False)
            # huggingface_hub reads its variables once, at import.
            template = constants.HUGGINGFACE_CO_URL_TEMPLATE.replace(constants.ENDPOINT, self.url)
            patch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
            patch.setattr(constants, "ENDPOINT", self.url)
            patch.setattr(constants, "HF_HUB_OFFLINE", False)
            patch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
            patch.setattr(constants, "HF_HUB_DISABLE_TELEMETRY", True)
            yield


class Handler(BaseHTTPRequestHandler):
    ACTIONS = "refs|revision|tree|resolve|branch|preupload|commit"
    REPO = rf"/(?:api/)?kernels/([^/]+/[^/]+)/({ACTIONS})(?:/([^/]+))?(?:/(.*))?"  # repo, action, revision, path
    # Connections stay open, and a body does not wait for its headers to be acknowledged.
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def route(self):
        url = urlsplit(self.path)
        self.server.requests.append(f"{self.command} {url.path}")
        self.query = parse_qs(url.query.lower())
        self.body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        if self.command == "POST" and self.server.read_only:
            return self.reply({"error": "no write access"}, status=403)
        if url.path == "/api/repos/create":
            return self.create_repo()
        if url.path == "/api/validate-yaml":
            return self.reply({"errors": [], "warnings": []})
        match = re.fullmatch(self.REPO, url.path)
        if not match:
            return self.missing("EntryNotFound")
        repo_id, action, revision, path = (unquote(group or "") for group in match.groups())
        repo = self.server.repos.get(repo_id)
        if repo is None:
            return self.missing("RepoNotFound")
        if action not in ("refs", "branch") and revision not in repo.branches | repo.commits:
            return self.missing("RevisionNotFound")
        getattr(self, f"on_{action}")(repo, revision, path)

    do_GET = do_HEAD = do_POST = route

    def create_repo(self):
        request = json.loads(self.body)
        if request.get("type") != "kernel":
            return self.reply({"error": "this Hub holds only kernel repos"}, status=400)
        repo_id = f"{request['organization']}/{request['name']}"
        status = 409 if repo_id in self.server.repos else 200
        self.server.repos.setdefault(repo_id, Repo(private=request.get("visibility") == "private"))
        self.reply({"url": f"{self.server.url}/kernels/{repo_id}"}, status=status)

    def on_refs(self, repo, revision, path):
        branches = []
        for name, sha in repo.branches.items():
            branches.append({"name": name, "ref": f"refs/heads/{name}", "targetCommit": sha})
        self.reply({"branches": branches, "tags": [], "converts": []})

    def on_revision(self, repo, revision, path):
        self.reply({"id": "kernel", "sha": repo.resolve(revision)})

    def on_tree(self, repo, revision, path):
        prefix = f"{path}/" if path else ""
        entries = {}
        for name, data in repo.files(revision).items():
            if not name.startswith(prefix):
                continue
            child = prefix + name.removeprefix(prefix).split("/")[0]
            if child != name and self.query.get("recursive") != ["true"]:
                entries[child] = {"type": "directory", "path": child, "oid": blob_id(child.encode())}
            else:
                entries[name] = {"type": "file", "path": name, "oid": blob_id(data), "size": len(data)}
        if path and not entries:
            return self.missing("EntryNotFound")
        self.reply(list(entries.values()))

    def on_resolve(self, repo, revision, path):
        data = repo.files(revision).get(path)
        if data is None:
            return self.missing("EntryNotFound")
        self.reply(data, headers={"ETag": f'"{blob_id(data)}"', "X-Repo-Commit": repo.resolve(revision)})

    def on_branch(self, repo, branch, path):
        if branch in repo.branches:
            return self.reply({"error": f"{branch} exists"}, status=409)
        repo.branches[branch] = repo.branches["main"]
        self.reply({})

    def on_preupload(self, repo, branch, path):
        paths = [file["path"] for file in json.loads(self.body)["files"]]
        self.reply({"files": [{"path": path, "uploadMode": "regular", "shouldIgnore": False} for path in paths]})

    def on_commit(self, repo, branch, path):
        files = dict(repo.files(branch))
        for line in map(json.loads, self.body.splitlines()):
            if line["key"] == "file":
                files[line["value"]["path"]] = base64.b64decode(line["value"]["content"])
            elif line["key"] == "deletedFile":
                del files[line["value"]["path"]]
        sha = repo.commit(branch, files)
        repo_url = self.server.url + self.path.removeprefix("/api").split("/commit/")[0]
        self.reply({"commitOid": sha, "commitUrl": f"{repo_url}/commit/{sha}"})

    def missing(self, code):
        self.reply({"error": code}, status=404, headers={"X-Error-Code": code})

    def reply(self, body, status=200, headers=None):
        data = body if isinstance(body, bytes) else json.dumps(body).encode()
        self.send_response(status)
        for name, value in {"Content-Length": len(data), **(headers or {})}.items():
            self.send_header(name, value)
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(data)

    def log_message(self, *args):
        pass
