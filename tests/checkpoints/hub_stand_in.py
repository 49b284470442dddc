"""The Hub's routes that huggingface_hub calls to push a model through Git LFS and to download it."""

import base64
import hashlib
import json
import re
import threading
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

TOKEN, USER = "hf_stand_in", "ada"
REPO = r"([\w.-]+/[\w.-]+)"


@dataclass
class Repo:
    private: bool
    files: dict = field(default_factory=lambda: {".gitattributes": b""})

    @property
    def sha(self):
        return hashlib.sha1(repr(sorted(self.files.items())).encode()).hexdigest()


class Hub(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.repos, self.datasets, self.blobs, self.requests = {}, set(), {}, []
        self.role, self.is_full = "write", False

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()
        return self

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()


class Handler(BaseHTTPRequestHandler):
    def answer(self):
        hub, path = self.server, unquote(urlsplit(self.path).path)
        hub.requests.append(f"{self.command} {path}")
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        status, content, headers = (*self.route(hub, path, body), {})[:3]
        content = content if isinstance(content, bytes) else json.dumps(content).encode()
        self.send_response(status)
        for name, value in (headers | {"Content-Length": len(content)}).items():
            self.send_header(name, value)
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(content)

    do_GET = do_HEAD = do_POST = do_PUT = answer

    def route(self, hub, path, body):
        if path.startswith("/storage/"):  # a signed address, which takes no token
            hub.blobs[hashlib.sha256(body).hexdigest()] = body
            return 200, {}
        if self.headers.get("Authorization") != f"Bearer {TOKEN}":
            return 401, {"error": "Invalid credentials"}
        if path == "/api/whoami-v2":
            return 200, {"name": USER, "auth": {"accessToken": {"role": hub.role}}}
        if path == "/api/validate-yaml":
            return 200, {}
        if path == "/api/repos/create":
            asked = json.loads(body)
            if asked["organization"] != USER:
                return 403, {"error": "You don't have the rights to create a model under this namespace"}
            name = f"{USER}/{asked['name']}"
            hub.repos[name] = Repo(asked.get("private") or asked.get("visibility") == "private")
            return 200, {"url": f"{hub.url}/{name}"}
        if (name := path.removeprefix("/api/datasets/")) in hub.datasets:
            return 200, {"id": name}
        name, rest = re.fullmatch(rf"(?:/api/models)?/{REPO}(.*)", path.replace(".git/", "/")).groups()
        if name not in hub.repos:
            return 404, {"error": "Repository not found"}, {"X-Error-Code": "RepoNotFound"}
        return self.in_repo(hub, name, hub.repos[name], rest, body)

    def in_repo(self, hub, name, repo, rest, body):
        if rest == "/preupload/main":
            paths = [file["path"] for file in json.loads(body)["files"]]
            modes = {path: "lfs" if path.endswith(".safetensors") else "regular" for path in paths}
            return 200, {"files": [{"path": p, "uploadMode": modes[p], "shouldIgnore": False} for p in paths]}
        if rest == "/info/lfs/objects/batch":
            if hub.is_full:
                return 403, {"error": "Private repository storage limit reached"}
            actions = {"actions": {"upload": {"href": f"{hub.url}/storage/"}}}
            return 200, {"objects": [each | actions for each in json.loads(body)["objects"]]}
        if rest == "/commit/main":
            header, *changes = map(json.loads, body.splitlines())
            if header["value"].get("parentCommit", repo.sha) != repo.sha:
                return 412, {"error": "A commit has happened since"}
            for kind, file in ((change["key"], change["value"]) for change in changes):
                if kind == "deletedFile":
                    del repo.files[file["path"]]
                else:
                    content = (
                        hub.blobs[file["oid"]] if kind == "lfsFile" else base64.b64decode(file["content"])
                    )
                    repo.files[file["path"]] = content
            return 200, {"commitUrl": f"{hub.url}/{name}/commit/{repo.sha}", "commitOid": repo.sha}
        if not rest or rest.startswith("/revision/"):
            siblings = [{"rfilename": path} for path in repo.files]
            return 200, {"id": name, "sha": repo.sha, "private": repo.private, "siblings": siblings}
        if re.fullmatch(r"/tree/\w+", rest):
            return 200, [
                {"type": "file", "path": path, "size": len(content), "oid": hashlib.sha1(content).hexdigest()}
                for path, content in repo.files.items()
            ]
        content = repo.files.get(rest.split("/", 3)[-1]) if rest.startswith("/resolve/") else None
        if content is None:
            return 404, {}, {"X-Error-Code": "EntryNotFound", "X-Repo-Commit": repo.sha}
        return 200, content, {"ETag": f'"{hashlib.sha1(content).hexdigest()}"', "X-Repo-Commit": repo.sha}

    def log_message(self, *_):
        pass
