"""A Mac's Thunderbolt ports, what is plugged into them, and which of them can do RDMA."""

import re
import subprocess

import msgspec

from covey.hardware.devices import ThunderboltPort


class _Receptacle(msgspec.Struct):
    receptacle_id_key: str = ""
    current_speed_key: str = ""


class _Plugged(msgspec.Struct):
    domain_uuid_key: str | None = None  # only another computer has one


class _Bus(msgspec.Struct):
    domain_uuid_key: str | None = None
    receptacle_1_tag: _Receptacle = msgspec.field(default_factory=_Receptacle)
    plugged: list[_Plugged] = msgspec.field(default_factory=list, name="_items")


class _Profile(msgspec.Struct):
    SPThunderboltDataType: list[_Bus]


def _output(*command: str) -> str:
    try:
        return subprocess.run(command, capture_output=True, text=True, timeout=30).stdout
    except (OSError, subprocess.SubprocessError):
        return ""


def read_ports() -> tuple[ThunderboltPort, ...]:
    """Blocks. There are none where macOS's programs are missing."""
    try:
        profile = msgspec.json.decode(_output("system_profiler", "SPThunderboltDataType", "-json"), type=_Profile)
    except msgspec.DecodeError:
        return ()
    interfaces = dict(
        re.findall(r"Hardware Port: (.+)\nDevice: (.+)", _output("networksetup", "-listallhardwareports"))
    )
    devices, ports = _output("ibv_devices").split(), []
    for bus in profile.SPThunderboltDataType:
        if bus.domain_uuid_key:
            device = f"rdma_{interfaces.get(f'Thunderbolt {bus.receptacle_1_tag.receptacle_id_key}')}"
            far_end = next(filter(None, (each.domain_uuid_key for each in bus.plugged)), None)
            speed = bus.receptacle_1_tag.current_speed_key
            ports.append(ThunderboltPort(bus.domain_uuid_key, far_end, device if device in devices else None, speed))
    return tuple(ports)
