"""Who may call, and how the others are told."""

import sys
from collections.abc import Callable
from dataclasses import dataclass, field

from starlette.responses import Response
from starlette.types import Scope

from fitserve.core.plan import spare_memory
from fitserve.core.serving import ModelSource

# (path, status, message, code) -> the error in the shape of that path's protocol.
Refuse = Callable[[str, int, str, str], Response]


@dataclass(frozen=True)
class Access:
    api_keys: tuple[str, ...] = field(default=(), repr=False)
    # Beside this machine's own. "*" allows all.
    allowed_origins: tuple[str, ...] = ()
    allowed_hosts: tuple[str, ...] = ()
    max_body_bytes: int = 32 * 2**20
    spare_ram: Callable[[], int] = lambda: sys.maxsize


def spare_ram(source: ModelSource) -> int:
    """What the loaded models' plans leave of the RAM budget."""
    plans = [status.plan for status in source.statuses()]
    loaded = [status.plan for status in source.statuses() if status.stats is not None]
    # With none loaded, a request is about to load one.
    return spare_memory(loaded or plans[:1]).get("host", 0)


def route_path(scope: Scope) -> str:
    """The path that the router matches, also when the application is mounted inside another."""
    path: str = scope["path"]
    return path.removeprefix(scope.get("root_path", ""))
