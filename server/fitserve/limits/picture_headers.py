"""What Pillow allocates while it only opens a file, found before it does.

It fills the background that a GIF's first frame would leave, a byte a pixel, and inflates a PNG's texts.
"""

import re
import struct
from itertools import islice

from fitserve.core.sizes import MIB
from fitserve.limits.offload import stop_if_abandoned

# Pillow's own limits: for one text or colour profile, and for all texts.
_INFLATED_BYTES, _MOST_INFLATED = MIB, 64
_INFLATED_CHUNK = re.compile(rb"zTXt|iTXt|iCCP")


def opening_bytes(data: bytes) -> int:
    if data.startswith(b"\x89PNG"):
        return _INFLATED_BYTES * len(list(islice(_INFLATED_CHUNK.finditer(data), _MOST_INFLATED)))
    try:
        return _first_frame_pixels(data) if data.startswith(b"GIF8") else 0
    except (struct.error, IndexError):
        # It is cut short, which Pillow will say.
        return 0


def _first_frame_pixels(gif: bytes) -> int:
    """A frame may be larger than the screen that the header declares."""
    flags = gif[10]
    at = 13 + (3 << ((flags & 7) + 1) if flags & 0x80 else 0)
    while gif[at] != ord(","):
        stop_if_abandoned()
        if gif[at] == ord("!"):
            at += 2
            while gif[at]:
                at += gif[at] + 1
        at += 1
    width, height = struct.unpack_from("<HH", gif, at + 5)
    return int(width * height)
