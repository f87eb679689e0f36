"""A client's picture, decoded by Pillow to what a person sees: upright, on white, and its first frame."""

from collections.abc import Iterator
from contextlib import contextmanager
from io import BytesIO
from math import ceil, sqrt

from PIL import ExifTags, Image, UnidentifiedImageError

from fitserve.core.errors import RequestError
from fitserve.core.pictures import MOST_SEEN_PIXELS

MAX_PIXELS, MAX_SIDE = 64_000_000, 32_768
# Each scan of a progressive JPEG is a pass over the whole picture. Encoders write about ten.
MAX_SCANS = 500
_FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "BMP")
# Projectors round a thinner picture's short side to nothing.
_LONGEST_SEEN, _THINNEST = 8_192, 100
# A JPEG decodes at a half, a quarter or an eighth for less. That may fall this far short of the size wanted.
_DRAFT_SHARE = 0.8
# A pixel as decoded and on white; on its way from another mode; in libwebp's canvases; and when scaled.
_DECODED_BYTES, _CONVERTED_BYTES, _WEBP_BYTES, _SCALED_BYTES = 9, 3, 8, 4
_TURNS = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}
_SIDEWAYS = (5, 6, 7, 8)


def working_bytes(data: bytes, param: str) -> int:
    """At most what decoding it takes, from its header. All three functions raise `RequestError`."""
    with _opened(data, param) as (image, whole_pixels):
        width, height = _seen_size(*image.size)
        per_pixel = _DECODED_BYTES + _WEBP_BYTES * (image.format == "WEBP")
        per_pixel += _CONVERTED_BYTES * (image.mode not in ("RGB", "RGBA"))
        # libjpeg may hold every coefficient until the last scan, at whatever size it decodes.
        has_scans = image.info.get("progressive") or _scans(image, data) >= len(image.getbands()) > 1
        coefficients = 2 * len(image.getbands()) * whole_pixels if has_scans else 0
        return per_pixel * image.width * image.height + coefficients + _SCALED_BYTES * width * height


def checked_size(data: bytes, param: str) -> tuple[int, int]:
    """Of what `pixels` gives. It decodes the file, so that a broken one is found now."""
    with _opened(data, param) as (image, _):
        image.load()
        width, height = _seen_size(*image.size)
        return (height, width) if _orientation(image) in _SIDEWAYS else (width, height)


def pixels(data: bytes, param: str) -> bytes:
    with _opened(data, param) as (image, _):
        seen, orientation = _on_white(image), _orientation(image)
        if seen is not image:
            image.close()
        if (size := _seen_size(*seen.size)) != seen.size:
            seen = seen.resize(size, Image.Resampling.LANCZOS, reducing_gap=3)
            image.close()
        if orientation in _TURNS:
            seen = seen.transpose(_TURNS[orientation])
            image.close()
        return seen.tobytes()


@contextmanager
def _opened(data: bytes, param: str) -> Iterator[tuple[Image.Image, int]]:
    """With the file's own count of pixels, of which a large JPEG's image has only a part."""
    too_large = f"{param} has more than {MAX_PIXELS:,} pixels, or a side of more than {MAX_SIDE:,}."
    try:
        with Image.open(BytesIO(data), formats=_FORMATS) as image:
            whole_pixels = image.width * image.height
            if whole_pixels > MAX_PIXELS or max(image.size) > MAX_SIDE:
                raise _refusal(too_large, param)
            if image.info.get("progressive") and _scans(image, data) > MAX_SCANS:
                raise _refusal(f"{param} is a JPEG of more than {MAX_SCANS} scans.", param)
            width, height = (ceil(side * _DRAFT_SHARE) for side in _seen_size(*image.size))
            image.draft(None, (width, height))
            yield image, whole_pixels
    except (RequestError, MemoryError):
        raise
    except Image.DecompressionBombError:
        raise _refusal(too_large, param) from None
    except UnidentifiedImageError:
        raise _refusal(f"{param} is no JPEG, PNG, WebP, GIF or BMP picture.", param) from None
    except Exception as error:
        # Pillow reports damage with half a dozen kinds of error.
        raise _refusal(f"{param} is a broken picture: {str(error)[:200].rstrip('.')}.", param) from None


def _refusal(message: str, param: str) -> RequestError:
    return RequestError(message, param, "invalid_image")


def _scans(image: Image.Image, data: bytes) -> int:
    """At most: a thumbnail's count too."""
    return data.count(b"\xff\xda") if image.format in ("JPEG", "MPO") else 0


def _seen_size(width: int, height: int) -> tuple[int, int]:
    scale = min(1, sqrt(MOST_SEEN_PIXELS / (width * height)), _LONGEST_SEEN / max(width, height))
    least = max(ceil(max(width, height) * scale / _THINNEST), 2)
    return max(int(width * scale), least), max(int(height * scale), least)


def _orientation(image: Image.Image) -> int:
    """A viewer shows a picture with a damaged tag as it is stored."""
    try:
        return int(image.getexif().get(ExifTags.Base.Orientation, 1))
    except Exception:
        return 1


def _on_white(image: Image.Image) -> Image.Image:
    image.load()
    if image.mode.startswith("I"):
        # Converting would cut 16-bit grey off at 255.
        return image.point(lambda value: value / 257).convert("L").convert("RGB")
    if not image.has_transparency_data:
        return image if image.mode == "RGB" else image.convert("RGB")
    layer = image if image.mode == "RGBA" else image.convert("RGBA")
    white = Image.new("RGB", image.size, "white")
    white.paste(layer, mask=layer)
    return white
