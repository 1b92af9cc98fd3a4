"""A stand-in for the Hugging Face Hub on loopback, with the routes that uploads and downloads take."""

import base64
import hashlib
import json
import re
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qs, unquote, urlparse

TOKEN = "a-token-for-tests"


class Hub(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.repos, self.blobs, self.refuses_commits, self.sent = {}, {}, False, 0
        self.refuses_blobs = False
        self.writable = {"tests"}  # The owners in whose name the token may write.


class Handler(BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def handle_any(self):
        self.body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        path = unquote(urlparse(self.path).path)
        self.authorised = self.headers.get("Authorization") == f"Bearer {TOKEN}"
        if self.command == "POST" and not self.authorised and "validate-yaml" not in path:
            return self.reply({"error": "Invalid token"}, 401)
        path = path.replace("/api/datasets/", "/api/models/datasets/")
        for pattern, route in ROUTES.items():
            if found := re.fullmatch(pattern.replace("REPO", "((?:datasets/)?[^/]+/[^/]+)"), path):
                return route(self, *found.groups())
        self.reply({"error": "Not found"}, 404)

    do_GET = do_HEAD = do_POST = do_PUT = handle_any

    def reply(self, content, status=200, headers=None):
        body = content if isinstance(content, bytes) else json.dumps(content).encode()
        self.send_response(status)
        for name, value in {"Content-Length": len(body), **(headers or {})}.items():
            self.send_header(name, str(value))
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(body)

    def auth_check(self, repo, write):
        if self.visible(repo):
            refused = write and repo.split("/")[0] not in self.server.writable
            self.reply(*({"error": "This token may not write here"}, 403) if refused else ({},))

    def create(self):
        asked = json.loads(self.body)
        repo = f"{asked.get('organization') or 'tests'}/{asked['name']}"
        if repo.split("/")[0] not in self.server.writable:
            return self.reply({"error": "This token may not create models here"}, 403)
        private = bool(asked.get("private")) or asked.get("visibility") == "private"
        self.server.repos.setdefault(repo, {"private": private, "files": {}, "sha": "0" * 40})
        self.reply({"url": f"{self.server.url}/{repo}"})

    def preupload(self, repo):
        paths = [file["path"] for file in json.loads(self.body)["files"]]
        modes = {path: "lfs" if path.endswith(".safetensors") else "regular" for path in paths}
        self.reply({"files": [{"path": path, "uploadMode": modes[path], "shouldIgnore": False} for path in paths]})

    def lfs_batch(self, repo):
        objects = json.loads(self.body)["objects"]
        for entry in objects:
            entry["actions"] = {"upload": {"href": f"{self.server.url}/blobs/{entry['oid']}"}}
        self.reply({"objects": objects})

    def store_blob(self, oid):
        if self.server.refuses_blobs:
            return self.reply({"error": "The file is too large"}, 400)
        self.server.blobs[hashlib.sha256(self.body).hexdigest()] = self.body
        self.reply({})

    def commit(self, repo):
        if self.server.refuses_commits:
            return self.reply({"error": "Storage quota reached"}, 403)
        state = self.server.repos[repo]
        for line in map(json.loads, self.body.splitlines()):
            if line["key"] == "file":
                state["files"][line["value"]["path"]] = base64.b64decode(line["value"]["content"])
            elif line["key"] == "lfsFile":
                state["files"][line["value"]["path"]] = self.server.blobs[line["value"]["oid"]]
            elif line["key"] == "deletedFile":
                state["files"].pop(line["value"]["path"], None)
        state["sha"] = hashlib.sha1(self.body).hexdigest()
        self.reply({"commitUrl": f"{self.server.url}/{repo}/commit/{state['sha']}", "commitOid": state["sha"]})

    def visible(self, repo):
        state = self.server.repos.get(repo)
        if state is None or (state["private"] and not self.authorised):
            return self.reply({"error": "Repository not found"}, 401, {"X-Error-Code": "RepoNotFound"})
        if state.get("gated") and not self.authorised:
            return self.reply({"error": "Access is restricted"}, 401, {"X-Error-Code": "GatedRepo"})
        return state

    def info(self, repo, revision):
        if state := self.visible(repo):
            state = state.get("branches", {}).get(revision, state)
            siblings = [{"rfilename": name} for name in state["files"]]
            self.reply({"id": repo, "private": state["private"], "sha": state["sha"], "siblings": siblings})

    def tree(self, repo, folder):
        if state := self.visible(repo):
            files = {} if folder else state["files"]
            self.reply([{"type": "file", "path": n, "size": len(c), "oid": "0" * 40} for n, c in files.items()])

    def paths_info(self, repo):
        files, asked = self.server.repos[repo]["files"], parse_qs(self.body.decode())["paths"]
        self.reply([{"type": "file", "path": n, "size": len(files[n]), "oid": "0" * 40} for n in asked if n in files])

    def resolve(self, repo, revision, name):
        if state := self.visible(repo):
            branches = state.get("branches", {})
            state = next((own for key, own in branches.items() if revision in (key, own["sha"])), state)
            headers = {"X-Repo-Commit": state["sha"]}
            if name not in state["files"]:
                return self.reply({"error": "Entry not found"}, 404, {**headers, "X-Error-Code": "EntryNotFound"})
            content = state["files"][name]
            headers["ETag"] = f'"{hashlib.sha256(content).hexdigest()}"'
            if part := re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers.get("Range", "")):
                content = content[int(part[1]) : int(part[2]) + 1]
            self.server.sent += len(content) * (self.command == "GET")
            self.reply(content, 206 if part else 200, headers)


ROUTES = {
    "/api/models/REPO/auth-check(/write)?": Handler.auth_check,
    "/api/repos/create": Handler.create,
    "/api/validate-yaml": lambda handler: handler.reply({}),
    "/api/models/REPO/preupload/main": Handler.preupload,
    "/REPO.git/info/lfs/objects/batch": Handler.lfs_batch,
    "/blobs/(.+)": Handler.store_blob,
    "/api/models/REPO/commit/main": Handler.commit,
    "/api/models/REPO/paths-info/[^/]+": Handler.paths_info,
    "/api/models/REPO/tree/[^/]+(/.+)?": Handler.tree,
    "/api/models/REPO(?:/revision/(.+))?": Handler.info,
    "/REPO/resolve/([^/]+)/(.+)": Handler.resolve,
}
