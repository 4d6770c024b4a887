"""A stand-in for the Hugging Face Hub on loopback, which serves folders as commits."""

import hashlib
import json
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote

from tests.e2e.live import clean_environment

_PATH = re.compile(r"(?:/api/models)?/([^/]+/[^/]+)(?:/(resolve|tree|revision)/([^/]+)/?(.*))?")


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        hub = self.server
        hub.asked.append(self.path)
        name, kind, revision, file = _PATH.fullmatch(self.path.partition("?")[0]).groups()
        if name not in hub.refs:
            return self.answer(404, b"{}", {"X-Error-Code": "RepoNotFound"})
        if (commit := hub.refs[name].get(unquote(revision or "main"))) is None:
            return self.answer(404, b"{}", {"X-Error-Code": "RevisionNotFound"})
        files = hub.commits[commit]
        if kind == "tree":
            listed = [{"type": "file", "path": path, "size": len(files[path]), "oid": commit} for path in files]
            return self.answer(200, json.dumps(listed).encode(), {})
        if kind != "resolve":
            return self.answer(200, json.dumps({"id": name, "sha": commit}).encode(), {})
        if name.endswith("/gated"):
            return self.answer(401, b"{}", {"X-Error-Code": "GatedRepo"})
        if file not in files:
            return self.answer(404, b"{}", {"X-Error-Code": "EntryNotFound", "X-Repo-Commit": commit})
        headers = {"X-Repo-Commit": commit, "ETag": hashlib.sha1(files[file]).hexdigest()}
        if wanted := re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers.get("Range", "")):
            hub.range_bytes += len(part := files[file][int(wanted[1]) : int(wanted[2]) + 1])
            return self.answer(206, part, headers)
        if self.command == "GET":
            hub.downloaded.append(f"{name}/{file}")
        return self.answer(200, files[file], headers)

    do_HEAD = do_GET  # noqa: N815

    def answer(self, status, body, headers):
        self.send_response(status)
        for name, value in (headers | {"Content-Length": len(body)}).items():
            self.send_header(name, str(value))
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    def log_message(self, *_):
        pass


class StandInHub(ThreadingHTTPServer):
    def __init__(self, home):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.refs, self.commits, self.asked, self.downloaded = {}, {}, [], []
        self.range_bytes = 0
        self.env = {name: value for name, value in clean_environment().items() if not name.startswith("HF_")}
        self.env |= {"HF_ENDPOINT": f"http://127.0.0.1:{self.server_port}", "HF_HOME": str(home)}
        self.env |= {"no_proxy": "127.0.0.1"}

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=[0.01], daemon=True).start()
        return self

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()

    @property
    def weights_downloaded(self):
        return [file for file in self.downloaded if file.endswith((".safetensors", ".gguf"))]

    def publish(self, name, files, branch="main"):
        """`files` is a folder, or texts by their names. Returns the new commit."""
        if isinstance(files, dict):
            files = {path: text.encode() for path, text in files.items()}
        else:
            files = {str(path.relative_to(files)): path.read_bytes() for path in files.rglob("*") if path.is_file()}
        self.commits[commit := f"{len(self.commits) + 1:040x}"] = files
        self.refs.setdefault(name, {}).update({branch: commit, commit: commit})
        return commit
