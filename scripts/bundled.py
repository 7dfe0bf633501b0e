"""The bundle's program. It checks the processor before any library can crash on it."""

import os
import platform
import re
import runpy
import sys
from pathlib import Path

from covey.processes import MODULE_FLAG

# As Linux names them. Every Mac with Apple silicon has its own.
_NEEDED = {"x86_64": {"sse4_2", "avx", "avx2", "fma", "f16c", "bmi2"}, "aarch64": {"asimddp", "asimdhp"}}


def refusal(machine: str, cpuinfo: str) -> str | None:
    listed = re.search(r"^(?:flags|Features)\s*:(.*)", cpuinfo, re.MULTILINE)
    if not listed or not (missing := _NEEDED.get(machine, set()) - set(listed[1].split())):
        return None
    return (
        f"covey: this bundle needs a newer processor; this one lacks {', '.join(sorted(missing))}. "
        "Install covey from source with `make install`, which builds it for this machine."
    )


if __name__ == "__main__":
    if sys.platform == "linux" and (reason := refusal(platform.machine(), Path("/proc/cpuinfo").read_text())):
        sys.exit(reason)
    # The machine's own programs must not get the bundle's libraries. covey's own processes then find them anew.
    os.environ["LD_LIBRARY_PATH"] = os.environ.pop("LD_LIBRARY_PATH_ORIG", "")
    os.environ["PYINSTALLER_RESET_ENVIRONMENT"] = "1"
    module = "covey.__main__"
    if sys.argv[1:2] == [MODULE_FLAG]:
        module = sys.argv[2]
        del sys.argv[1:3]
    runpy.run_module(module, run_name="__main__")
