"""A mock of the Hub's upload and download endpoints, on a loopback address."""

import base64
import hashlib
import json
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import PurePosixPath
from urllib.parse import parse_qs, unquote

import datasets
import pytest
from huggingface_hub import constants, hf_api


class HubRequestHandler(BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def send_json(self, value, status=200):
        self.send_bytes(json.dumps(value).encode(), status)

    def send_bytes(self, body, status=200, headers=None):
        self.send_response(status)
        for name, value in {"Content-Length": str(len(body)), **(headers or {})}.items():
            self.send_header(name, value)
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(body)

    def do_GET(self):
        hub = self.server
        if hub.private is None:
            self.send_json({"error": "not found"}, 404)
        elif hub.read_only and self.path.endswith("/auth-check/write"):
            self.send_json({"error": "forbidden"}, 403)
        elif "/tree/" in self.path:
            self.send_json(
                [{"type": "file", "path": name, "size": 1, "oid": "0"} for name in hub.files]
            )
        else:
            self.send_json({"id": "team/corpus", "private": hub.private})

    def do_POST(self):
        hub, body = self.server, self.rfile.read(int(self.headers["Content-Length"]))
        is_dataset = "/datasets/" in self.path or b'"dataset"' in body[:200]
        url = f"{hub.url}/{'datasets/team/corpus' if is_dataset else 'team/tagger'}"
        if hub.read_only:
            self.send_json({"error": "forbidden"}, 403)
        elif self.path.endswith("/repos/create"):
            request = json.loads(body)
            if hub.private is None:
                hub.private = request.get("private") or request.get("visibility") == "private"
            self.send_json({"url": url})
        elif "/preupload/" in self.path:
            upload_fields = {"uploadMode": "regular", "shouldIgnore": False}
            self.send_json(
                {
                    "files": [
                        {"path": file["path"], **upload_fields}
                        for file in json.loads(body)["files"]
                    ]
                }
            )
        elif "/commit/" in self.path:
            for operation in map(json.loads, body.splitlines()):
                if operation["key"] == "file":
                    hub.files[operation["value"]["path"]] = base64.b64decode(
                        operation["value"]["content"]
                    )
                elif operation["key"] == "deletedFile":
                    del hub.files[operation["value"]["path"]]
            self.send_json({"commitUrl": f"{url}/commit/{'0' * 40}", "commitOid": "0" * 40})
        else:
            self.send_json({})


class PrivateRepositoryHandler(HubRequestHandler):
    """Serves `server.revisions` (dicts of files) to clients authorized by `server.token`."""

    def do_GET(self):
        hub, (path, _, query) = self.server, self.path.partition("?")
        body = self.rfile.read(int(self.headers.get("Content-Length", 0))).decode()
        _, repository_prefix, route = path.partition(f"/datasets/{hub.name}")
        if not repository_prefix or self.headers.get("Authorization") != f"Bearer {hub.token}":
            return self.send_bytes(b"", 404, {"X-Error-Code": "RepoNotFound"})
        route_parts = [*(route or "/revision/main").split("/", 3), ""][:4]
        _, action, revision, name = map(unquote, route_parts)
        commits = {compute_sha1(key.encode()): key for key in hub.revisions}
        revision = commits.get(revision, revision)
        if revision not in hub.revisions:
            return self.send_bytes(b"", 404, {"X-Error-Code": "RevisionNotFound"})
        files, commit = hub.revisions[revision], compute_sha1(revision.encode())
        entries = {
            key: {"type": "file", "path": key, "size": len(data), "oid": compute_sha1(data)}
            for key, data in files.items()
        }
        for directory in {
            str(parent) for key in files for parent in PurePosixPath(key).parents[:-1]
        }:
            entries[directory] = {"type": "directory", "path": directory, "oid": "0"}
        if action == "revision":
            self.send_json({"id": hub.name, "sha": commit, "private": True})
        elif action == "paths-info":
            self.send_json([entries[key] for key in parse_qs(body)["paths"] if key in entries])
        elif action == "tree" and (not name or name in entries.keys() - files.keys()):
            is_recursive = "recursive=true" in query.lower()
            descendants = [key for key in entries if key.startswith(name) and key != name]
            self.send_json(
                [
                    entries[key]
                    for key in descendants
                    if is_recursive or key.rpartition("/")[0] == name
                ]
            )
        elif action == "resolve" and name in files:
            self.send_bytes(
                files[name], 200, {"ETag": compute_sha1(files[name]), "X-Repo-Commit": commit}
            )
        else:
            self.send_bytes(b"", 404, {"X-Error-Code": "EntryNotFound", "X-Repo-Commit": commit})

    do_HEAD = do_POST = do_GET


def compute_sha1(data):
    return hashlib.sha1(data).hexdigest()


def _redirect_hub_clients(url, monkeypatch):
    """Both libraries copy `HF_ENDPOINT` into several globals when they are imported."""
    monkeypatch.setenv("HF_ENDPOINT", url)
    monkeypatch.setenv("HF_TOKEN", "hf_test")
    monkeypatch.setenv("HF_HUB_DISABLE_XET", "1")
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_XET", True)
    monkeypatch.setattr(hf_api.api, "endpoint", url)
    for module, endpoint_name, template_name in (
        (constants, "ENDPOINT", "HUGGINGFACE_CO_URL_TEMPLATE"),
        (datasets.config, "HF_ENDPOINT", "HUB_DATASETS_URL"),
    ):
        template = getattr(module, template_name).removeprefix(getattr(module, endpoint_name))
        monkeypatch.setattr(module, endpoint_name, url)
        monkeypatch.setattr(module, template_name, url + template)


@contextmanager
def serve_mock_hub(handler=HubRequestHandler, redirects_clients=True):
    """With `redirects_clients`, this process and its children send every Hub request here."""
    with (
        ThreadingHTTPServer(("127.0.0.1", 0), handler) as hub,
        pytest.MonkeyPatch.context() as monkeypatch,
    ):
        hub.url, hub.private, hub.files = f"http://127.0.0.1:{hub.server_port}", None, {}
        hub.read_only = False  # Whether the client's token lacks write access.
        if redirects_clients:
            _redirect_hub_clients(hub.url, monkeypatch)
        threading.Thread(target=hub.serve_forever, args=[0.01], daemon=True).start()
        try:
            yield hub
        finally:
            hub.shutdown()
