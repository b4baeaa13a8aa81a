"""Checks of the options for images. Each gives one spelling, which can be hashed."""

import json
import re
from typing import Any

from multigraft.api.options.flag_values import NOTHING, json_object
from multigraft.errors import InvalidRequestError
from multigraft.utils import checks

DEFAULT_MAX_IMAGES = 100
BACKGROUND = "rgba_background_color"

_COUNT = re.compile(r"\s*(\w+)\s*=\s*(-?\d{1,18})\s*", re.ASCII)


def limits(name: str, value: object) -> str | None:
    """Only the count of images is kept. vLLM's sizes are for its profiling, and limit nothing."""
    pairs = [*map(_COUNT.fullmatch, value.split(","))] if isinstance(value, str) else []
    if pairs and all(pairs):  # Older releases took image=2,video=0.
        value = {pair[1]: int(pair[2]) for pair in pairs if pair}
    given = _by_modality(name, value)
    count = given.get("image")
    count = count.get("count") if isinstance(count, dict) else count
    if count is None:
        return None
    return json.dumps({"image": checks.integer(f"{name}'s image", count, 0)})


def io_options(name: str, value: object) -> str | None:
    """Only the options for images are kept, since audio and video are refused."""
    image = json_object(f"{name}'s image", _by_modality(name, value).get("image") or {})
    if image.get("image_mode") == "RGB":
        del image["image_mode"]
    if BACKGROUND in image:
        color = image[BACKGROUND]
        if not isinstance(color, list) or len(color) != 3:
            raise checks.refuse(f"{name}'s {BACKGROUND}", color, "[red, green, blue]")
        for level in color:
            checks.integer(f"a level of {name}'s {BACKGROUND}", level, 0, 255)
    return json.dumps({"image": image}, sort_keys=True) if image else None


def domains(name: str, value: object) -> tuple[str, ...] | None:
    listed = [value] if isinstance(value, str) else checks.items(name, value, is_ordered=False)
    hosts = checks.texts(name, [each for each in listed if each not in NOTHING])
    return tuple(sorted({host.lower() for host in hosts})) or None


def _by_modality(name: str, value: object) -> dict[str, Any]:
    given = json_object(name, value)
    for key in given:
        if key != "image" and key.lower().removesuffix("s") == "image":
            raise InvalidRequestError(f"{name} has the key {key!r}; write it as 'image'")
    return given
