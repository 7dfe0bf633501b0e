"""systemd and launchd, as far as one user's service needs them."""

import contextlib
import getpass
import os
import plistlib
import re
import subprocess
import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Protocol

import platformdirs

from covey.errors import CoveyError

STOP_SECONDS = 75  # a node takes up to 60 to hand its work over


def _run(*command: str | Path) -> str:
    try:
        ended = subprocess.run(command, capture_output=True, text=True)
    except FileNotFoundError as error:
        raise CoveyError(f"This machine has no {command[0]}. Start `covey serve` from its own init system.") from error
    if ended.returncode:
        raise CoveyError(f"`{' '.join(map(str, command))}` failed: {(ended.stderr or ended.stdout).strip()}")
    return ended.stdout


class Manager(Protocol):
    path: Path

    def definition(self, command: Sequence[str], environment: Mapping[str, str]) -> bytes: ...

    def start(self) -> str:
        """Or restarts it. Says when it will run from now on."""

    def remove(self) -> None: ...

    def is_running(self) -> bool: ...


def _quoted(word: str) -> str:
    return '"' + re.sub(r'[\\"\x00-\x1f]', lambda match: f"\\x{ord(match[0]):02x}", word).replace("%", "%%") + '"'


class Systemd:
    def __init__(self) -> None:
        self.path = platformdirs.user_config_path("systemd") / "user" / "covey.service"

    def _control(self, *arguments: str) -> str:
        return _run("systemctl", "--user", *arguments)

    def definition(self, command: Sequence[str], environment: Mapping[str, str]) -> bytes:
        lines = [
            "# Written by `covey service install`, which replaces it.",
            "[Unit]",
            "Description=covey node",
            "StartLimitIntervalSec=0",
            "",
            "[Service]",
            f"ExecStart=:{' '.join(map(_quoted, command))}",  # the colon keeps $ as it is
            *(f"Environment={_quoted(f'{name}={value}')}" for name, value in environment.items()),
            "Restart=always",
            "RestartSec=5",
            "KillMode=mixed",  # the node ends its runners once it has handed their work over
            "OOMPolicy=continue",  # and replaces one that ran out of memory
            f"TimeoutStopSec={STOP_SECONDS}",
            "",
            "[Install]",
            "WantedBy=default.target",
        ]
        return os.fsencode("\n".join(lines) + "\n")

    def start(self) -> str:
        self._control("daemon-reload")
        self._control("enable", self.path.name)
        self._control("restart", self.path.name)
        try:
            _run("loginctl", "--no-ask-password", "enable-linger")
        except CoveyError:
            return f"It starts at login. To start it at boot, run `sudo loginctl enable-linger {getpass.getuser()}`."
        return "It starts at boot."

    def remove(self) -> None:
        self._control("disable", "--now", self.path.name)
        self.path.unlink()
        self._control("daemon-reload")

    def is_running(self) -> bool:
        return self._control("show", "--property=ActiveState", "--value", self.path.name).strip() == "active"


class Launchd:
    _LABEL = "local.covey.node"

    def __init__(self) -> None:
        self.path = Path.home() / "Library" / "LaunchAgents" / f"{self._LABEL}.plist"
        self._domain = f"gui/{os.getuid()}"
        self._target = f"{self._domain}/{self._LABEL}"

    def definition(self, command: Sequence[str], environment: Mapping[str, str]) -> bytes:
        return plistlib.dumps(
            {
                "Label": self._LABEL,
                "ProgramArguments": list(command),
                "EnvironmentVariables": dict(environment),
                "RunAtLoad": True,
                "KeepAlive": True,
                "ProcessType": "Interactive",  # or macOS would throttle it
                "ExitTimeOut": STOP_SECONDS,
            }
        )

    def _describe(self) -> str:
        """Nothing unless it is loaded."""
        try:
            return _run("launchctl", "print", self._target)
        except CoveyError:
            return ""

    def _unload(self) -> None:
        with contextlib.suppress(CoveyError):
            _run("launchctl", "bootout", self._target)
        deadline = time.monotonic() + STOP_SECONDS
        while self._describe() and time.monotonic() < deadline:  # bootout returns before the node has gone
            time.sleep(0.5)

    def start(self) -> str:
        self._unload()
        _run("launchctl", "bootstrap", self._domain, self.path)
        return "It starts when you log in. For a Mac that nobody sits at, turn automatic login on."

    def remove(self) -> None:
        self._unload()
        self.path.unlink()

    def is_running(self) -> bool:
        return "state = running" in self._describe()
