"""What the probe has learned, kept between runs as one small JSON file for each fact."""

import hashlib
import json
import os
import time
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any, TypeVar

from pydantic import TypeAdapter

from fitserve.core.files import cache_dir

_Fact = TypeVar("_Fact")

# Raise it when a fact's fields change, or the way in which it is measured.
FORMAT = 6
# A timing that other programs disturbed is kept only this many seconds.
DOUBTFUL_LIFETIME = 900.0


def planning_folder() -> Path:
    return cache_dir() / "planning"


class Store:
    """A file that is damaged or cannot be written costs only the time to measure again."""

    def __init__(self, folder: Path, scope: object) -> None:
        """Facts of one `scope`, such as a machine and a build, are never taken for another's."""
        self._folder = folder / f"v{FORMAT}"
        self._scope = scope
        # One line, if something could not be kept.
        self.trouble: str | None = None

    def get(self, kind: type[_Fact], key: object) -> _Fact | None:
        # pydantic's ValidationError is a ValueError.
        with suppress(OSError, ValueError, KeyError, TypeError):
            entry = json.loads(self._path(kind, key).read_bytes())
            if entry["expires"] is None or time.time() < entry["expires"]:
                fact: _Fact = _adapter(kind).validate_python(entry["fact"])
                return fact
        return None

    def put(self, key: object, fact: object, lifetime: float | None = None) -> None:
        path = self._path(type(fact), key)
        entry = {
            "expires": lifetime and time.time() + lifetime,
            "fact": _adapter(type(fact)).dump_python(fact),
        }
        draft = path.with_suffix(f".{os.getpid()}.part")
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            draft.write_text(json.dumps(entry))
            draft.replace(path)
        except OSError as error:
            with suppress(OSError):
                draft.unlink()
            user = f" for uid {os.getuid()}" if hasattr(os, "getuid") else ""
            self.trouble = (
                f"The cache {self._folder.parent} is not writable{user} ({error.strerror}), so every start "
                "measures again; set FITSERVE_CACHE_DIR to a folder that is."
            )

    def remembered(self, kind: type[_Fact], key: object, learn: Callable[[], _Fact]) -> _Fact:
        if (fact := self.get(kind, key)) is None:
            self.put(key, fact := learn())
        return fact

    def _path(self, kind: type[Any], key: object) -> Path:
        digest = hashlib.sha256(ascii((self._scope, key)).encode()).hexdigest()
        return self._folder / kind.__name__.lower() / f"{digest[:32]}.json"


_adapter: Callable[..., TypeAdapter[Any]] = cache(TypeAdapter)
