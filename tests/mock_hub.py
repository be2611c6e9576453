"""As much of the Hub as a push and a download need, on loopback. It keeps all that it is sent."""

import base64
import hashlib
import json
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import urlparse


class Handler(BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def reply(self, body, status=200, **headers):
        body = body if isinstance(body, bytes) else json.dumps(body).encode()
        self.send_response(status)
        for name, value in {"Content_Length": len(body), **headers}.items():
            self.send_header(name.replace("_", "-"), str(value))
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(body)

    def receive(self):
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        self.server.credentials.add(self.headers.get("Authorization"))
        others = [value for name, value in self.headers.items() if name.lower() != "authorization"]
        self.server.received += [self.path.encode(), repr(others).encode(), body]
        return urlparse(self.path).path, body

    def do_GET(self):
        path, _ = self.receive()
        files, commit = self.server.published, "1" * 40
        if "/resolve/" in path and (content := files.get(path.rpartition("/")[2])) is not None:
            self.reply(content, ETag=hashlib.sha1(content).hexdigest(), X_Repo_Commit=commit)
        elif path.startswith("/api/models/") and "/tree/" not in path:
            self.reply({"id": "user/model", "sha": commit, "siblings": [{"rfilename": name} for name in files]})
        elif path.endswith(("/tree/main", f"/tree/{commit}")):
            self.reply([{"type": "file", "path": name, "size": len(files[name]), "oid": commit} for name in files])
        else:
            self.reply({}, 404, X_Error_Code="EntryNotFound", X_Repo_Commit=commit)

    do_HEAD = do_GET

    def do_POST(self):
        (path, body), url = self.receive(), f"{self.server.url}/user/model"
        if "/preupload/" in path:
            files = json.loads(body)["files"]
            self.reply({"files": [{"path": f["path"], "uploadMode": "regular", "shouldIgnore": False} for f in files]})
        elif "/commit/" in path:
            items = [item["value"] for item in map(json.loads, body.splitlines()) if item["key"] == "file"]
            files = {item["path"]: base64.b64decode(item["content"]) for item in items}
            self.server.received += files.values()
            self.server.revisions.append({**(self.server.revisions or [{}])[-1], **files})
            self.reply({"commitUrl": f"{url}/commit/{'2' * 40}", "commitOid": "2" * 40})
        else:
            self.reply({"url": url})


@contextmanager
def mock_hub(published=None):
    """`published` maps file names to what a download gives. `hub.env` points a child process at it."""
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as hub:
        hub.published, hub.received, hub.revisions, hub.credentials = published or {}, [], [], set()
        hub.url = f"http://127.0.0.1:{hub.server_port}"
        hub.env = {
            "HF_ENDPOINT": hub.url,
            "HF_HUB_OFFLINE": "0",
            "HF_HUB_DISABLE_XET": "1",
            "HF_HUB_DISABLE_TELEMETRY": "1",
            "NO_PROXY": "127.0.0.1",
            "no_proxy": "127.0.0.1",
        }
        threading.Thread(target=hub.serve_forever, daemon=True).start()
        try:
            yield hub
        finally:
            hub.shutdown()
