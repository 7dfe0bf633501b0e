"""One task on one placement, and what running a harness for it takes."""

import json
import os
import shutil
import subprocess
import sys
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from covey.cli.client import Json, NodeClient
from covey.errors import CoveyError, Fault
from covey.processes import IS_BUNDLED

Scores = dict[str, float]
_LOG = "harness.log"


def find_program(name: str, base: Path) -> str:
    if (found := shutil.which(beside(base, name) if "/" in name else name)) is None:
        raise CoveyError(f"There is no program {name}.")
    return found


def beside(base: Path, path: str) -> Path:
    return base / Path(path).expanduser()


def python_with(module: str, python: str | None, base: Path, remedy: str, folder: Path | None = None) -> str:
    program = find_program(python or ("python3" if IS_BUNDLED else sys.executable), base)
    check = f"import importlib.util, sys; sys.exit(not importlib.util.find_spec({module!r}))"
    if (folder and not folder.is_dir()) or subprocess.run([program, "-c", check], cwd=folder).returncode:
        raise CoveyError(f"{program} cannot find {module}. {remedy}")
    return program


@dataclass(frozen=True)
class Job:
    url: str  # of the meter
    model_id: str
    context: int
    concurrency: int
    base: Path  # the plan's folder
    folder: Path  # its own
    may_run_code: bool

    def run(self, *command: object, cwd: Path | None = None, env: Mapping[str, str] = {}) -> None:
        # A proxy that is meant for the internet must not get requests for the meter.
        no_proxy = ",".join(filter(None, [os.environ.get("no_proxy") or os.environ.get("NO_PROXY"), "127.0.0.1"]))
        environment = {**os.environ, "no_proxy": no_proxy, "NO_PROXY": no_proxy, **env}
        with (self.folder / _LOG).open("wb") as log:
            ended = subprocess.run(
                list(map(str, command)),
                cwd=cwd or self.base,
                env=environment,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
            )
        if ended.returncode:
            last = (self.folder / _LOG).read_text(errors="replace").strip().rpartition("\n")[2][-500:]
            raise CoveyError(
                f"It ended with status {ended.returncode}: {last}\nSee {self.folder / _LOG}.", Fault.INTERNAL
            )

    def read(self, path: Path) -> Any:
        try:
            return json.loads(path.read_bytes())
        except (OSError, ValueError) as error:
            raise CoveyError(f"It left no usable {path.name}: {error}") from error

    def answer_all(self, chats: Sequence[list[Json]], max_tokens: int) -> list[str]:
        """Greedily. A prompt that is longer than the context gets no answer, and so counts as failed."""
        client = NodeClient(self.url)

        def answer(messages: list[Json]) -> str:
            body = {"model": self.model_id, "messages": messages, "max_tokens": max_tokens, "temperature": 0}
            try:
                return str(client.call("POST", "/v1/chat/completions", body)["choices"][0]["message"]["content"])
            except CoveyError as error:
                if "maximum context length" not in str(error):
                    raise
                print(f"covey: {error}", file=sys.stderr)
                return ""

        pool = ThreadPoolExecutor(self.concurrency)
        try:
            return list(pool.map(answer, chats))
        finally:
            pool.shutdown(wait=False, cancel_futures=True)
