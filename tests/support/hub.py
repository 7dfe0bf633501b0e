"""A stand-in for the Hugging Face Hub, on loopback. It serves `root/owner/name/`, counts bytes, and can misbehave.

Run as a module, it serves a folder on a given port, for tests inside a network namespace.
"""

import json
import re
import sys
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from typing import NamedTuple
from urllib.parse import parse_qs, quote, unquote, urlsplit

REVISION = "c0ffee" * 6 + "c0de"
_PIECE = 1 << 14


class Request(NamedTuple):
    path: str
    range: str | None
    token: str | None


class MockHub(ThreadingHTTPServer):
    request_queue_size = 128

    def __init__(self, root, port=0):
        super().__init__(("127.0.0.1", port), _Handler)
        self.root, self.url, self.revision = root, f"http://127.0.0.1:{self.server_port}", REVISION
        self.bytes_served, self.requests, self.lock = 0, [], threading.Lock()
        self.ignores_range = self.is_gone = False
        self.gated, self.statuses, self.extra_names = set(), [], []  # `statuses` answer the next requests for files
        self.redirect_to = self.bytes_per_second = None
        # Once so many bytes are served: one reply falls silent; one is cut off; all wait until `hold_at` is None.
        self.stall_at = self.cut_at = self.hold_at = None
        self.closed = threading.Event()
        threading.Thread(target=self.serve_forever, args=[0.02], daemon=True).start()

    def repository(self, name):
        (self.root / name).mkdir(parents=True, exist_ok=True)
        return self.root / name

    def has_reached(self, fault):
        with self.lock:
            if (limit := getattr(self, fault)) is None or self.bytes_served < limit:
                return False
            setattr(self, fault, None)
            return True

    def handle_error(self, request, address):
        if not isinstance(sys.exception(), ConnectionError):
            super().handle_error(request, address)

    def close(self):
        self.closed.set()
        self.shutdown()
        self.server_close()


class _Handler(BaseHTTPRequestHandler):
    def log_message(self, *arguments):
        pass

    def _head(self, status, length, **headers):
        self.send_response(status)
        for name, value in {"Content_Length": length, **headers}.items():
            self.send_header(name.replace("_", "-"), str(value))
        self.end_headers()

    def _json(self, value, status=200, **headers):
        self._head(status, len(body := json.dumps(value).encode()), **headers)
        self.wfile.write(body)

    def _file(self, file):
        hub, size = self.server, file.stat().st_size
        if hub.ignores_range or "Range" not in self.headers:
            start, end = 0, size
            self._head(200, size)
        else:
            start, last = map(int, self.headers["Range"].removeprefix("bytes=").split("-"))
            end = min(size, last + 1)
            self._head(206, end - start, Content_Range=f"bytes {start}-{end - 1}/{size}")
        with file.open("rb") as source:
            source.seek(start)
            for at in range(start, end, _PIECE):
                while (hub.hold_at or sys.maxsize) <= hub.bytes_served and not hub.closed.wait(0.02):
                    pass
                if at > start and (hub.has_reached("cut_at") or (hub.has_reached("stall_at") and hub.closed.wait())):
                    return
                self.wfile.write(piece := source.read(min(_PIECE, end - at)))
                with hub.lock:
                    hub.bytes_served += len(piece)
                    time.sleep(len(piece) / hub.bytes_per_second if hub.bytes_per_second else 0)

    def _search(self, query):
        names = [folder.relative_to(self.server.root) for folder in sorted(self.server.root.glob("*/*"))]
        names = [name for name in names if query.get("search", [""])[0].lower() in str(name).lower()]
        names = [name for name in names if "filter" not in query or list((self.server.root / name).glob("*.gguf"))]
        self._json([{"id": str(name), "downloads": 1200, "likes": 3, "tags": ["gguf"]} for name in names])

    def do_GET(self):
        hub, url = self.server, urlsplit(self.path)
        path = unquote(url.path)
        hub.requests.append(Request(path, self.headers["Range"], self.headers["Authorization"]))
        listing = re.fullmatch(r"/api/models/([^/]+/[^/]+)(/revision/\w+)?", path)
        download = re.fullmatch(r"/([^/]+/[^/]+)/resolve/\w+/(.+)", path)
        if hub.is_gone:
            return
        if path == "/api/models":
            self._search(parse_qs(url.query))
        elif listing and (folder := hub.root / listing[1]).is_dir():
            names = [*(str(file.relative_to(folder)) for file in folder.rglob("*") if file.is_file()), *hub.extra_names]
            self._json({"id": listing[1], "sha": hub.revision, "siblings": [{"rfilename": name} for name in names]})
        elif not download or not (file := hub.root / download[1] / download[2]).is_file():
            self._json({}, 404, X_Error_Code="RepoNotFound")
        elif download[1] in hub.gated and "Authorization" not in self.headers:
            self._json({}, 401, X_Error_Code="GatedRepo")
        elif hub.redirect_to:
            self._json({}, 302, Location=f"{hub.redirect_to.url}{quote(path)}?signature=secret")
        elif hub.statuses:
            self._json({}, hub.statuses.pop(0), Retry_After=7)
        else:
            self._file(file)


if __name__ == "__main__":
    server = MockHub(Path(sys.argv[1]), int(sys.argv[2]))
    print("ready", flush=True)
    sys.stdin.read()
    print(json.dumps(server.requests))
