"""Prints the GPUs that this build of llama.cpp can use. Run as a process: asking starts the GPU's runtime."""

import ctypes
import sys

import msgspec

from covey.engines.llamacpp import native
from covey.hardware.devices import Gpu


def list_gpus() -> list[Gpu]:
    native.initialize()
    gpus = []
    for device in map(native.device_at, range(native.device_count())):
        kind, name = native.device_type(device), native.device_name(device).decode()
        if kind in (native.DISCRETE_GPU, native.INTEGRATED_GPU):
            free, total = ctypes.c_size_t(), ctypes.c_size_t()
            native.device_memory(device, ctypes.byref(free), ctypes.byref(total))
            shares_ram = kind == native.INTEGRATED_GPU or name.startswith(native.METAL_PREFIX)
            gpus.append(Gpu(name, native.device_description(device).decode(errors="replace"), free.value, shares_ram))
    # As llama.cpp does: an integrated GPU would only slow a discrete one down.
    return [gpu for gpu in gpus if not gpu.shares_ram] or gpus[:1]


if __name__ == "__main__":
    sys.stdout.buffer.write(msgspec.json.encode(list_gpus()))
