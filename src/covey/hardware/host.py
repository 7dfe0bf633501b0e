"""What this machine, or the container in it, can give."""

import os
import platform
import subprocess
import sys
from pathlib import Path

import psutil

from covey.hardware import cgroup
from covey.hardware.devices import Identity, Memory


def read_memory(root: Path = Path("/")) -> Memory:
    ram, swap = psutil.virtual_memory(), psutil.swap_memory()
    totals, available = zip((ram.total, ram.available), *cgroup.memory_limits(root), strict=True)
    return Memory(min(totals), min(available), swap.total, swap.free)


def default_threads(root: Path = Path("/")) -> int:
    """Physical cores that this process may really use. ggml's threads spin, so one too many stalls them all."""
    limits = [psutil.cpu_count(logical=False) or 1, *(int(quota) for quota in cgroup.cpu_quotas(root))]
    if sys.platform == "linux":
        limits.append(len(os.sched_getaffinity(0)))
    elif sys.platform == "darwin":
        performance_cores = subprocess.run(["sysctl", "-n", "hw.perflevel0.physicalcpu"], capture_output=True)
        if performance_cores.returncode == 0:
            limits.append(int(performance_cores.stdout))
    return max(1, min(limits))


def read_identity() -> Identity:
    return Identity(platform.machine(), f"{platform.system()} {platform.release()}")
