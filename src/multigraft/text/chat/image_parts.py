"""The parts of a chat that are images, in the forms of OpenAI, vLLM and transformers."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from multigraft.errors import InvalidRequestError

# The keys under which each type of part may hold its image.
_SOURCE_KEYS = {
    "image_url": ("image_url",),
    "input_image": ("image_url",),
    "image_pil": ("image_pil",),
    "image": ("image", "url", "path", "base64", "image_url"),
}
_UNSUPPORTED = {
    **dict.fromkeys(("audio", "audio_url", "input_audio", "audio_embeds"), "audio"),
    **dict.fromkeys(("video", "video_url", "input_video", "video_embeds"), "video"),
    **dict.fromkeys(("file", "input_file"), "a file"),
    "image_embeds": "an image's embeddings",
}
# qwen-vl-utils resizes by these.
_SIZE_KEYS = "min_pixels", "max_pixels", "resized_height", "resized_width"


class ImagePart(NamedTuple):
    field: str
    source: object  # as the caller gave it


class ImageMarkup(NamedTuple):
    """How a model's prompts show an image."""

    placeholder: str = ""  # the token that stands for one image
    text: str = ""  # what a template writes for an image, which holds the placeholder
    tokens: frozenset[str] = frozenset()  # all that surround or fill an image


def image_parts(messages: object) -> list[ImagePart]:
    """A chat's images in order, unread. Whatever else is wrong with it is left to its rendering."""
    found = []
    for index, message in enumerate(messages if isinstance(messages, list | tuple) else ()):
        content = message.get("content") if isinstance(message, Mapping) else None
        for number, part in enumerate(content if isinstance(content, list | tuple) else ()):
            field = f"messages[{index}].content[{number}]"
            if (source := image_source(part, field)) is not None:
                found.append(ImagePart(field, source))
    return found


def image_source(part: object, field: str) -> object:
    """The part's image, or None if it is another kind. No error quotes it."""
    if not isinstance(part, Mapping) or not isinstance(kind := _type_of(part), str):
        return None
    if kind in _UNSUPPORTED:
        raise InvalidRequestError(
            f"{field} is {_UNSUPPORTED[kind]} ({kind}), which is not supported; "
            "send text and images"
        )
    if not (keys := _SOURCE_KEYS.get(kind)):
        return None
    for key in _SIZE_KEYS:
        if part.get(key) is not None:
            raise InvalidRequestError(
                f"{field}.{key} is not supported; resize the image, or use mm_processor_kwargs"
            )
    key = next((key for key in keys if part.get(key) is not None), keys[0])
    source = part.get(key)
    if key == "image_url" and isinstance(source, Mapping):
        key, source = "image_url.url", source.get("url")
    if source is None or (isinstance(source, str) and not source):
        note = "; a uuid does not stand for one" if part.get("uuid") else ""
        raise InvalidRequestError(f"{field}.{key} is missing; expected an image or its URL{note}")
    if key == "base64" and isinstance(source, str) and not source.startswith("data:"):
        return "data:;base64," + source
    return source


def _type_of(part: Mapping[str, Any]) -> object:
    """As in vLLM, a part with no type is known by its key."""
    known = (key for key in (*_SOURCE_KEYS, *_UNSUPPORTED) if part.get(key) is not None)
    return part.get("type") or next(known, None)
