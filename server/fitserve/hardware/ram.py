"""How much RAM this process may still take."""

from pathlib import Path

import psutil

from fitserve.hardware.cgroups import groups, read_counts, read_words

_FILES = (
    # The limit, the usage, and the part of it that the kernel would drop before it ran out.
    ("memory.max", "memory.current", "{}_file"),
    ("memory.high", "memory.current", "{}_file"),
    ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_{}_file"),
)


def usable_ram() -> tuple[int, bool]:
    """Bytes, and whether it is a container's limit that binds."""
    available, room = psutil.virtual_memory().available, room_in_cgroups()
    return (available, False) if room is None or available <= room else (room, True)


def room_in_cgroups(root: Path = Path("/")) -> int | None:
    """The least that any group above us has left. None without a limit."""
    rooms = []
    for group in groups("memory", root):
        for limit_file, usage_file, cache_key in _FILES:
            limit, usage = read_words(group / limit_file), read_words(group / usage_file)
            # Version 1 writes "no limit" as a number near 2**63.
            if limit and limit[0].isdigit() and int(limit[0]) < 2**62:
                counts = read_counts(group / "memory.stat")
                # A model that was read twice counts as active, and is dropped all the same.
                cache = sum(counts.get(cache_key.format(state), 0) for state in ("inactive", "active"))
                held = max(int(usage[0]) - cache, 0) if usage else 0
                rooms.append(max(int(limit[0]) - held, 0))
    return min(rooms, default=None)
