"""The entry point of the server process, which only the launcher starts."""

import gc
import sys
import threading

from fitserve.core.children import become_child


def main() -> None:
    reports = become_child()
    # Twice what a grammar has been tried on. Some systems give a thread far less.
    threading.stack_size(8 * 2**20)
    # Importing makes many objects and little garbage.
    gc.disable()
    from fitserve.processes.server_loop import run

    run(sys.stdin.buffer, reports)


if __name__ == "__main__":
    main()
