"""A repository on the Hugging Face Hub, read by range requests at one pinned revision."""

import time
from collections.abc import Sequence

import httpx2
from huggingface_hub import HfApi, get_session, hf_hub_url
from huggingface_hub.errors import GatedRepoError, HfHubHTTPError, OfflineModeIsEnabled
from huggingface_hub.utils import build_hf_headers, hf_raise_for_status  # type: ignore[attr-defined]

from covey.errors import CoveyError, Fault

_TIMEOUT_SECONDS = 60
_RETRY_DELAYS = (0.5, 2, 6)


def _explain(repo: str, error: Exception) -> CoveyError:
    if isinstance(error, GatedRepoError):
        return CoveyError(f"{repo} is gated. Accept its terms on the Hub, then set HF_TOKEN on each node.")
    if isinstance(error, HfHubHTTPError) and error.response.status_code in (401, 403, 404):
        message = f"Model {repo} was not found on the Hub. Check the name; a private model needs HF_TOKEN."
        return CoveyError(message, Fault.MODEL_NOT_FOUND)
    reason = str(error).strip().partition("\n")[0] or type(error).__name__
    return CoveyError(f"Cannot read {repo} from the Hub: {reason}", Fault.UNAVAILABLE)


class HubFiles:
    def __init__(self, repo: str, revision: str | None = None) -> None:
        try:
            info = HfApi().model_info(repo, revision=revision, timeout=_TIMEOUT_SECONDS)
        except (HfHubHTTPError, httpx2.HTTPError, OfflineModeIsEnabled) as error:
            raise _explain(repo, error) from error
        self.repo = repo
        self.revision = info.sha or "main"
        self.names: Sequence[str] = sorted(file.rfilename for file in info.siblings or ())
        self._sizes: dict[str, int] = {}

    def size(self, name: str) -> int:
        if name not in self._sizes:
            self.read(name, 0, 1)
        return self._sizes[name]

    def read(self, name: str, start: int, length: int) -> bytes:
        delays = iter(_RETRY_DELAYS)
        while True:
            try:
                return self._request(name, start, length) if length else b""
            except (HfHubHTTPError, httpx2.HTTPError) as error:
                status = error.response.status_code if isinstance(error, HfHubHTTPError) else 500
                delay = next(delays, None)
                if delay is None or (status < 500 and status != 429):
                    raise _explain(self.repo, error) from error
                time.sleep(delay)

    def _request(self, name: str, start: int, length: int) -> bytes:
        url = hf_hub_url(self.repo, name, revision=self.revision)
        headers = {**build_hf_headers(), "Range": f"bytes={start}-{start + length - 1}", "Accept-Encoding": "identity"}
        with get_session().stream(
            "GET", url, headers=headers, follow_redirects=True, timeout=_TIMEOUT_SECONDS
        ) as reply:
            hf_raise_for_status(reply)
            if reply.status_code != 206:
                raise CoveyError(f"The server of {self.repo} does not honour range requests.", Fault.UNAVAILABLE)
            self._sizes[name] = int(reply.headers["Content-Range"].rpartition("/")[2])
            data = reply.read()
        if len(data) != length:
            raise httpx2.ReadError(f"{name}: got {len(data)} of {length} bytes")
        return data
