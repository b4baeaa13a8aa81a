"""Fetches, checks and decodes images, on a few threads on which tenants take turns."""

import os
import re
from collections.abc import Callable, Hashable, Iterable
from functools import cached_property, lru_cache
from pathlib import Path
from typing import TYPE_CHECKING, TypeVar

from multigraft.api.engine_config import EngineConfig
from multigraft.errors import InvalidRequestError
from multigraft.media.data_urls import is_data_url, read_data_url
from multigraft.media.fetch import Fetcher
from multigraft.media.limits import MAX_IMAGE_BYTES, MAX_TOTAL_BYTES, MAX_TOTAL_PIXELS
from multigraft.utils.deferred import Deferred, wait
from multigraft.utils.pool import WorkerPool

if TYPE_CHECKING:
    from multigraft.media.pictures import Opened, Opener, Picture, Size

# How many images are decoded or resized at once, by the pixels that they must exceed. That work
# holds several copies of the pixels. A huge image never holds up a photo, nor a photo a small one.
_AT_ONCE = {1 << 24: 1, 1 << 21: 2, 0: 2}
_MAX_PATH_CHARS = 4096
_MAX_KNOWN_FILES = 4096
_SCHEME = re.compile(r"\s*[A-Za-z][\w+.-]+:")
_BASE64 = re.compile(r"/9j/|iVBORw0K|R0lGOD|UklGR")  # the start of a JPEG, PNG, GIF or WebP

T = TypeVar("T")


class ImageReader:
    """Safe from any thread. Pillow is imported at the first image."""

    def __init__(self, config: EngineConfig) -> None:
        self._background = config.image_background
        self._fetcher = Fetcher(config.allowed_media_domains, config.allowed_local_media_path)
        self._pools = {
            floor: WorkerPool("multigraft-decoder", count, 1) for floor, count in _AT_ONCE.items()
        }
        # By scope and digest, a list that gets a file's size once the file has proved whole.
        self._sizes: Callable[[Hashable], list[Size]] = lru_cache(_MAX_KNOWN_FILES)(lambda _: [])

    def open(self, name: str, source: object) -> "Deferred[Opened]":
        if isinstance(source, str) and _BASE64.match(source):
            source = "data:;base64," + source
        if isinstance(source, str) and is_data_url(source):
            source = read_data_url(name, source, MAX_IMAGE_BYTES)
        elif isinstance(source, str | os.PathLike):
            source = yield from self._fetcher.fetch(name, _url(source), MAX_IMAGE_BYTES)
        return self._opener.open(name, source)

    def decode(self, opened: "Opened", scope: Hashable) -> "Deferred[Picture]":
        """A file is decoded only once in a `scope`, so the time shows nothing of other scopes."""
        sizes = self._sizes((scope, opened.digest)) if opened.of_size else []

        def work() -> "Picture":
            if sizes and opened.of_size:
                return opened.of_size(sizes[0])
            picture = opened.decode()
            sizes.append(picture.size)
            return picture

        return work() if sizes else (yield from self.run(work, opened.size))

    def run(self, work: Callable[[], T], size: "Size" = (1, 1)) -> Deferred[T]:
        """Work on an image of this size, in its turn."""
        pool = next(pool for floor, pool in self._pools.items() if size[0] * size[1] > floor)
        return wait(pool.submit(work))

    def close(self) -> None:
        self._fetcher.close()
        for pool in self._pools.values():
            pool.close()

    @cached_property
    def _opener(self) -> "Opener":
        from multigraft.media.pictures import Opener

        return Opener(self._background)


def check_totals(name: str, images: Iterable["Opened"]) -> None:
    """`name` is that of the last image."""
    sizes = [(each.num_bytes, each.size[0] * each.size[1]) for each in images]
    limits = {"bytes": MAX_TOTAL_BYTES, "pixels": MAX_TOTAL_PIXELS}
    for (unit, limit), amounts in zip(limits.items(), zip(*sizes, strict=True), strict=True):
        if sum(amounts) > limit:
            raise InvalidRequestError(
                f"{name} takes the prompt's images over the limit of {limit:,} {unit} in all; "
                "send fewer or smaller images"
            )


def _url(source: "str | os.PathLike[str]") -> str:
    # Quoting megabytes of bare base64 as a path would hold the GIL, and many times their size.
    if isinstance(source, str) and (len(source) > _MAX_PATH_CHARS or _SCHEME.match(source)):
        return source.strip()
    try:
        return Path(source).absolute().as_uri()
    except UnicodeError:
        return "file:"
