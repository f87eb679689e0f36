"""The image's health check. It asks the container's own listeners, since a flag, a variable or a file
may have set the port."""

import sys
from http.client import HTTPConnection

import psutil


def health_of(launcher: psutil.Process) -> int | None:
    for listener in launcher.net_connections("tcp"):
        if listener.status == psutil.CONN_LISTEN:
            host = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(listener.laddr.ip, listener.laddr.ip)
            connection = HTTPConnection(host, listener.laddr.port, timeout=8)
            connection.request("GET", "/health")
            return connection.getresponse().status
    return None


def main(first_pid: str = "1") -> int:
    """The first process is the launcher, or an init that started it."""
    first = psutil.Process(int(first_pid))
    try:
        status = next(filter(None, map(health_of, [first, *first.children()])), "nothing listens")
    except OSError as error:
        status = str(error)
    print(f"/health: {status}")
    return int(status != 200)


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
