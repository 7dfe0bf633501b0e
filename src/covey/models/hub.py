"""A repository on the Hugging Face Hub, read by range requests at one pinned revision."""

import tempfile
import threading
import time
from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TypeVar

import httpx2
from huggingface_hub import HfApi, constants, get_session, hf_hub_url
from huggingface_hub.errors import GatedRepoError, HfHubHTTPError
from huggingface_hub.utils import (  # type: ignore[attr-defined]
    build_hf_headers,
    hf_raise_for_status,
    parse_ratelimit_headers,
)

from covey.errors import CoveyError, Fault

# Seconds between tries that gain nothing. Somebody is waiting for a listing.
_LISTING_DELAYS, _READ_DELAYS = (0.3, 1), (0.2, 0.5, 1, 2, 4, 8, 15, 30)
_LONGEST_ADVISED_DELAY = 300  # the Hub counts requests in windows of five minutes
_LISTING_SECONDS = 30
_UNENCODED = {"Accept-Encoding": "identity"}
_Result = TypeVar("_Result")

# Otherwise the library describes this machine's software in each request, and makes requests of its own for that.
constants.HF_HUB_DISABLE_TELEMETRY = True


def is_switched_off() -> bool:
    """By HF_HUB_OFFLINE."""
    return constants.is_offline_mode()


def cache_folder() -> Path:
    return Path(constants.HF_HUB_CACHE)


def _explain(repo: str, error: Exception) -> CoveyError:
    status = error.response.status_code if isinstance(error, HfHubHTTPError) else None
    if isinstance(error, GatedRepoError):
        return CoveyError(f"{repo} is gated. Accept its terms on the Hub, then set HF_TOKEN on each node.")
    if status in (401, 403, 404):
        message = f"Model {repo} was not found on the Hub. Check the name; a private model needs HF_TOKEN."
        return CoveyError(message, Fault.MODEL_NOT_FOUND)
    # Not the error's own text, which may hold a signed address.
    reason = f"it answers with status {status}" if status else str(error) or type(error).__name__
    host = httpx2.URL(constants.ENDPOINT).host
    return CoveyError(f"Cannot reach the Hub at {host} for {repo}: {reason.rstrip('.')}.", Fault.UNAVAILABLE)


def _advised_delay(response: httpx2.Response) -> float:
    if response.status_code == 429 and (limit := parse_ratelimit_headers(response.headers)):
        return float(limit.reset_in_seconds)
    after = response.headers.get("Retry-After", "")
    return float(after) if after.isdecimal() else 0


def _retry(
    repo: str,
    attempt: Callable[[], _Result],
    delays: Sequence[float],
    wait: Callable[[float], None] = time.sleep,
    gained: Callable[[], int] = int,
) -> _Result:
    left, before = iter(delays), gained()
    while True:
        try:
            return attempt()
        except (HfHubHTTPError, httpx2.HTTPError) as error:
            if gained() > before:
                left, before = iter(delays), gained()
            response = error.response if isinstance(error, HfHubHTTPError) else None
            delay = next(left, None)
            if delay is None or (response and response.status_code < 500 and response.status_code not in (408, 429)):
                raise _explain(repo, error) from error
            longest = _LONGEST_ADVISED_DELAY if delays is _READ_DELAYS else 5
            wait(max(delay, min(longest, _advised_delay(response)) if response else 0))


def search(query: str, limit: int) -> list[dict[str, Any]]:
    """GGUF repositories by downloads, or any if there are none."""

    def ask(tag: str | None) -> list[Any]:
        return list(HfApi().list_models(search=query or None, filter=tag, sort="downloads", limit=limit))

    return [
        {
            "id": model.id,
            "author": model.author or model.id.partition("/")[0],
            "downloads": model.downloads or 0,
            "likes": model.likes or 0,
            "last_modified": model.last_modified.isoformat() if model.last_modified else "",
            "tags": model.tags or [],
        }
        for model in _retry("a search", lambda: ask("gguf") or ask(None), _LISTING_DELAYS)
    ]


class _Spool:
    """A file on a server that ignores `Range`. It is read once, only as far as needed, into a nameless file."""

    def __init__(self, stream: Callable[[], Generator[bytes, None, None]], folder: Path | None) -> None:
        if folder:
            folder.mkdir(parents=True, exist_ok=True)
        self._stream, self._lock = stream, threading.Lock()
        self._file = tempfile.TemporaryFile(dir=folder)  # noqa: SIM115 (lives as long as this object)
        self._pieces: Generator[bytes, None, None] | None = None
        self._position = self.reached = 0

    def read(self, start: int, length: int) -> bytes:
        with self._lock:
            while self.reached < start + length:
                if self._pieces is None:
                    self._pieces, self._position = self._stream(), 0
                pieces, self._pieces = self._pieces, None  # a stream that fails is begun again
                if (piece := next(pieces, None)) is None:
                    raise httpx2.ReadError("the file ended early")
                self._file.seek(self._position)
                self._position += self._file.write(piece)
                self._pieces, self.reached = pieces, max(self.reached, self._position)
            self._file.seek(start)
            return self._file.read(length)


class HubFiles:
    def __init__(
        self,
        repo: str,
        revision: str | None = None,
        wait: Callable[[float], None] = time.sleep,
        scratch: Path | None = None,
    ) -> None:
        """`wait` sleeps between tries, and may raise to give up. `scratch` is a folder on a large disk."""
        info = _retry(
            repo, lambda: HfApi().model_info(repo, revision=revision, timeout=_LISTING_SECONDS), _LISTING_DELAYS, wait
        )
        self.repo, self.revision = repo, revision or info.sha or "main"
        listed = (file.rfilename for file in info.siblings or ())
        self.names: Sequence[str] = sorted(name for name in listed if not {"..", ""} & set(name.split("/")))
        self._wait, self._scratch = wait, scratch
        self._sizes: dict[str, int] = {}
        self._spools: dict[str, _Spool] = {}
        # Where the Hub sent us for each file. Going there directly saves a round trip, and the Hub's request quota.
        self._signed: dict[str, httpx2.URL] = {}

    def size(self, name: str) -> int:
        if name not in self._sizes:
            self.read(name, 0, 1)
        return self._sizes[name]

    def read(self, name: str, start: int, length: int) -> bytes:
        data = bytearray()

        def attempt() -> bytes:
            while len(data) < length:
                if spool := self._spools.get(name):
                    return spool.read(start, length)
                self._continue(name, start, length, data)
            return bytes(data)

        def gained() -> int:
            return self._spools[name].reached if name in self._spools else len(data)

        return _retry(self.repo, attempt, _READ_DELAYS, self._wait, gained)

    def _continue(self, name: str, start: int, length: int, data: bytearray) -> None:
        """Asks for what `data` still lacks, and keeps as much as arrives."""
        first, end = start + len(data), start + length
        with self._get(name, {"Range": f"bytes={first}-{end - 1}"}) as reply:
            if reply.status_code != 206:
                self._spool(name, reply)
                return
            span, _, size = reply.headers.get("Content-Range", "").removeprefix("bytes ").partition("/")
            if not span.startswith(f"{first}-") or not size.isdecimal():
                raise httpx2.ReadError("it sent another range than was asked for")
            self._sizes[name] = int(size)
            for piece in reply.iter_bytes():
                data += piece[: length - len(data)]
                self._wait(0)
        if start + len(data) == first:
            raise httpx2.ReadError("it sent nothing")

    def _spool(self, name: str, reply: httpx2.Response) -> None:
        def stream() -> Generator[bytes, None, None]:
            with self._get(name, {}) as whole:
                for piece in whole.iter_bytes():
                    self._wait(0)
                    yield piece

        stated = reply.headers.get("Content-Length", "")
        self._sizes[name] = int(stated) if stated.isdecimal() else sum(map(len, reply.iter_bytes()))
        self._spools.setdefault(name, _Spool(stream, self._scratch))

    @contextmanager
    def _get(self, name: str, headers: dict[str, str]) -> Iterator[httpx2.Response]:
        url, headers = httpx2.URL(hf_hub_url(self.repo, name, revision=self.revision)), headers | _UNENCODED
        # The client drops the token when a redirect leaves the host, and a signed address gets none.
        ways = [(url, build_hf_headers() | headers)]
        if signed := self._signed.get(name):
            ways.insert(0, (signed, headers))
        for target, sent in ways:
            with get_session().stream(
                "GET", target, headers=sent, follow_redirects=True, timeout=constants.HF_HUB_DOWNLOAD_TIMEOUT
            ) as reply:
                if target is signed and reply.is_error:  # it has expired
                    continue
                hf_raise_for_status(reply)
                if reply.url.origin != url.origin:
                    self._signed[name] = reply.url
                yield reply
                return
