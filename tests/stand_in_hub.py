"""A Hub on loopback that speaks enough of the HTTP API for the real client to push a model and load it back.

Large files travel by LFS, so the client must have Xet switched off.
"""

import base64
import hashlib
import json
import re
import socket
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qs, unquote, urlsplit

import pytest
import transformers.utils.hub
import yaml
from huggingface_hub import HfApi, constants, hf_api

USER, TOKEN, READ_TOKEN = "me", "hf_may_write", "hf_may_only_read"
REPO = r"(?P<repo>[\w.-]+/[\w.-]+?)"


class Refused(Exception):
    def __init__(self, status, message, code=""):
        self.status, self.message, self.code = status, message, code


class Hub(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.refs = {}  # repo -> branch -> commit
        self.commits = {}  # commit -> path -> bytes
        self.private = set()
        self.blobs = {}
        self.requests = []
        self.drop = None  # Requests whose path holds this string lose their connection.

    def commit(self, repo, files, branch="main"):
        sha = hashlib.sha1(str(len(self.commits)).encode()).hexdigest()
        self.commits[sha] = files
        self.refs.setdefault(repo, {})[branch] = sha
        return sha

    def resolve(self, repo, revision=None):
        if repo not in self.refs:
            raise Refused(404, "Repository not found", "RepoNotFound")
        sha = self.refs[repo].get(revision or "main", revision)
        if sha not in self.commits:
            raise Refused(404, "Invalid rev id", "RevisionNotFound")
        return sha

    def files(self, repo, revision=None):
        return self.commits[self.resolve(repo, revision)]

    def environment(self, home):
        """Points a child process here, with a cache of its own and no token."""
        return {"HF_ENDPOINT": self.url, "HF_HOME": str(home), "HF_HUB_DISABLE_XET": "1", "NO_PROXY": "127.0.0.1"}


class Handler(BaseHTTPRequestHandler):
    ROUTES = (
        ("GET", r"/api/whoami-v2", "whoami"),
        ("POST", r"/api/repos/create", "create"),
        ("POST", r"/api/validate-yaml", "validate"),
        ("GET", rf"/api/models/{REPO}(/revision/(?P<revision>.+))?", "info"),
        ("GET", rf"/api/models/{REPO}/tree/(?P<revision>[^/]+)(/(?P<folder>.+))?", "tree"),
        ("POST", rf"/api/models/{REPO}/branch/(?P<branch>.+)", "branch"),
        ("POST", rf"/api/models/{REPO}/preupload/.+", "preupload"),
        ("POST", rf"/api/models/{REPO}/commit/(?P<revision>.+)", "commit"),
        ("POST", rf"/{REPO}\.git/info/lfs/objects/batch", "batch"),
        ("PUT", r"/lfs/(?P<oid>\w+)", "store"),
        ("GET", rf"/{REPO}/resolve/(?P<revision>[^/]+)/(?P<path>.+)", "download"),
    )

    def serve(self):
        url = urlsplit(self.path)
        self.query = parse_qs(url.query)
        self.body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        self.server.requests.append((self.command, url.path))
        if self.server.drop and self.server.drop in url.path:
            return self.connection.shutdown(socket.SHUT_RDWR)
        self.extra_headers = {}
        try:
            status, body = 200, self.route(url.path)
        except Refused as refusal:
            status, body = refusal.status, {"error": refusal.message, "errors": [{"message": refusal.message}]}
            self.extra_headers |= {"X-Error-Code": refusal.code, "X-Error-Message": refusal.message}
        body = body if isinstance(body, bytes) else json.dumps(body).encode()
        self.send_response(status)
        for name, value in {"Content-Length": len(body), **self.extra_headers}.items():
            self.send_header(name, value)
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(body)

    do_GET = do_HEAD = do_POST = do_PUT = serve

    def log_message(self, *args):
        pass

    def route(self, path):
        for method, pattern, name in self.ROUTES:
            if method == self.command.replace("HEAD", "GET") and (match := re.fullmatch(pattern, path)):
                return getattr(self, name)(**{key: unquote(part) for key, part in match.groupdict().items() if part})
        raise Refused(404, f"No route for {path}")

    def whoami(self):
        role = {f"Bearer {TOKEN}": "write", f"Bearer {READ_TOKEN}": "read"}.get(self.headers["Authorization"])
        if role is None:
            raise Refused(401, "Invalid credentials in Authorization header")
        return {"name": USER, "orgs": [], "auth": {"type": "access_token", "accessToken": {"role": role}}}

    def authorise(self, repo):
        if self.whoami()["auth"]["accessToken"]["role"] != "write" or not repo.startswith(f"{USER}/"):
            raise Refused(403, f"You don't have the rights to write to {repo}")

    def create(self):
        request = json.loads(self.body)
        repo = f"{request['organization'] or USER}/{request['name']}"
        self.authorise(repo)
        if repo not in self.server.refs:
            self.server.commit(repo, {})
            if request.get("private") or request.get("visibility") == "private":
                self.server.private.add(repo)
        return {"url": f"{self.server.url}/{repo}"}

    def validate(self):
        header = re.match(r"---\s(.*?)\s---", json.loads(self.body)["content"], re.DOTALL)
        metadata = (header and yaml.safe_load(header[1])) or {}
        if not re.fullmatch(r"[\w.-]+(/[\w.-]+)?", metadata.get("base_model", "none")):
            raise Refused(400, '"base_model" is not a valid model id')
        return {}

    def info(self, repo, revision=None):
        sha = self.server.resolve(repo, revision)
        siblings = [{"rfilename": path} for path in self.server.commits[sha]]
        return {"id": repo, "sha": sha, "private": repo in self.server.private, "tags": [], "siblings": siblings}

    def tree(self, repo, revision, folder=""):
        return [
            {"type": "file", "path": path, "size": len(data), "oid": hashlib.sha1(data).hexdigest()}
            for path, data in self.server.files(repo, revision).items()
            if path.startswith(folder)
        ]

    def branch(self, repo, branch):
        self.authorise(repo)
        self.server.refs[repo].setdefault(branch, self.server.resolve(repo))
        return {}

    def preupload(self, repo):
        self.authorise(repo)
        paths = [file["path"] for file in json.loads(self.body)["files"]]
        modes = ["lfs" if path.endswith((".safetensors", ".png", ".bin")) else "regular" for path in paths]
        return {
            "files": [{"path": p, "uploadMode": m, "shouldIgnore": False} for p, m in zip(paths, modes, strict=True)]
        }

    def batch(self, repo):
        self.authorise(repo)
        blobs = json.loads(self.body)["objects"]
        return {"objects": [b | {"actions": {"upload": {"href": f"{self.server.url}/lfs/{b['oid']}"}}} for b in blobs]}

    def store(self, oid):
        if hashlib.sha256(self.body).hexdigest() != oid:
            raise Refused(400, "The upload does not match its digest")
        self.server.blobs[oid] = self.body
        return {}

    def commit(self, repo, revision):
        self.authorise(repo)
        files = dict(self.server.files(repo, revision))
        for line in map(json.loads, self.body.splitlines()):
            kind, value = line["key"], line["value"]
            if kind == "file":
                files[value["path"]] = base64.b64decode(value["content"])
            elif kind == "lfsFile":
                files[value["path"]] = self.server.blobs[value["oid"]]
            elif kind == "deletedFile":
                del files[value["path"]]
        sha = self.server.commit(repo, files, "refs/pr/1" if "create_pr" in self.query else revision)
        url = f"{self.server.url}/{repo}"
        return {"commitOid": sha, "commitUrl": f"{url}/commit/{sha}", "pullRequestUrl": f"{url}/discussions/1"}

    def download(self, repo, revision, path):
        self.extra_headers["X-Repo-Commit"] = sha = self.server.resolve(repo, revision)
        if (data := self.server.commits[sha].get(path)) is None:
            raise Refused(404, "Entry not found", "EntryNotFound")
        self.extra_headers["ETag"] = f'"{hashlib.sha1(data).hexdigest()}"'
        return data


@contextmanager
def stand_in_hub(home):
    """Serve a Hub, and log this process in to it. Meanwhile the process can reach no other host."""
    resolve = socket.getaddrinfo

    def loopback_only(host, *args, **kwargs):
        assert host == "127.0.0.1", f"the client tried to reach {host}"
        return resolve(host, *args, **kwargs)

    with Hub() as hub, pytest.MonkeyPatch.context() as patch:
        patch.setattr(socket, "getaddrinfo", loopback_only)
        for name, value in (hub.environment(home) | {"HF_TOKEN": TOKEN}).items():
            patch.setenv(name, value)
        # The client has read its environment at import.
        for name, value in {
            "ENDPOINT": hub.url,
            "HUGGINGFACE_CO_URL_TEMPLATE": hub.url + "/{repo_id}/resolve/{revision}/{filename}",
            "HF_HUB_CACHE": str(home / "hub"),
            "HF_TOKEN_PATH": str(home / "token"),
            "HF_HUB_DISABLE_XET": True,
            "HF_HUB_OFFLINE": False,
        }.items():
            patch.setattr(constants, name, value)
        patch.setattr(hf_api.api, "endpoint", hub.url)
        patch.setattr(transformers.utils.hub, "_hf_api", HfApi())
        threading.Thread(target=hub.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield hub
        finally:
            hub.shutdown()
