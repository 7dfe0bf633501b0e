"""Readings that drift while a node runs."""

import ipaddress
import shutil
import socket
import time
from pathlib import Path

import psutil

from covey.hardware.devices import Vitals


def own_addresses() -> tuple[str, ...]:
    """IPv4, on the interfaces that are up, without loopback."""
    up = {name for name, status in psutil.net_if_stats().items() if status.isup}
    found = (each for name, addresses in psutil.net_if_addrs().items() if name in up for each in addresses)
    hosts = (each.address for each in found if each.family == socket.AF_INET)
    return tuple(sorted(host for host in hosts if not ipaddress.ip_address(host).is_loopback))


class VitalsReader:
    def __init__(self, store: Path, root: Path = Path("/")) -> None:
        self._store = store
        # The processor packages' energy counters. Most systems let only root read them.
        self._zones = sorted(root.glob("sys/class/powercap/intel-rapl:[0-9]"))
        self._counters, self._read_at, self._joules = self._read_counters(), time.monotonic(), 0.0

    def _read_counters(self) -> list[tuple[int, int]]:
        """Each package's microjoules, and the number at which they wrap."""
        try:
            packages = [zone for zone in self._zones if (zone / "name").read_text().startswith("package")]
            return [
                (int((zone / "energy_uj").read_text()), int((zone / "max_energy_range_uj").read_text()))
                for zone in packages
            ]
        except OSError:
            return []

    def read(self) -> Vitals:
        disk = shutil.disk_usage(next(folder for folder in (self._store, *self._store.parents) if folder.exists()))
        counters, now = self._read_counters(), time.monotonic()
        used = sum((new - old) % limit for (new, limit), (old, _) in zip(counters, self._counters, strict=False)) / 1e6
        watts, self._joules = used / max(1e-3, now - self._read_at), self._joules + used
        self._counters, self._read_at = counters, now
        power = (watts, self._joules) if counters else (None, None)
        return Vitals(disk.total, disk.free, psutil.cpu_percent() / 100, *power)
