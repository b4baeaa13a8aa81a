"""Images as people save and send them give the pixels of transformers' `load_image`."""

import base64
import io
import struct
import zlib
from urllib.parse import quote

import numpy as np
import pytest
import torch
from PIL import Image
from transformers.image_transforms import convert_to_rgb
from transformers.image_utils import load_image as reference

from multigraft.errors import InvalidRequestError
from multigraft.media import data_urls
from multigraft.media.data_urls import is_data_url, read_data_url
from multigraft.media.limits import MAX_IMAGE_BYTES
from multigraft.media.pictures import Opener, load_image

RGBA = np.random.default_rng(0).integers(0, 256, (20, 30, 4), np.uint8)
PHOTO = Image.fromarray(RGBA[..., :3])


def saved(image, kind, **options):
    image.copy().save(file := io.BytesIO(), kind, **options)
    return file.getvalue()


def turned(orientation):
    exif = Image.Exif()
    exif[0x0112] = orientation
    return exif


def png_header(width, height):
    chunk = b"IHDR" + struct.pack(">IIBBBBB", width, height, 8, 2, 0, 0, 0)
    return (
        b"\x89PNG\r\n\x1a\n\0\0\0\r" + chunk + struct.pack(">II4s", zlib.crc32(chunk), 9, b"IDAT")
    )


FILES = {
    **{f"exif {n}": saved(PHOTO, "JPEG", exif=turned(n)) for n in range(1, 9)},
    **{f"{k} exif": saved(PHOTO, k, exif=turned(6)) for k in ("PNG", "WEBP", "TIFF", "AVIF")},
    **{
        f"{k} frames": saved(PHOTO, k, save_all=True, append_images=[PHOTO.rotate(180)])
        for k in ("GIF", "PNG", "WEBP", "MPO", "TIFF")
    },
    **{f"mode {m}": saved(PHOTO.convert(m), "PNG") for m in ("1", "L", "LA", "P")},
    "cmyk": saved(PHOTO.convert("CMYK"), "JPEG"),
    "progressive": saved(PHOTO, "JPEG", progressive=True),
    "alpha": saved(Image.fromarray(RGBA), "PNG"),
    "palette alpha": saved(PHOTO.convert("P"), "PNG", transparency=3),
    "16 bits": saved(Image.fromarray(RGBA[..., 0].astype(np.uint16) * 257), "PNG"),
    "fax": saved(PHOTO.convert("1"), "TIFF", compression="group4"),
    "bmp": saved(PHOTO, "BMP"),
    "trailing bytes": saved(PHOTO, "JPEG") + b"a motion photo's video",
}


@pytest.mark.parametrize("name", FILES)
def test_a_file_gives_the_pixels_of_load_image_in_each_form(name):
    data = FILES[name]
    wanted = np.asarray(reference(base64.b64encode(data).decode()))
    lazy, loaded = Image.open(io.BytesIO(data)), Image.open(io.BytesIO(data))
    loaded.load()
    for source in (data, bytearray(data), lazy, loaded):
        picture = Opener(None).open("x", source).decode()
        assert picture.size == wanted.shape[1::-1]
        np.testing.assert_array_equal(picture.pixels(), wanted)


def test_an_image_that_is_only_open_is_kept_as_its_file():
    data = FILES["exif 6"]
    with Image.open(io.BytesIO(data)) as image:
        assert Opener(None).open("x", image).decode().data == data
        image.load()


@pytest.mark.parametrize(
    "name, change",
    [
        ("GIF frames", lambda image: image.seek(1)),
        ("MPO frames", lambda image: image.seek(1)),
        ("exif 1", lambda image: image.draft("L", (30, 20))),
        ("exif 1", lambda image: image.getexif().update(turned(6))),
        ("exif 1", lambda image: image.putpixel((0, 0), (1, 2, 3))),
    ],
)
def test_a_change_to_an_open_image_counts(name, change):
    mine, theirs = (Image.open(io.BytesIO(FILES[name])) for _ in range(2))
    change(mine), change(theirs)
    np.testing.assert_array_equal(load_image("x", mine), reference(theirs))


def test_the_caller_may_change_an_image_afterwards():
    image, values = PHOTO.copy(), np.array(PHOTO)
    pictures = [Opener(None).open("x", each).decode() for each in (image, values)]
    image.paste(0, (0, 0, 30, 20))
    values[:] = 0
    assert [each.pixels().tobytes() for each in pictures] == [PHOTO.tobytes()] * 2


def test_the_same_values_in_another_shape_are_another_picture():
    values = np.array(PHOTO)
    first, second = (
        Opener(None).open("x", v).decode() for v in (values, values.reshape(30, 20, 3))
    )
    assert first.digest != second.digest


def test_arrays_and_tensors():
    values = np.array(PHOTO)
    first = values.transpose(2, 0, 1)
    tensors = torch.tensor(values), torch.tensor(first), torch.tensor(first / 255).requires_grad_()
    for source in (values, first, values / 255, values.astype(int), values * 1.0, *tensors):
        np.testing.assert_array_equal(load_image("x", source), values)
    for grey in (values[..., 0], values[..., :1]):
        np.testing.assert_array_equal(load_image("x", grey), values[..., [0, 0, 0]])
    on_white = convert_to_rgb(Image.fromarray(RGBA), return_numpy=True)
    np.testing.assert_array_equal(load_image("x", RGBA), on_white)


def test_a_background_shows_through_and_changes_the_digest():
    plain, white = (Opener(c).open("x", FILES["alpha"]).decode() for c in (None, (255,) * 3))
    assert plain.digest != white.digest
    on_white = convert_to_rgb(Image.fromarray(RGBA), return_numpy=True)
    np.testing.assert_array_equal(white.pixels(), on_white)


LAST_SCAN = FILES["progressive"][FILES["progressive"].rindex(b"\xff\xda") : -2]
REFUSED = {
    "truncated JPEG": FILES["exif 1"][:-200],
    "truncated PNG": FILES["alpha"][:-200],
    "truncated WebP": FILES["WEBP exif"][:60],
    "truncated GIF": FILES["GIF frames"][:900],
    "truncated BMP": FILES["bmp"][:-200],
    "truncated AVIF": FILES["AVIF exif"][:-200],
    "empty": b"",
    "HEIC": b"\0\0\0\x18ftypheic\0\0\0\0mif1heicSECRET",
    "SVG": b'<?xml version="1.0"?>\n<svg>SECRET</svg>',
    "PDF": b"%PDF-1.7 SECRET",
    "PostScript": saved(PHOTO, "EPS"),
    r"PostScript \(EPS": Image.open(io.BytesIO(saved(PHOTO, "EPS"))),
    "web page": b"<!DOCTYPE html>SECRET<svg>",
    "audio": b"RIFF\0\0\0\0WAVEfmt SECRET",
    "video": b"\0\0\0\x18ftypmp42\0\0\0\0SECRET",
    "base64 text": base64.b64encode(FILES["alpha"]),
    "known format": saved(PHOTO, "PCX"),
    "9,000 by 9,000 pixels": png_header(9000, 9000),
    "70,000 by 1 pixels": png_header(70000, 1),
    "more pixels": png_header(60000, 60000),
    "over 1,000 scans": FILES["progressive"][:-2] + LAST_SCAN * 1000 + b"\xff\xd9",
    "no pixels": Image.new("RGB", (0, 5)),
    "of type int": 3,
    "shape .*image_embeds": np.zeros((2, 9, 48)),
    "not pixels.*image_embeds": torch.linspace(-1, 1, 432).reshape(1, 9, 48),
    "float64 whose values are not pixels": np.full((5, 5, 3), np.nan),
}


@pytest.mark.parametrize("cause", REFUSED)
def test_what_is_no_image_is_refused_by_name(cause):
    with pytest.raises(InvalidRequestError, match=f"^the part .*{cause}") as error:
        load_image("the part", REFUSED[cause])
    assert "SECRET" not in str(error.value)


def test_a_file_over_the_limit_and_a_closed_one_are_refused():
    with pytest.raises(InvalidRequestError, match="33,554,432 bytes"):
        load_image("x", FILES["bmp"].ljust(MAX_IMAGE_BYTES + 1))
    with Image.open(io.BytesIO(FILES["bmp"])) as image:
        pass
    with pytest.raises(InvalidRequestError, match="closed"):
        load_image("x", image)


@pytest.mark.parametrize("piece_chars", [5, 6, 7, 1 << 20])
@pytest.mark.parametrize("length", [300, 301, 302])
def test_data_urls_as_people_write_them(monkeypatch, piece_chars, length):
    monkeypatch.setattr(data_urls, "_PIECE_CHARS", piece_chars)
    data = RGBA.tobytes()[:length]
    digits = base64.b64encode(data).decode()
    for url in (
        f"data:image/png;base64,{digits}",
        f"data:;base64,{digits.rstrip('=')}",
        f" DATA:application/octet-stream;charset=utf-8; BASE64, {digits}\n",
        "data:image/jpg;base64," + base64.encodebytes(data).decode().replace("\n", "\r\n"),
        "data:image/png;base64," + base64.urlsafe_b64encode(data).decode(),
        "data:image/png;base64," + quote(digits, safe=""),
        "data:image/png," + quote(data),
    ):
        assert is_data_url(url)
        assert read_data_url("x", url, length) == data
        with pytest.raises(InvalidRequestError, match="over the limit"):
            read_data_url("x", url, length - 1)


@pytest.mark.parametrize(
    "url, cause",
    [
        ("data:image/png;base64", "no comma"),
        ("data:image/png;base64,b'SECRET'", "repr"),
        ("data:image/png;base64,SECRET!!", "damaged"),
        ("data:image/png;base64,SECRE", "cut short"),
        ("data:image/png;base64,SECRET\ud800", "damaged"),
    ],
)
def test_a_bad_data_url_is_refused_and_not_quoted(url, cause):
    with pytest.raises(InvalidRequestError, match=cause) as error:
        read_data_url("x", url, 100)
    assert "SECRE" not in str(error.value)
