"""Reads a request's pictures within their limits, and reserves the memory for decoding them."""

import binascii
import hashlib
from collections import OrderedDict
from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

from fitserve.core.errors import RequestError
from fitserve.core.pictures import Picture
from fitserve.core.sizes import MIB, size_text
from fitserve.limits.account import current_reservation
from fitserve.limits.offload import INLINE_SIZE, offload
from fitserve.limits.picture_headers import opening_bytes

MAX_PICTURES, MAX_PICTURE_BYTES = 100, 20 * MIB
_REMEMBERED = 1_024
# Decoding this many bytes of base64, or of pixels, takes as long as tokenizing a character.
_BYTES_PER_CHARACTER = 200
_URL_SAFE = bytes.maketrans(b"-_", b"+/")


class Attachment(NamedTuple):
    # In base64, alone or as a `data:` URL.
    data: str
    # The field that it came in.
    param: str


class PictureReader:
    """Remembers the sizes of sound files, since a chat sends its pictures again with every turn."""

    def __init__(self) -> None:
        self._sizes: OrderedDict[bytes, tuple[int, int]] = OrderedDict()

    async def read(self, attachments: Sequence[Attachment]) -> list[Picture]:
        """Raises `RequestError`. The engine decodes one picture at a time, so the largest stays reserved."""
        reservation, lengths = current_reservation(), [len(each.data) for each in attachments]
        await reservation.grow(sum(lengths) * 3 // 4)
        async with reservation.borrowing(3 * max(lengths)):
            files = [await _File.of(each) for each in attachments]
        await reservation.grow(max(file.working_bytes for file in files))
        return [await self._checked(file) for file in files]

    async def _checked(self, file: "_File") -> Picture:
        from fitserve.limits.picture_files import checked_size, pixels

        size = self._sizes.pop(file.key, None) or await offload(
            _effort(file.working_bytes), partial(checked_size, file.data, file.param)
        )
        self._sizes[file.key] = size
        if len(self._sizes) > _REMEMBERED:
            self._sizes.popitem(last=False)
        return Picture(file.key, *size, partial(pixels, file.data, file.param))


class _File(NamedTuple):
    data: bytes
    param: str
    key: bytes
    working_bytes: int

    @staticmethod
    async def of(attachment: Attachment) -> "_File":
        effort, param = _effort(len(attachment.data)), attachment.param
        data = await offload(effort, partial(_decoded, attachment))
        if len(data) > MAX_PICTURE_BYTES:
            message = f"{param} has {size_text(len(data))}, and the limit is {size_text(MAX_PICTURE_BYTES)}."
            raise RequestError(message, param, "invalid_image")
        opening = await offload(effort, partial(opening_bytes, data))

        def opened() -> _File:
            # Imported here so that a server pays for Pillow only once a request needs it.
            from fitserve.limits.picture_files import working_bytes

            return _File(data, param, hashlib.sha256(data).digest(), opening + working_bytes(data, param))

        async with current_reservation().borrowing(opening):
            return await offload(effort, opened)


def _decoded(attachment: Attachment) -> bytes:
    """In either alphabet, with or without padding and line breaks."""
    text, param = attachment
    start = text.find(",") + 1 if text[:5].lower() == "data:" else 0
    try:
        bare = text[start:].encode("ascii").translate(_URL_SAFE, b" \t\r\n=")
        return binascii.a2b_base64(bare + b"=" * (-len(bare) % 4), strict_mode=True)
    except ValueError:
        raise RequestError(f"{param} should hold a picture in base64.", param, "invalid_image") from None


def _effort(size: int) -> int:
    return INLINE_SIZE + 1 + size // _BYTES_PER_CHARACTER
