"""An image in any of the forms that callers give, and its pixels as transformers loads them."""

import hashlib
import io
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageOps

from multigraft.errors import InvalidRequestError, MultigraftError
from multigraft.media.formats import FORMATS, describe_unreadable
from multigraft.media.limits import MAX_IMAGE_BYTES, MAX_JPEG_SCANS, MAX_PIXELS, MAX_SIDE
from multigraft.utils.fork import after_fork

Size = tuple[int, int]  # width and height
Colour = tuple[int, ...]

_WHITE = 255, 255, 255
_CHANNELS = 1, 3, 4
_START_OF_SCAN = b"\xff\xda"


@dataclass(frozen=True)
class Picture:
    """An image that is known to be whole, in a form that no caller can change."""

    data: bytes = field(repr=False)  # a file, or else rows of RGB values
    is_file: bool
    digest: bytes
    size: Size  # upright
    background: Colour | None = None

    def pixels(self) -> Image.Image:
        if self.is_file:
            return _upright_rgb(_open(self.data), self.background)
        return Image.frombytes("RGB", self.size, self.data)

    def values(self) -> NDArray[np.uint8]:
        """(height, width, 3). Given a PIL image, a processor would hold two more copies."""
        if self.is_file:
            return np.asarray(self.pixels())
        return np.frombuffer(self.data, np.uint8).reshape(self.size[1], self.size[0], 3)


class Opened(NamedTuple):
    """An image of which only the size has been read."""

    size: Size  # before any rotation
    num_bytes: int  # of its file, if it is one
    decode: Callable[[], Picture]
    digest: bytes = b""  # of that file
    of_size: Callable[[Size], Picture] | None = None  # for a file that is known to be whole


class Opener:
    """Safe from any thread. `background` shows through transparent images, if it is given."""

    def __init__(self, background: Colour | None) -> None:
        self._background = background
        self._reset()
        after_fork(self._reset)

    def open(self, name: str, source: object) -> Opened:
        if isinstance(source, bytes | bytearray | memoryview):
            opened = self._file(name, bytes(source))
        elif isinstance(source, Image.Image):
            opened = self._image(name, source)
        elif hasattr(source, "__array__") and hasattr(source, "shape"):
            opened = self._array(name, source)
        else:
            raise InvalidRequestError(
                f"{name} is of type {type(source).__name__}; expected a PIL image, an array, "
                "a file's bytes or a URL"
            )
        width, height = opened.size
        if not width * height:
            raise InvalidRequestError(f"{name} has no pixels: it is {width} by {height}")
        if width * height > MAX_PIXELS or max(width, height) > MAX_SIDE:
            raise _too_many_pixels(name, f"is {width:,} by {height:,} pixels")
        return opened

    def _reset(self) -> None:
        self._lock = threading.Lock()  # Two calls may share a PIL image, and so its open file.

    def _file(self, name: str, data: bytes) -> Opened:
        if len(data) > MAX_IMAGE_BYTES:
            raise InvalidRequestError(
                f"{name} is over the limit of {MAX_IMAGE_BYTES:,} bytes; send a smaller image"
            )
        with _failures(name, lambda: describe_unreadable(data)):
            header = _open(data)
        if header.info.get("progressive") and data.count(_START_OF_SCAN) > MAX_JPEG_SCANS:
            raise InvalidRequestError(
                f"{name} is a progressive JPEG of over {MAX_JPEG_SCANS:,} scans; save it again"
            )
        digest = _digest(("file", self._background), data)
        of_size = partial(Picture, data, True, digest, background=self._background)

        def decode() -> Picture:
            with _failures(name, lambda: describe_unreadable(data)):
                return of_size(_upright_rgb(_open(data), None).size)

        return Opened(header.size, len(data), decode, digest, of_size)

    def _image(self, name: str, image: Image.Image) -> Opened:
        problem = "is a PIL image whose file is closed, damaged or truncated; load it when it opens"
        with self._lock, _failures(name, lambda: problem):
            if data := _unread_file(image):
                return self._file(name, data)._replace(num_bytes=0)
        if getattr(image, "tile", None) and image.format == "EPS":
            raise InvalidRequestError(f"{name} {describe_unreadable(b'%!PS')}")

        def decode() -> Picture:
            with _failures(name, lambda: problem):
                with self._lock:
                    image.load()
                    copy = ImageOps.exif_transpose(image)
                return _of_pixels(_rgb(copy, self._background))

        return Opened(image.size, 0, decode)

    def _array(self, name: str, source: Any) -> Opened:
        """As in transformers, an array's transparent pixels are white."""
        shape, is_tensor = [*source.shape], hasattr(source, "detach")
        if len(shape) != 2 and (len(shape) != 3 or {shape[0], shape[2]}.isdisjoint(_CHANNELS)):
            raise InvalidRequestError(
                f"{name} has the shape {tuple(shape)}; expected an image with 1, 3 or 4 channels, "
                "first or last. Embeddings (image_embeds) are not supported"
            )
        is_first = len(shape) == 3 and shape[0] in _CHANNELS
        is_first = is_first and (is_tensor or shape[2] not in _CHANNELS)
        height, width = shape[1:] if is_first else shape[:2]

        def decode() -> Picture:
            values = source
            if is_tensor:
                values = source.detach().cpu()
                values = (values.float() if values.is_floating_point() else values).numpy()
            values = _as_bytes(name, np.moveaxis(values, 0, 2) if is_first else np.asarray(values))
            image = Image.fromarray(values[..., 0] if values.shape[2:] == (1,) else values)
            return _of_pixels(_rgb(image, self._background or _WHITE))

        return Opened((width, height), 0, decode)


def load_image(name: str, source: object) -> Image.Image:
    """The RGB pixels of a file's bytes, a PIL image or an array. An error starts with `name`."""
    return Opener(None).open(name, source).decode().pixels()


def _open(data: bytes) -> Image.Image:
    return Image.open(io.BytesIO(data), formats=FORMATS)


def _unread_file(image: Any) -> bytes:
    """The file of an image that is only open. A photo's file is a tenth the size of its pixels."""
    if not (getattr(image, "tile", None) and getattr(image, "fp", None)):
        return b""
    if image.format not in (*FORMATS, "MPO") or image.tell() or image.decoderconfig:
        return b""
    position = image.fp.tell()
    image.fp.seek(0)
    data: bytes = image.fp.read(MAX_IMAGE_BYTES + 1)
    image.fp.seek(position)
    if len(data) > MAX_IMAGE_BYTES:
        return b""
    # The caller may have changed these. A PNG's EXIF is in `info`, and `getexif` would decode it.
    again = _open(data)
    is_same = again.size == image.size and again.info == image.info
    return (
        data if is_same and (image.format == "PNG" or again.getexif() == image.getexif()) else b""
    )


def _upright_rgb(image: Image.Image, background: Colour | None) -> Image.Image:
    ImageOps.exif_transpose(image, in_place=True)
    return _rgb(image, background)


def _rgb(image: Image.Image, background: Colour | None) -> Image.Image:
    """With no background the alpha channel is dropped, as by transformers' `load_image`."""
    if image.has_transparency_data:
        image = image.convert("RGBA")
        if background:
            image = Image.alpha_composite(Image.new("RGBA", image.size, background), image)
    return image if image.mode == "RGB" else image.convert("RGB")


def _as_bytes(name: str, values: NDArray[Any]) -> NDArray[np.uint8]:
    if values.dtype == np.uint8:
        return values
    if values.dtype.kind in "biuf" and values.min() >= 0:
        if values.dtype.kind in "bf" and values.max() <= 1:
            return np.rint(values.astype(np.float32) * 255).astype(np.uint8)
        if values.max() <= 255 and np.array_equal(whole := values.astype(np.uint8), values):
            return whole
    raise InvalidRequestError(
        f"{name} is an array of {values.dtype} whose values are not pixels; expected integers from "
        "0 to 255, or floats from 0 to 1. Embeddings (image_embeds) are not supported"
    )


def _of_pixels(image: Image.Image) -> Picture:
    data = image.tobytes()
    return Picture(data, False, _digest(("pixels", image.size), data), image.size)


def _digest(form: object, data: bytes) -> bytes:
    return hashlib.sha256(repr(form).encode() + hashlib.sha256(data).digest()).digest()


def _too_many_pixels(name: str, found: str) -> InvalidRequestError:
    return InvalidRequestError(
        f"{name} {found}, and the limits are {MAX_PIXELS:,} pixels and {MAX_SIDE:,} on a side; "
        "send a smaller image"
    )


@contextmanager
def _failures(name: str, problem: Callable[[], str]) -> Iterator[None]:
    try:
        yield
    except (MultigraftError, MemoryError):
        raise
    except (Image.DecompressionBombError, Image.DecompressionBombWarning):
        raise _too_many_pixels(name, "has more pixels than Pillow opens") from None
    except Exception:  # Pillow's readers raise many types, whose messages may quote the file.
        raise InvalidRequestError(f"{name} {problem()}") from None
