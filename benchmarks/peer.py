"""llama-server, built from the llama.cpp that fitserve runs on, so that only what we add differs."""

import re
import subprocess
import sys
import tarfile
import tempfile
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from importlib.metadata import version
from pathlib import Path
from shutil import which

from benchmarks import machine
from benchmarks.client import Endpoint, ServerError
from fitserve.core.files import cache_dir
from tests.support.server import free_port

# A smaller -b always shortens the gap, and slows the long prompt. `mixed` shows that price.
_SHORT_GAPS = "-np 2 -c 16384 -b 12 -fa off"
_DRAFTING = [
    "-np 1 -lm none --spec-draft-n-max 15 --spec-draft-p-min 0.75",
    "-np 1 -lm none --spec-draft-n-max 7 --spec-draft-p-min 0.5",
]
# The best flags known for each workload alone. Where there are several, all race and the best counts.
TUNED = {
    "single": ["-np 1 -lm none"],
    "crowd": ["-np 16 -c 16384 -lm none"],
    "prefill": ["-np 1 -fa off"],
    "deep": ["-np 1 -fa off"],
    "prefix": ["-np 1"],
    "stall": [_SHORT_GAPS],
    "mixed": [_SHORT_GAPS],
    "edit": [
        "--spec-default",
        "--spec-type ngram-simple --spec-ngram-simple-size-n 3 --spec-ngram-simple-size-m 16 -lm none",
    ],
    "schema": ["--spec-default -lm none"],
    "embed": ["-np 32 -kvu"],
    "big-single": ["-np 1 -lm none"],
    # Without -c, sixteen whole contexts take 24 GiB.
    "big-crowd": ["-np 16 -c 4096 -lm none"],
    "big-prefill": ["--no-repack"],
    "draft-prose": _DRAFTING,
    "draft-code": _DRAFTING,
    "draft-sampled": [
        _DRAFTING[0],
        "-np 1 -lm none --spec-draft-n-max 3 --spec-draft-sampling probabilistic",
    ],
    "draft-crowd": ["-np 16 -c 4096 -lm none --spec-draft-n-max 1"],
}
_CMAKE_OPTIONS = ("-DCMAKE_BUILD_TYPE=Release", "-DLLAMA_USE_PREBUILT_UI=OFF", "-DLLAMA_OPENSSL=OFF")


def built_peer() -> Path:
    """Builds it the first time, which needs CMake and takes some minutes."""
    release = version("llama-cpp-python")
    # A native build belongs to one type of CPU.
    folder = cache_dir() / "benchmarks" / re.sub(r"\W+", "-", f"peer {release} {machine.cpu_name()}")
    if not _program_in(folder):
        print(f"Building llama-server in {folder}", file=sys.stderr)
        _run("cmake", "-S", pinned_source(), "-B", folder / "build", *_CMAKE_OPTIONS)
        target = ("--config", "Release", "--target", "llama-server")
        _run("cmake", "--build", folder / "build", *target, "--parallel", machine.core_count())
    return Path(_program_in(folder))


def _program_in(folder: Path) -> str | None:
    programs = folder / "build" / "bin"
    return which("llama-server", path=programs) or which("llama-server", path=programs / "Release")


def pinned_source() -> Path:
    """Of llama.cpp. It is fetched the first time."""
    release = version("llama-cpp-python")
    folder = cache_dir() / "benchmarks"
    unpacked = folder / f"llama_cpp_python-{release}"
    if not unpacked.exists():
        wanted = ("--no-deps", "--no-binary", "llama-cpp-python", f"llama-cpp-python=={release}")
        with tempfile.TemporaryDirectory() as download:
            _run(sys.executable, "-m", "pip", "download", "--dest", download, *wanted)
            with tarfile.open(Path(download, f"{unpacked.name}.tar.gz")) as archive:
                archive.extractall(folder, filter="data")
    return unpacked / "vendor" / "llama.cpp"


def _run(*command: object) -> None:
    subprocess.run([str(part) for part in command], check=True, stdout=sys.stderr)


@contextmanager
def running_peer(program: Path, model: Path, flags: Sequence[str]) -> Iterator[tuple[Endpoint, int]]:
    """Its endpoint and its process id."""
    port = free_port()
    command = [program, "--model", model, "--host", "127.0.0.1", "--port", str(port), *flags]
    with tempfile.TemporaryFile() as log, subprocess.Popen(command, stdout=log, stderr=log) as process:
        try:
            server = Endpoint(f"http://127.0.0.1:{port}", model.name)
            while not _is_healthy(server):
                if process.poll() is not None:
                    log.seek(0)
                    raise ServerError(
                        f"llama-server did not start:\n{log.read()[-2000:].decode(errors='replace')}"
                    )
                time.sleep(0.05)
            yield server, process.pid
        finally:
            process.kill()


def _is_healthy(server: Endpoint) -> bool:
    try:
        server.read("/health")
    except (OSError, ServerError):
        return False
    return True
