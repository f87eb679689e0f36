"""Builds of our kernels for tests: the installed ones that this CPU can run, and others made on first use."""

import functools
import hashlib
import os
import platform
import subprocess
import sys
import tempfile
from contextlib import contextmanager
from pathlib import Path

from fitserve.core.files import cache_dir
from fitserve.llama.bindings.extension import KernelLibrary, instruction_sets, kernel_library
from fitserve.llama.devices import cpu_device
from fitserve.llama.measuring.graph import Graph

SOURCE = Path(__file__).parents[2] / "native"
CMAKE = Path(sys.executable).with_name("cmake")
X86_SETS = ("avx2", "avx2-vnni", "avx512", "avx512-vnni")
# Names one library, which is then the only one tested.
ONLY = "FITSERVE_TEST_KERNELS"


def best_set():
    return instruction_sets()[0]


def sets_under_test():
    if ONLY in os.environ:
        return [Path(os.environ[ONLY]).stem]
    return [*X86_SETS, "neon"] if platform.machine() == "x86_64" else instruction_sets()


@functools.cache
def library_for(name):
    if ONLY in os.environ:
        return KernelLibrary(Path(os.environ[ONLY]))
    if name in instruction_sets():
        return kernel_library(name)
    lacking = [each for each in sets_under_test() if each not in instruction_sets()]
    return KernelLibrary(built(lacking, emulated=True) / f"{name}.so")


def built(sets, *, emulated=False, flags=""):
    """The folder of such a build, which is kept until the source changes."""
    options = [f"-DFITSERVE_SETS={';'.join(sets)}", f"-DFITSERVE_EMULATED={emulated}"]
    # Unrolled and instrumented, the kernels would take many minutes to compile.
    options.append(f"-DCMAKE_CXX_FLAGS=-O1 -DFITSERVE_COMPACT {flags}")
    sources = [path.read_bytes() for path in sorted(SOURCE.rglob("*")) if path.is_file()]
    folder = cache_dir() / "test-kernels" / hashlib.sha256(repr((options, sources)).encode()).hexdigest()[:16]
    if not folder.exists():
        folder.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=folder.parent) as scratch:
            subprocess.run([CMAKE, "-S", SOURCE, "-B", scratch, *options], check=True)
            subprocess.run([CMAKE, "--build", scratch, "--parallel", str(os.cpu_count())], check=True)
            subprocess.run([CMAKE, "--install", scratch, "--prefix", scratch], check=True)
            Path(scratch, "fitserve", "native").rename(folder)
    return folder


@contextmanager
def our_graph(library, threads, nodes):
    """Fails unless our kernels took exactly this many nodes, so that no fallback passes for them."""
    before = library.nodes_taken()
    with library.in_use(), Graph(cpu_device(), threads) as graph:
        yield graph
    assert library.nodes_taken() - before == nodes
