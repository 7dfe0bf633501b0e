"""The node's handle on one runner process."""

import asyncio
import contextlib
import os
import signal
import socket
from collections import deque

import msgspec

from covey.cluster.reports import RunnerFailed
from covey.errors import Failure, Fault
from covey.processes import own_command
from covey.runner.protocol import LENGTH_BYTES, FromRunner, ToRunner, frame

_LOG_LINES = 30
# ggml would attach a debugger on abort, and other libraries' threads would compete with the engine's.
_ENVIRONMENT = {"GGML_NO_BACKTRACE": "1", "OPENBLAS_NUM_THREADS": "1", "TOKENIZERS_PARALLELISM": "false"}
_decode = msgspec.msgpack.Decoder(FromRunner).decode


class RunnerProcess:
    def __init__(
        self, process: asyncio.subprocess.Process, reader: asyncio.StreamReader, writer: asyncio.StreamWriter
    ) -> None:
        self.pid = process.pid
        self._process, self._reader, self._writer = process, reader, writer
        self._log = deque[bytes](maxlen=16)  # as read, in blocks
        self._logging = asyncio.create_task(self._keep_log())

    @classmethod
    async def spawn(cls) -> "RunnerProcess":
        ours, theirs = socket.socketpair()
        with theirs:
            process = await asyncio.create_subprocess_exec(
                *own_command("covey.runner"),
                str(theirs.fileno()),
                pass_fds=[theirs.fileno()],
                stdin=asyncio.subprocess.DEVNULL,
                stdout=asyncio.subprocess.PIPE,
                stderr=asyncio.subprocess.STDOUT,
                env=os.environ | _ENVIRONMENT,
            )
        return cls(process, *await asyncio.open_unix_connection(sock=ours))

    async def _keep_log(self) -> None:
        assert self._process.stdout
        while block := await self._process.stdout.read(1 << 12):
            if self._log and len(self._log[-1]) < 1 << 12:
                block = self._log.pop() + block
            self._log.append(block)

    def send(self, message: ToRunner) -> None:
        if not self._writer.is_closing():
            self._writer.write(frame(message))

    async def receive(self) -> FromRunner | None:
        """None once the process has gone."""
        try:
            length = int.from_bytes(await self._reader.readexactly(LENGTH_BYTES))
            message: FromRunner = _decode(await self._reader.readexactly(length))
        except (asyncio.IncompleteReadError, ConnectionError):
            return None
        return message

    async def post_mortem(self, node_name: str, reported: Failure | None) -> RunnerFailed:
        """Waits for the process to end, and explains why it did."""
        status = await self._process.wait()
        await self._logging
        lines = [line[:500] for line in b"".join(self._log).decode(errors="replace").splitlines() if line.strip(". ")]
        if reported is None:
            cause = f"was ended by {signal.Signals(-status).name}" if status < 0 else f"exited with status {status}"
            hint = " The machine may have run out of memory." if status == -signal.SIGKILL else ""
            hint = f" Its last words: {lines[-1]}" if status == -signal.SIGABRT and lines else hint
            reported = Failure(Fault.UNAVAILABLE, f"The runner on {node_name} {cause}.{hint}")
        elif causes := [line for line in lines if "error loading model" in line]:
            reported = Failure(reported.fault, f"{reported.message} {causes[0].partition(': ')[2]}")
        return RunnerFailed(reported, tuple(lines[-_LOG_LINES:]))

    async def stop(self) -> None:
        """A runner holds nothing worth saving."""
        self._writer.close()
        with contextlib.suppress(ProcessLookupError):
            self._process.kill()
        await self._process.wait()
        await self._logging
