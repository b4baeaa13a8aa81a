"""Messages name an adapter's URL, since its folder in the disk cache means nothing to a reader."""

import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

from multigraft.errors import MultigraftError

_urls: dict[str, dict[str, str]] = {}  # by the cache's folder, and then by the URL's hash


def remember(root: Path, key: str, url: str) -> None:
    _urls.setdefault(str(root), {})[key] = url


def with_urls(message: str) -> str:
    for root in [root for root in _urls.copy() if root in message]:
        pattern = rf"{re.escape(root)}/(?:links|copies)/(\w{{32}})(?:-\w{{32}}-\d+)?"
        for match in sorted(re.finditer(pattern, message), key=lambda each: -len(each[0])):
            message = message.replace(match[0], _urls[root].get(match[1], match[0]))
    return message


@contextmanager
def naming_urls(others: Mapping[str, str] = {}) -> Iterator[None]:
    """`others` has the URLs of further folders."""
    try:
        yield
    except MultigraftError as error:
        message = with_urls(str(error))
        for folder, url in others.items():
            message = message.replace(folder, url)
        if message != str(error):
            error.args = (message,)
        raise
