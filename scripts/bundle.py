"""Build dist/covey/, a folder whose `covey` program needs no Python and no compiler."""

import argparse
import platform
import subprocess
import sys
from pathlib import Path

from install import CMAKE_ARGS, ROOT, engine_wheel

# scripts/bundled.py refuses a processor below these.
_BASELINES = {
    "x86_64": "-DGGML_AVX=ON -DGGML_AVX2=ON -DGGML_FMA=ON -DGGML_F16C=ON -DGGML_BMI2=ON -DGGML_SSE42=ON",
    **dict.fromkeys(("aarch64", "arm64"), "-DGGML_CPU_ARM_ARCH=armv8.2-a+dotprod+fp16"),
}


def run(*command: str | Path) -> None:
    if subprocess.run(command).returncode:
        sys.exit(f"{Path(command[0]).name} failed; its output is above.")


def portable_wheel(backend: str) -> Path:
    if platform.machine() not in _BASELINES:
        sys.exit(f"There is no portable build for {platform.machine()}.")
    return engine_wheel(backend, f"-DGGML_NATIVE=OFF {_BASELINES[platform.machine()]}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--backend", choices=sorted(CMAKE_ARGS), default="metal" if sys.platform == "darwin" else "cpu")
    wheel, work = portable_wheel(parser.parse_args().backend), ROOT / "build" / "bundle"
    # An environment of its own keeps the extras, the test tools and the native llama.cpp out.
    run(sys.executable, "-m", "venv", "--clear", work / "venv")
    run(
        work / "venv/bin/pip",
        "install",
        "--quiet",
        "--constraint",
        ROOT / "constraints.txt",
        wheel,
        ROOT,
        "pyinstaller",
    )
    run(
        work / "venv/bin/pyinstaller",
        *("--noconfirm", "--clean", "--log-level=WARN", "--name=covey"),
        # covey has data, and modules that are run by name. llama_cpp loads its libraries by path.
        *("--collect-all=covey", "--collect-binaries=llama_cpp"),
        "--recursive-copy-metadata=covey",  # llguidance, for one, reads its own
        *(f"--distpath={ROOT / 'dist'}", f"--workpath={work}", f"--specpath={work}"),
        f"--add-data={ROOT / 'LICENSE'}:.",
        ROOT / "scripts" / "bundled.py",
    )
    print(f"Built {ROOT / 'dist' / 'covey'}. Copy the whole folder.")


if __name__ == "__main__":
    main()
