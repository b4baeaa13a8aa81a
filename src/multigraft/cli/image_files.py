"""The images of `--image`. They are the user's own files, so no option has to allow them."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from multigraft.errors import InvalidRequestError
from multigraft.media.limits import MAX_IMAGE_BYTES


def read_images(paths: Sequence[str]) -> list[bytes]:
    """Each file is decoded here, so that a bad one is named before the model loads."""
    return [*map(_read, paths)]


def user_message(text: str, images: Sequence[bytes]) -> dict[str, Any]:
    parts = [{"type": "image", "image": image} for image in images]
    return {"role": "user", "content": [*parts, {"type": "text", "text": text}] if parts else text}


def _read(path: str) -> bytes:
    from multigraft.media.pictures import load_image  # Text needs no Pillow.

    name = f"--image {path}"
    if path.startswith(("http://", "https://")):
        raise InvalidRequestError("--image takes a file, and no address; download the image first")
    try:
        with Path(path).expanduser().open("rb") as file:
            data = file.read(MAX_IMAGE_BYTES + 1)
    except OSError as error:
        raise InvalidRequestError(f"{name} cannot be read: {error.strerror}") from None
    load_image(name, data)
    return data
