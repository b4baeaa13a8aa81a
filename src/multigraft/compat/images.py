"""The helpers in `vllm.multimodal` with which programs prepare images. Each imports Pillow late."""

import base64
import io
from collections.abc import Sequence
from contextlib import closing
from typing import TYPE_CHECKING

from multigraft.media.data_urls import is_data_url, read_data_url
from multigraft.media.fetch import Fetcher
from multigraft.media.limits import MAX_IMAGE_BYTES
from multigraft.utils import checks
from multigraft.utils.deferred import run

if TYPE_CHECKING:
    from PIL.Image import Image

_WHITE = 255, 255, 255


def rgba_to_rgb(image: "Image", background_color: Sequence[int] = _WHITE) -> "Image":
    from PIL.Image import alpha_composite, new

    background = new("RGBA", image.size, tuple(background_color))
    return alpha_composite(background, image.convert("RGBA")).convert("RGB")


def convert_image_mode(
    image: "Image", to_mode: str, background_color: Sequence[int] = _WHITE
) -> "Image":
    if image.mode != to_mode == "RGB" and image.has_transparency_data:
        return rgba_to_rgb(image, background_color)
    return image if image.mode == to_mode else image.convert(to_mode)


def rescale_image_size(image: "Image", size_factor: float, transpose: int = -1) -> "Image":
    from PIL.Image import Transpose

    width, height = (int(side * size_factor) for side in image.size)
    resized = image.resize((width, height))
    return resized if transpose < 0 else resized.transpose(Transpose(transpose))


def encode_image_base64(
    image: "Image", *, image_mode: str = "RGB", format: str | None = None
) -> str:
    """JPEG by default, as programs assume when they write the start of the URL themselves."""
    convert_image_mode(image, image_mode).save(file := io.BytesIO(), format or "JPEG")
    return base64.b64encode(file.getvalue()).decode()


def encode_image_url(image: "Image", *, image_mode: str = "RGB", format: str = "PNG") -> str:
    data = encode_image_base64(image, image_mode=image_mode, format=format)
    return f"data:image/{format.lower()};base64,{data}"


def fetch_image(image_url: str) -> "Image":
    """The program itself asks for this address, so any host is allowed. No file is opened."""
    from multigraft.media.pictures import Opener

    if is_data_url(checks.text("image_url", image_url)):
        data = read_data_url("image_url", image_url, MAX_IMAGE_BYTES)
    elif image_url.lower().startswith(("http:", "https:")):
        with closing(Fetcher(["*"], None)) as fetcher:
            data = run(fetcher.fetch("image_url", image_url, MAX_IMAGE_BYTES))
    else:
        expected = "a data, http or https URL; open a file with PIL.Image.open"
        raise checks.refuse("image_url", image_url, expected)
    return Opener(_WHITE).open("image_url", data).decode().pixels()
