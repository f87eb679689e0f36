"""Starts the real `serve` command on a free loopback port, for tests, benchmarks and checks."""

import os
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from http.client import HTTPConnection, HTTPException
from pathlib import Path

import psutil

from fitserve.core.files import cache_dir

SERVE = (sys.executable, "-m", "fitserve")


@dataclass
class Server:
    launcher: subprocess.Popen
    port: int
    log_path: Path

    @property
    def url(self) -> str:
        """Without `/v1`."""
        return f"http://127.0.0.1:{self.port}"

    def log(self) -> str:
        """All that its processes have printed so far."""
        return self.log_path.read_text(encoding="utf-8", errors="replace")

    def processes(self) -> list[psutil.Process]:
        """The launcher, then its descendants."""
        launcher = psutil.Process(self.launcher.pid)
        return [launcher, *launcher.children(recursive=True)]

    def server_process(self) -> psutil.Process:
        """The child that holds the models and answers requests."""
        for process in self.processes():
            with suppress(psutil.NoSuchProcess):
                if "fitserve.processes.server_process" in process.cmdline():
                    return process
        raise LookupError("The launcher has no server process at the moment.")

    def kill_server_process(self) -> None:
        """Returns once the launcher has noticed."""
        process = self.server_process()
        process.kill()
        process.wait(30)

    def resident_bytes(self) -> int:
        """Of all its processes together."""
        total = 0
        for process in self.processes():
            with suppress(psutil.NoSuchProcess):
                total += process.memory_info().rss
        return total

    def health(self) -> int | None:
        """The status of `/health`, or None if nothing answers."""
        connection = HTTPConnection("127.0.0.1", self.port, timeout=5)
        try:
            connection.request("GET", "/health")
            return connection.getresponse().status
        except (OSError, HTTPException):
            return None
        finally:
            connection.close()

    def wait_until_healthy(self, timeout: float = 300) -> None:
        deadline = time.monotonic() + timeout
        while self.health() != 200:
            if self.launcher.poll() is not None:
                raise RuntimeError(f"serve exited with status {self.launcher.returncode}:\n{self.log()}")
            if time.monotonic() > deadline:
                raise TimeoutError(f"serve was not healthy after {timeout} s:\n{self.log()}")
            time.sleep(0.05)


def free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


def environment(extra: Mapping[str, str] | None = None) -> dict[str, str]:
    """Ours, without the settings that the developer serves their own models with."""
    inherited = {
        name: value
        for name, value in os.environ.items()
        if not name.startswith("FITSERVE_") or name == "FITSERVE_CACHE_DIR"
    }
    return inherited | dict(extra or {})


def own_cache(folder: Path) -> dict[str, str]:
    """The environment for a cache that is empty, but for this machine's measurements, which take seconds."""
    measured = cache_dir() / "planning"
    measured.mkdir(parents=True, exist_ok=True)
    (folder / "planning").symlink_to(measured)
    return {"FITSERVE_CACHE_DIR": str(folder)}


@contextmanager
def running_server(
    *arguments: object,
    env: Mapping[str, str] | None = None,
    cwd: Path | None = None,
    wait: bool = True,
    timeout: float = 300,
) -> Iterator[Server]:
    """Run `serve ARGUMENTS` until the block ends. With `wait`, the block starts once it is healthy."""
    port = free_port()
    with tempfile.TemporaryDirectory() as folder:
        log_path = Path(folder, "serve.log")
        with log_path.open("wb") as log:
            launcher = subprocess.Popen(
                [*SERVE, *map(str, arguments), "--port", str(port)],
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                env=environment(env),
                cwd=cwd,
            )
        try:
            server = Server(launcher, port, log_path)
            if wait:
                server.wait_until_healthy(timeout)
            yield server
        finally:
            launcher.terminate()
            try:
                launcher.wait(10)
            except subprocess.TimeoutExpired:
                launcher.kill()
                launcher.wait()
