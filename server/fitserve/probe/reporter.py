"""What the probe tells the launcher while it works."""

import threading
from typing import IO

from fitserve.core.children import send


class Reporter:
    """The probe's side of the pipe."""

    def __init__(self, stream: IO[bytes]) -> None:
        self._stream = stream
        self._lock = threading.Lock()

    def progress(self, label: str, done: float) -> None:
        self.send("progress", label, done)

    def doing(self, activity: str) -> None:
        """Ends the sentence "llama.cpp crashed while", should it come to that."""
        self.send("doing", activity)

    def send(self, *message: object) -> None:
        with self._lock:
            send(self._stream, message)
