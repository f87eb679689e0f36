"""Builds the pinned llama-cpp-python once for each kind of machine, and prints the wheel's path.

CMAKE_ARGS adds to the options, or overrides them. This runs before anything is installed, so it uses the
standard library alone.
"""

import argparse
import hashlib
import os
import platform
import re
import shlex
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

SCRIPTS = Path(__file__).absolute().parent
# ggml's backends become modules, and the best one for the CPU is picked at run time.
PORTABLE = ["-DGGML_NATIVE=OFF", "-DGGML_BACKEND_DL=ON", "-DCMAKE_INSTALL_BINDIR=llama_cpp/lib"]


def output_of(*command: str) -> str:
    """Empty if the program is missing or fails."""
    if not shutil.which(command[0]):
        return ""
    result = subprocess.run(command, capture_output=True, text=True)
    return "" if result.returncode else result.stdout


def cpu_type() -> str:
    """What -march=native sees."""
    if (cpuinfo := Path("/proc/cpuinfo")).exists():
        lines = re.findall(r"^(?:model name|flags|Features|CPU part)\s*:.*", cpuinfo.read_text(), re.M)
        return "\n".join(sorted(set(lines)))
    return output_of("sysctl", "-n", "machdep.cpu.brand_string") or platform.processor()


def cuda_type() -> str:
    """The cards' architectures and the compiler's version; empty unless both are there."""
    cards = output_of("nvidia-smi", "--query-gpu=compute_cap", "--format=csv,noheader").strip()
    compiler = cards and output_of("nvcc", "--version")
    return compiler and cards + compiler


def requirement() -> str:
    pins = (SCRIPTS.parent / "constraints.txt").read_text().split()
    return next(pin for pin in pins if pin.startswith("llama-cpp-python=="))


def recipe(portable: bool) -> tuple[str, list[str]]:
    """A name that differs whenever the wheel would, and the CMake options."""
    cuda = "" if portable else cuda_type()
    # LLAVA_BUILD is mtmd, the library that reads pictures. Its video support would start ffmpeg.
    options = ["-DGGML_RPC=ON", "-DLLAVA_BUILD=ON", "-DMTMD_VIDEO=OFF"]
    options += PORTABLE if portable else []
    options += ["-DGGML_CUDA=ON"] if cuda else []
    options += shlex.split(os.environ.get("CMAKE_ARGS", ""))
    facts = [requirement(), options, platform.libc_ver(), "" if portable else cpu_type(), cuda]
    digest = hashlib.sha256(repr(facts).encode()).hexdigest()[:12]
    return f"{sys.platform}-{platform.machine()}-{digest}", options


def build(options: list[str], folder: Path) -> None:
    print(f"Compiling llama.cpp ({' '.join(options)}). This takes minutes, once.", file=sys.stderr)
    folder.mkdir(parents=True, exist_ok=True)
    # Built aside and then moved, so that an interrupted build leaves no half of a wheel.
    with tempfile.TemporaryDirectory(dir=folder) as scratch:
        command = [sys.executable, "-m", "pip", "wheel", "--no-deps", "--wheel-dir", scratch, requirement()]
        # pip's own cache would return a wheel that was built with other options or for another CPU.
        command += ["--no-cache-dir", "--no-binary", "llama-cpp-python"]
        command += [f"--config-settings=cmake.define.CMAKE_PROJECT_INCLUDE={SCRIPTS / 'llama_only.cmake'}"]
        if subprocess.call(command, env=os.environ | {"CMAKE_ARGS": shlex.join(options)}, stdout=sys.stderr):
            sys.exit("llama.cpp did not build. It needs a C++ compiler; the cause is above.")
        for wheel in Path(scratch).glob("*.whl"):
            wheel.replace(folder / wheel.name)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--portable", action="store_true", help="build for other machines too")
    parser.add_argument("--name", action="store_true", help="print the build's name and build nothing")
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "fitserve-wheels")
    parser.add_argument("--cache", type=Path, default=cache, help="where wheels are kept (%(default)s)")
    arguments = parser.parse_args()
    name, options = recipe(arguments.portable)
    if arguments.name:
        return print(name)
    folder = arguments.cache / name
    if not any(folder.glob("*.whl")):
        build(options, folder)
    print(next(folder.glob("*.whl")))


if __name__ == "__main__":
    main()
