"""A chat's content with images: a list of OpenAI's parts, into which all protocols translate."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from multigraft.media.data_urls import is_data_url
from multigraft.text.chat.image_parts import image_parts

Part = dict[str, Any]
Content = str | list[Part]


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


def sent_images(messages: object) -> SentImages:
    urls = [part.source for part in image_parts(messages) if isinstance(part.source, str)]
    num_fetched = sum(not is_data_url(url) for url in urls)
    return SentImages(len(urls), num_fetched, sum(map(len, urls)))


def has_images(value: object) -> bool:
    """Whether the messages or items of any protocol hold an image, perhaps in a tool's result."""
    return isinstance(value, list) and any(
        each.get("type") == "image"
        or any(map(each.get, ("image", "image_url", "image_pil")))
        or has_images(each.get("content") or each.get("output"))
        for each in value
        if isinstance(each, dict)
    )
