"""Facts about this machine and its build of llama.cpp that need no native call."""

import os
import platform
import re
import shutil
from importlib.util import find_spec
from pathlib import Path

import psutil

_PLAIN_BACKENDS = {"base", "cpu", "rpc", "blas"}


def cpu_name() -> str:
    info = Path("/proc/cpuinfo")
    match = re.search(r"^model name\s*: (.+)", info.read_text(), re.MULTILINE) if info.exists() else None
    return " ".join(match[1].split()) if match else platform.processor() or platform.machine()


def build_files() -> list[tuple[str, int, int]]:
    """The native libraries by name, size and time, which tells one build from another without loading it."""
    package = find_spec("llama_cpp")
    assert package is not None and package.origin is not None
    folder = Path(os.environ.get("LLAMA_CPP_LIB_PATH") or Path(package.origin).with_name("lib"))
    return sorted(
        (file.name, file.stat().st_size, int(file.stat().st_mtime))
        for file in folder.iterdir()
        if file.is_file()
    )


def has_gpu_backend(files: list[tuple[str, int, int]]) -> bool:
    backends = (re.search(r"ggml-([a-z]+)", name) for name, _, _ in files)
    return any(match and match[1] not in _PLAIN_BACKENDS for match in backends)


def has_nvidia_card() -> bool:
    return any(Path("/proc/driver/nvidia/gpus").glob("*")) or shutil.which("nvidia-smi") is not None


def resident_bytes() -> int:
    """Of the process that started this probe, and of its other children."""
    starter, total = psutil.Process(os.getppid()), 0
    for process in (starter, *starter.children()):
        try:
            total += process.memory_info().rss
        except psutil.Error:
            continue
    return total
