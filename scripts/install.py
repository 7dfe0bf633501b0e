"""Install covey into the running interpreter's environment, with llama.cpp built for this machine's GPU."""

import argparse
import hashlib
import os
import platform
import shutil
import subprocess
import sys
import tempfile
import tomllib
from collections.abc import Callable
from importlib.util import find_spec
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
CMAKE_ARGS = {
    "cpu": "",
    "cuda": "-DGGML_CUDA=ON",
    "rocm": "-DGGML_HIP=ON",
    "vulkan": "-DGGML_VULKAN=ON",
    "metal": "-DGGML_METAL=ON",
}
_EXTRA_MODULES = {"mlx": "mlx_lm", "images": "diffusers", "eval": "lm_eval"}

# Runs a program and gives its output, or None when it is missing or fails.
Probe = Callable[[list[str]], str | None]


def probe(command: list[str]) -> str | None:
    try:
        return subprocess.run(command, capture_output=True, text=True, timeout=60, check=True).stdout
    except (OSError, subprocess.SubprocessError):
        return None


def detect_backend(system: str, run: Probe) -> tuple[str, list[str]]:
    """The best back end whose GPU and compiler are both here, and advice for each GPU that lacks its compiler."""
    if system == "Darwin":
        return "metal", []
    vulkan_devices = run(["vulkaninfo", "--summary"]) or ""
    candidates = [
        ("cuda", "GPU " in (run(["nvidia-smi", "-L"]) or ""), "nvcc", "the CUDA toolkit"),
        ("rocm", "gfx" in (run(["rocminfo"]) or ""), "hipconfig", "the ROCm HIP SDK"),
        # A software renderer is listed too, with the device type CPU.
        ("vulkan", "DISCRETE_GPU" in vulkan_devices or "INTEGRATED_GPU" in vulkan_devices, "glslc", "the Vulkan SDK"),
    ]
    advice: list[str] = []
    for backend, has_gpu, compiler, package in candidates:
        if has_gpu and run([compiler, "--version"]) is not None:
            return backend, advice
        if has_gpu:
            advice.append(f"There is a {backend} GPU but no {compiler}: install {package}, then run make install.")
    return "cpu", advice


def host_identity() -> str:
    """What a native build depends on, so that a home folder shared between machines gives each its own wheel."""
    cpuinfo = Path("/proc/cpuinfo")
    lines = cpuinfo.read_text().splitlines() if cpuinfo.exists() else []
    features = next((line for line in lines if line.startswith(("flags", "Features"))), platform.processor())
    gpus = probe(["nvidia-smi", "--query-gpu=compute_cap", "--format=csv"])
    return f"{platform.system()} {platform.machine()} {platform.libc_ver()} {features} {gpus}"


def pip(*arguments: str | Path, env: dict[str, str] | None = None) -> None:
    if subprocess.run([sys.executable, "-m", "pip", *arguments], env=env).returncode:
        sys.exit("pip failed; its output is above.")


def engine_wheel(backend: str, more_cmake_args: str = "") -> Path:
    """Build llama-cpp-python once for each back end. pip's own cache would hand back any earlier build."""
    dependencies = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"]
    requirement = next(line for line in dependencies if line.startswith("llama-cpp-python"))
    cmake_args = f"{CMAKE_ARGS[backend]} {os.environ.get('CMAKE_ARGS', '')} {more_cmake_args}".strip()
    digest = hashlib.sha256(f"{requirement} {cmake_args} {host_identity()}".encode()).hexdigest()[:12]
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "covey" / "wheels"
    folder = cache / f"{backend}-{digest}"
    if not any(folder.glob("*.whl")):
        print(f"Building llama.cpp for {backend}. This takes several minutes, once.", flush=True)
        env = {**os.environ, "CMAKE_ARGS": cmake_args}
        if backend == "rocm":
            env.setdefault("HIPCXX", f"{(probe(['hipconfig', '-l']) or '').strip()}/clang")
        folder.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=cache) as scratch:
            from_source = ["--no-cache-dir", "--no-binary", "llama-cpp-python"]
            pip("wheel", "--no-deps", *from_source, "--wheel-dir", scratch, requirement, env=env)
            shutil.move(next(Path(scratch).glob("*.whl")), folder)
    return next(folder.glob("*.whl"))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--backend", choices=sorted(CMAKE_ARGS))
    parser.add_argument("--keep-backend", action="store_true", help="reuse the last install's back end, if any")
    parser.add_argument("--extras", default="", help="some of mlx,images,eval")
    arguments = parser.parse_args()

    stamp = Path(sys.prefix) / "installed"
    backend, advice = arguments.backend, list[str]()
    if arguments.keep_backend and stamp.exists():
        backend = stamp.read_text()
    if not backend:
        backend, advice = detect_backend(platform.system(), probe)

    present = [extra for extra, module in _EXTRA_MODULES.items() if find_spec(module)]
    extras = ",".join(["dev", *present, *arguments.extras.replace(",", " ").split()])
    pip("install", "--quiet", "--force-reinstall", "--no-deps", engine_wheel(backend))
    pip("install", "--quiet", "--constraint", ROOT / "constraints.txt", "--editable", f"{ROOT}[{extras}]")
    stamp.write_text(backend)
    print(*advice, f"Installed covey. llama.cpp back end: {backend}", sep="\n")


if __name__ == "__main__":
    main()
