"""Stands between a harness and the node, on loopback.

It sends every request to one instance, counts tokens, and writes replies down. A run that starts again is given
those first, so any harness resumes.
"""

import contextlib
import hashlib
import json
import secrets
import threading
from collections import Counter
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from typing import Any
from urllib.parse import urlencode

import msgspec

from covey.cli.client import NodeClient
from covey.cli.instances import Placed
from covey.errors import CoveyError

FORMAT = 1
_COUNTS = {
    "prompt_tokens": ("prompt_tokens", "input_tokens", "cache_read_input_tokens", "prompt_eval_count"),
    "completion_tokens": ("completion_tokens", "output_tokens", "eval_count"),
}


class _Reply(msgspec.Struct):
    format: int
    key: str
    content_type: str
    body: str


def _usage(body: str) -> Counter[str]:
    """Of a whole reply or a stream, in any dialect. The last figures count."""
    for line in reversed(body.split("\n")):
        with contextlib.suppress(ValueError, AttributeError):
            event = json.loads(line.removeprefix("data: "))
            figures = event.get("usage") or (event.get("response", {}).get("usage") if "type" in event else event)
            if found := +Counter({name: sum(figures.get(key, 0) for key in keys) for name, keys in _COUNTS.items()}):
                return found + Counter(requests=1)
    return Counter()


class Meter(ThreadingHTTPServer):
    request_queue_size = 128

    def __init__(self, client: NodeClient, placed: Placed, journal: Path) -> None:
        super().__init__(("127.0.0.1", 0), _Handler)
        self.client, self.placed, self.usage = client, placed, Counter[str]()
        self.secret = f"/{secrets.token_hex(16)}"  # it holds the node's key, so it must not be open to all
        self.url = f"http://127.0.0.1:{self.server_port}{self.secret}"
        self._lock, self._asked, self._places = threading.Lock(), Counter[str](), dict[str, int]()
        self._journal = journal.open("a+b")
        self._journal.seek(start := 0)
        for line in self._journal:
            with contextlib.suppress(msgspec.DecodeError):  # cut short by the interruption
                self._places[msgspec.json.decode(line, type=_Reply).key] = start
            start += len(line)
        self._journal.write(b"\n")
        threading.Thread(target=self.serve_forever, args=[0.05], daemon=True).start()

    def server_close(self) -> None:
        self.shutdown()
        super().server_close()
        self._journal.close()

    def recall(self, path: str, body: bytes) -> tuple[str, _Reply | None]:
        """A request that is repeated, to draw several samples, gets a reply of its own each time."""
        digest = hashlib.sha256(path.encode() + body).hexdigest()
        with self._lock:
            self._asked[digest] += 1
            if (key := f"{digest}-{self._asked[digest]}") not in self._places:
                return key, None
            self._journal.seek(self._places[key])
            reply = msgspec.json.decode(self._journal.readline(), type=_Reply)
            self.usage += _usage(reply.body)
            return key, reply

    def record(self, key: str, content_type: str, body: str) -> None:
        if usage := _usage(body):  # which an error lacks
            with self._lock:
                self.usage += usage
                self._journal.write(msgspec.json.encode(_Reply(FORMAT, key, content_type, body)) + b"\n")
                self._journal.flush()


class _Handler(BaseHTTPRequestHandler):
    server: Meter

    def log_message(self, format: str, *arguments: Any) -> None: ...

    def _begin(self, status: int, content_type: str) -> None:
        self.send_response(status)
        self.send_header("Content-Type", content_type)
        self.end_headers()

    def _pass_on(self, path: str, body: bytes) -> None:
        meter, model = self.server, {"model": self.server.placed.model_id}
        # lm-eval names no model when it tokenises, and would leave out the token that starts a text.
        path += f"?{urlencode(model)}" if path == "/tokenizer_info" else ""
        if path == "/tokenize" and "model" not in (asked := json.loads(body)):
            body = json.dumps(asked | model | {"add_special_tokens": True}).encode()
        key, known = meter.recall(path, body)
        if known:
            self._begin(200, known.content_type)
            self.wfile.write(known.body.encode())
            return
        headers = {"X-Covey-Instance": meter.placed.instance_id, "Content-Type": self.headers.get("Content-Type", "")}
        with meter.client.relay(self.command, path, body, headers) as response:
            self._begin(response.status_code, content_type := response.headers.get("Content-Type", ""))
            pieces = []
            for piece in response.iter_bytes():
                self.wfile.write(piece)
                pieces.append(piece)
        meter.record(key, content_type, b"".join(pieces).decode(errors="replace"))

    def do_POST(self) -> None:
        if not secrets.compare_digest(self.path[: len(self.server.secret)].encode(), self.server.secret.encode()):
            self.send_error(404)
            return
        with contextlib.suppress(CoveyError, ConnectionError):  # the harness sees the connection close
            self._pass_on(
                self.path.removeprefix(self.server.secret), self.rfile.read(int(self.headers.get("Content-Length", 0)))
            )

    do_GET = do_POST
