"""A picture is decoded to what a person sees, within limits."""

import asyncio
import base64

import numpy as np
import pytest
from PIL import ExifTags, Image, ImageOps, PngImagePlugin

from fitserve.core.errors import RequestError, RequestTooLarge
from fitserve.core.pictures import MOST_SEEN_PIXELS
from fitserve.core.sizes import MIB
from fitserve.limits import picture_files
from fitserve.limits.account import Account
from fitserve.limits.pictures import MAX_PICTURE_BYTES, Attachment, PictureReader
from tests.support.pictures import data_url, drawn, encoded, saved

RED, BLUE, WHITE = (255, 0, 0), (0, 0, 255), (255, 255, 255)


def read(*texts, reader=None):
    attachments = [Attachment(text, f"images[{at}]") for at, text in enumerate(texts)]
    return asyncio.run((reader or PictureReader()).read(attachments))


def seen(file):
    [picture] = read(encoded(file))
    return np.frombuffer(picture.pixels(), np.uint8).reshape(picture.height, picture.width, 3).astype(int)


@pytest.mark.parametrize(("format", "orientation"), [*(("JPEG", each) for each in range(1, 9)), ("PNG", 6)])
def test_an_orientation_tag_is_followed(format, orientation):
    image = Image.new("RGB", (48, 32), BLUE)
    image.paste(RED, (0, 0, 16, 16))
    image.getexif()[ExifTags.Base.Orientation] = orientation
    upright = np.asarray(ImageOps.exif_transpose(image))
    found = seen(saved(image, format, exif=image.getexif(), subsampling=0))
    assert found.shape == upright.shape
    assert np.abs(found - upright).mean() < 2


@pytest.mark.parametrize(
    ("format", "mode"), [("PNG", "RGBA"), ("PNG", "P"), ("WEBP", "RGBA"), ("GIF", "RGBA")]
)
def test_what_is_transparent_is_white(format, mode):
    image = Image.new("RGBA", (8, 8), (0, 0, 0, 0))
    image.paste((*RED, 255), (0, 0, 4, 8))
    found = seen(saved(image.convert(mode), format, lossless=True))
    assert (tuple(found[0, 0]), tuple(found[7, 7])) == (RED, WHITE)


@pytest.mark.parametrize("format", ["GIF", "WEBP", "PNG"])
def test_an_animation_gives_its_first_frame(format):
    first, second = (Image.new("RGB", (8, 8), colour) for colour in (RED, BLUE))
    assert (seen(saved(first, format, save_all=True, append_images=[second], lossless=True)) == RED).all()


@pytest.mark.parametrize(
    ("format", "mode", "value", "colour"),
    [
        ("PNG", "I;16", 2**15, [127] * 3),
        ("PNG", "LA", (0, 128), [127] * 3),
        ("PNG", "1", 1, WHITE),
        ("JPEG", "CMYK", (0, 255, 255, 0), RED),
        ("BMP", "RGB", BLUE, BLUE),
    ],
)
def test_other_modes_keep_their_colours(format, mode, value, colour):
    assert np.abs(seen(saved(Image.new(mode, (8, 8), value), format)) - colour).max() <= 2


@pytest.mark.parametrize(
    ("format", "size", "expected"),
    [
        ("JPEG", (4032, 3024), (2016, 1512)),
        ("PNG", (2100, 2100), (2048, 2048)),
        ("PNG", (1, 1), (2, 2)),
        ("PNG", (20_000, 1), (8192, 82)),
    ],
)
def test_a_size_that_no_projector_takes_is_scaled(format, size, expected):
    [picture] = read(encoded(saved(Image.new("L", size), format)))
    assert (picture.width, picture.height) == expected
    assert len(picture.pixels()) == 3 * picture.width * picture.height <= 3 * MOST_SEEN_PIXELS


def test_the_key_is_the_content_in_any_spelling_of_base64():
    file = saved(drawn())
    spellings = encoded(file), data_url(file), base64.encodebytes(file).decode()
    *same, other = read(
        *spellings, base64.urlsafe_b64encode(file).decode().rstrip("="), encoded(drawn("square"))
    )
    assert len({picture.key for picture in same}) == 1
    assert other.key != same[0].key


def test_a_picture_that_was_sound_is_not_decoded_again(monkeypatch):
    reader = PictureReader()
    first = read(encoded(drawn()), reader=reader)
    monkeypatch.setattr(picture_files, "checked_size", lambda *_: pytest.fail("decoded again"))
    assert read(encoded(drawn()), reader=reader) == first


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (lambda: "not base64!", "should hold a picture in base64"),
        (lambda: encoded(b"plain text"), "is no JPEG, PNG"),
        (lambda: encoded(saved(drawn(), "TIFF")), "is no JPEG, PNG"),
        (lambda: encoded(saved(drawn(), "JPEG")[:-2000]), "is a broken picture"),
        (lambda: encoded(saved(drawn())[:-500]), "is a broken picture"),
        (lambda: encoded(Image.new("1", (8001, 8000))), "more than 64,000,000 pixels"),
        (lambda: encoded(Image.new("1", (32_769, 1))), "a side of more than 32,768"),
        (lambda: encoded(saved(drawn(), "JPEG", progressive=True) + b"\xff\xda" * 500), "500 scans"),
        (lambda: encoded(bytes(MAX_PICTURE_BYTES + MIB)), "the limit is 20"),
    ],
)
def test_a_refusal_names_the_picture_and_the_cause(text, cause):
    with pytest.raises(RequestError, match=cause) as refusal:
        read(encoded(drawn()), text())
    assert refusal.value.param == "images[1]"


def test_only_the_largest_picture_stays_reserved_and_before_it_is_decoded(monkeypatch):
    async def reserved(capacity, count):
        with Account(lambda: capacity).reservation() as reservation:
            await PictureReader().read([Attachment(encoded(Image.new("L", (1000, 1000))), "image")] * count)
            return reservation.size

    one, three = (asyncio.run(reserved(64 * MIB, count)) for count in (1, 3))
    assert 10 * 10**6 < one < three < 1.01 * one
    monkeypatch.setattr(picture_files, "checked_size", lambda *_: pytest.fail("decoded without room"))
    with pytest.raises(RequestTooLarge):
        asyncio.run(reserved(16 * MIB, 1))


def gif_with_a_huge_frame():
    file = saved(Image.new("P", (1, 1)), "GIF", disposal=2, comment="a,b")
    descriptor = b",\0\0\0\0\1\0\1\0"
    assert descriptor in file
    return file.replace(descriptor, b",\0\0\0\0" + 2 * (12_000).to_bytes(2, "little"))


def png_with_much_text():
    texts = PngImagePlugin.PngInfo()
    for at in range(40):
        texts.add_text(f"text {at}", "a" * 10**6, zip=True)
    return saved(Image.new("L", (1, 1)), pnginfo=texts)


@pytest.mark.parametrize("file", [gif_with_a_huge_frame, png_with_much_text])
def test_what_opening_a_small_file_takes_is_reserved_first(monkeypatch, file):
    async def reading(text):
        with Account(lambda: 32 * MIB).reservation():
            await PictureReader().read([Attachment(text, "image")])

    text = encoded(file())
    monkeypatch.setattr(Image, "open", lambda *_, **__: pytest.fail("opened without room"))
    with pytest.raises(RequestTooLarge):
        asyncio.run(reading(text))
