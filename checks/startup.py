"""Seconds from `serve --model` to a healthy server and from a kill to the next, for a model served before.

python -m checks.startup MODEL [--rounds 5]
"""

import argparse
import statistics
import time

from tests.support.server import running_server


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("model")
    parser.add_argument("--rounds", type=int, default=5)
    arguments = parser.parse_args()
    with running_server("--model", arguments.model) as server:
        print(f"launcher: {server.processes()[0].memory_info().rss / 2**20:.0f} MiB resident")
    starts, restarts = [], []
    for _ in range(arguments.rounds):
        started = time.monotonic()
        with running_server("--model", arguments.model) as server:
            killed = time.monotonic()
            starts.append(killed - started)
            server.kill_server_process()
            server.wait_until_healthy()
            restarts.append(time.monotonic() - killed)
    for name, seconds in (("start", starts), ("restart", restarts)):
        print(f"{name}: median {statistics.median(seconds):.2f} s, slowest {max(seconds):.2f} s")


if __name__ == "__main__":
    main()
