"""What the launcher and the server process tell each other, over the latter's stdin and stdout."""

import pickle
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from typing import IO

from fitserve.core.plan import Plan
from fitserve.settings import Settings


@dataclass(frozen=True)
class Listen:
    """The first order: answer on this socket, with 503 until the models are loaded."""

    settings: Settings
    # An inherited descriptor, or on Windows what `socket.share` gave.
    socket: int | bytes
    log_level: int


@dataclass(frozen=True)
class Load:
    plans: dict[str, Plan]


@dataclass(frozen=True)
class Wait:
    """There is no plan for now, and clients should hear why."""

    reason: str


class Stop:
    """Let running requests finish, then exit."""


class Ready:
    """The models are loaded."""


class Served:
    """A request has ended without taking the process down."""


@dataclass(frozen=True)
class Failed:
    """The server process's last words."""

    reason: str


Message = Listen | Load | Wait | Stop | Ready | Served | Failed


def send(stream: IO[bytes], message: Message) -> None:
    """If the other side has died, `received` is what finds out."""
    with suppress(OSError):
        stream.write(pickle.dumps(message))
        stream.flush()


def received(stream: IO[bytes]) -> Iterator[Message]:
    """Ends when the other side does."""
    with suppress(EOFError, pickle.UnpicklingError):
        while True:
            yield pickle.load(stream)
