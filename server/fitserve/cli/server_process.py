"""The entry point of the server process, which only the launcher starts."""

import gc
import os
import signal
import sys


def main() -> None:
    # Ctrl-C reaches every process of the terminal, and the launcher decides what it means.
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    # Stdout is the launcher's, so whatever a library prints goes to the log.
    reports = os.fdopen(os.dup(sys.stdout.fileno()), "wb")
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())
    # Importing makes many objects and little garbage.
    gc.disable()
    from fitserve.cli.server_loop import run

    run(sys.stdin.buffer, reports)


if __name__ == "__main__":
    main()
