"""A stand-in for the Hugging Face Hub, on loopback. It serves `root/owner/name/`."""

import json
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit


class MockHub(ThreadingHTTPServer):
    def __init__(self, root):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.root, self.url, self.bytes_served = root, f"http://127.0.0.1:{self.server_port}", 0
        threading.Thread(target=self.serve_forever, daemon=True).start()

    def repository(self, name):
        (self.root / name).mkdir(parents=True, exist_ok=True)
        return self.root / name

    def close(self):
        self.shutdown()
        self.server_close()


class _Handler(BaseHTTPRequestHandler):
    def log_message(self, *arguments):
        pass

    def _send(self, status, body, **headers):
        self.send_response(status)
        for name, value in {"Content_Length": len(body), **headers}.items():
            self.send_header(name.replace("_", "-"), str(value))
        self.end_headers()
        self.wfile.write(body)

    def do_GET(self):
        path, root = unquote(urlsplit(self.path).path), self.server.root
        listing = re.fullmatch(r"/api/models/([^/]+/[^/]+)(/revision/\w+)?", path)
        download = re.fullmatch(r"/([^/]+/[^/]+)/resolve/\w+/(.+)", path)
        if listing and (folder := root / listing[1]).is_dir():
            names = [{"rfilename": str(file.relative_to(folder))} for file in folder.rglob("*") if file.is_file()]
            self._send(200, json.dumps({"id": listing[1], "sha": "c0ffee" * 6 + "c0de", "siblings": names}).encode())
        elif download and (file := root / download[1] / download[2]).is_file():
            start, end = map(int, self.headers["Range"].removeprefix("bytes=").split("-"))
            data = file.read_bytes()
            part = data[start : end + 1]
            self.server.bytes_served += len(part)
            self._send(206, part, Content_Range=f"bytes {start}-{start + len(part) - 1}/{len(data)}")
        else:
            self._send(404, b"{}", X_Error_Code="RepoNotFound")
