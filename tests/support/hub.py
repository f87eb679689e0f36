"""A stand-in for the model hub on loopback. It serves the folders `root/org/repo` as repositories."""

import hashlib
import json
import re
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit


class Hub(ThreadingHTTPServer):
    def __init__(self, root):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.root = root
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.commit = "a" * 40
        self.requests = []
        # The files that were sent whole.
        self.downloads = []
        # A status and an error code with which to answer everything.
        self.refusal = None
        self.honours_ranges = True

    def repository(self, name):
        folder = self.root / name
        folder.mkdir(parents=True, exist_ok=True)
        return folder

    def stop(self):
        self.shutdown()
        self.server_close()

    def handle_error(self, request, client_address):
        """A client that wanted only a file's start hangs up."""


@contextmanager
def running_hub(root):
    hub = Hub(root)
    threading.Thread(target=hub.serve_forever, args=(0.01,), daemon=True).start()
    try:
        yield hub
    finally:
        hub.stop()


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        hub, path = self.server, unquote(urlsplit(self.path).path)
        hub.requests.append(path)
        listing = re.fullmatch(r"/api/models/([^/]+/[^/]+)(/revision/.*)?", path)
        file = re.fullmatch(r"/([^/]+/[^/]+)/resolve/[^/]+/(.+)", path)
        if hub.refusal:
            self._send(hub.refusal[0], b"{}", {"X-Error-Code": hub.refusal[1]})
        elif listing and (hub.root / listing[1]).is_dir():
            self._list(listing[1])
        elif file and (hub.root / file[1] / file[2]).is_file():
            self._send_file(file[1], file[2])
        else:
            self._send(404, b"{}", {"X-Error-Code": "EntryNotFound" if file else "RepoNotFound"})

    def do_HEAD(self):
        self.do_GET()

    def _list(self, name):
        folder = self.server.root / name
        files = [
            {"rfilename": path.relative_to(folder).as_posix(), "size": path.stat().st_size}
            for path in folder.rglob("*")
            if path.is_file()
        ]
        self._send(200, json.dumps({"id": name, "sha": self.server.commit, "siblings": files}).encode(), {})

    def _send_file(self, repository, name):
        hub = self.server
        content = (hub.root / repository / name).read_bytes()
        headers = {"X-Repo-Commit": hub.commit, "ETag": hashlib.sha256(content).hexdigest()}
        wanted = re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers.get("Range", ""))
        if wanted and hub.honours_ranges:
            return self._send(206, content[int(wanted[1]) : int(wanted[2]) + 1], headers)
        if self.command == "GET" and not wanted:
            hub.downloads.append(name)
        return self._send(200, content, headers)

    def _send(self, status, body, headers):
        self.send_response(status)
        for name, value in (headers | {"Content-Length": str(len(body))}).items():
            self.send_header(name, value)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    def log_message(self, *_):
        pass
