"""Where fitserve keeps what it can make again."""

import os
import sys
from pathlib import Path


def cache_dir() -> Path:
    """`FITSERVE_CACHE_DIR`, else the user's cache folder. It may not exist yet."""
    if chosen := os.environ.get("FITSERVE_CACHE_DIR"):
        return Path(chosen).expanduser().absolute()
    if sys.platform == "win32":
        base = os.environ.get("LOCALAPPDATA") or "~/AppData/Local"
    elif sys.platform == "darwin":
        base = "~/Library/Caches"
    else:
        base = os.environ.get("XDG_CACHE_HOME") or "~/.cache"
    # Path.expanduser raises for a container's user who has no home.
    return Path(os.path.expanduser(base), "fitserve").absolute()  # noqa: PTH111
