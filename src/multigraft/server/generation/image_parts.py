"""A chat's content with images: a list of OpenAI's parts, into which all protocols translate."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

Part = dict[str, Any]
Content = str | list[Part]

_IMAGE_TYPES = ("image_url", "input_image", "image")


class SentImages(NamedTuple):
    num_images: int = 0
    num_fetched: int = 0  # of those, from an address or a file
    num_chars: int = 0  # of their URLs


NO_IMAGES = SentImages()


def image_part(url: str, detail: object = None) -> Part:
    return {"type": "image_url", "image_url": {"url": url} | ({"detail": detail} if detail else {})}


def content_of(items: Sequence[str | Part], separator: str = "\n") -> Content:
    """Texts and images as a message's content, which without an image is one string."""
    texts = [each for each in items if isinstance(each, str)]
    if len(texts) == len(items):
        return separator.join(texts)
    return [{"type": "text", "text": each} if isinstance(each, str) else each for each in items]


def sent_images(messages: Iterable[Mapping[str, Any]]) -> SentImages:
    """The messages have not been checked, so their content may be any JSON."""
    urls = [*map(_url, _image_parts(messages))]
    num_fetched = sum(url[:5].lower() != "data:" for url in urls)
    return SentImages(len(urls), num_fetched, sum(map(len, urls)))


def has_images(value: object) -> bool:
    """Whether the messages or items of any protocol hold an image, perhaps in a tool's result."""
    return isinstance(value, list) and any(
        each.get("type") in _IMAGE_TYPES or has_images(each.get("content") or each.get("output"))
        for each in value
        if isinstance(each, dict)
    )


def _image_parts(messages: Iterable[Mapping[str, Any]]) -> Iterator[Part]:
    for message in messages:
        if isinstance(content := message.get("content"), list):
            yield from (p for p in content if isinstance(p, dict) and p.get("type") in _IMAGE_TYPES)


def _url(part: Part) -> str:
    given = part.get("image_url") or part.get("image") or part.get("url")
    url = given.get("url") if isinstance(given, dict) else given
    return url if isinstance(url, str) else ""
