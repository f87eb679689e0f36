"""Who may call, and how the others are told."""

from collections.abc import Callable
from dataclasses import dataclass, field

from starlette.responses import Response
from starlette.types import Scope

from fitserve.limits.account import Account

# Words a status, a message and a code as the protocol of a path does.
Refuse = Callable[[str, int, str, str], Response]


@dataclass(frozen=True)
class Access:
    api_keys: tuple[str, ...] = field(default=(), repr=False)
    # Beside this machine's own. "*" allows all.
    allowed_origins: tuple[str, ...] = ()
    allowed_hosts: tuple[str, ...] = ()
    max_body_bytes: int = 32 * 2**20
    account: Account = field(default_factory=Account)
    # Until then the account has only the least size.
    is_planned: Callable[[], bool] = lambda: True
    # Those of `api_keys` that see the figures of all requests.
    admin_keys: tuple[str, ...] = field(default=(), repr=False)


def route_path(scope: Scope) -> str:
    """The path that the router matches, also when the application is mounted inside another."""
    path: str = scope["path"]
    return path.removeprefix(scope.get("root_path", ""))
