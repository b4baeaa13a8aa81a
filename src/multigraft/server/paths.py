"""Keep the server's paths and its stores' URLs out of the messages that clients read."""

import os
import re
import reprlib
from collections.abc import Mapping
from contextlib import suppress

from multigraft.errors import AdapterError
from multigraft.lora.remote.url import is_url, path_or_url
from multigraft.model.files.hub import expand_home
from multigraft.model.gguf.source import split_tag

# A path starts a word or a quotation, and only in a quotation can its spaces be told from its end.
_ROOT = r"(?:~|\.\.?)?/(?!v1/)|[A-Za-z]:[\\/]"
_ANY_PATH = rf"""(?<=['"])(?:{_ROOT})[^'"]*[\\/](?=[^'"])|(?:{_ROOT})[^\s'"]*[\\/](?=[^\s'"])"""
_STORE_URL = r"(?:s3|gs|az)://[^\s'\"]*[^\s'\",:;]"
_HIDDEN: dict[str | None, str] = {"other": ".../", "url": "an object store"}
_START, _END = r"""(?<![^\s'"(\[=])""", r"(?![\w+=@-]|\.\w)"


def spellings(source: str) -> set[str]:
    """Return each way that a message may spell a path; none for a hub id. This reads the disk."""
    with suppress(AdapterError):  # No message quotes a URL that was refused.
        if is_url(source := path_or_url(source)):
            return {source}
    path = expand_home(split_tag(source)[0])
    if not os.path.exists(path):  # noqa: PTH110 (Path's raises for a long name)
        return set()
    return {source.rstrip("/"), os.path.abspath(path), os.path.realpath(path)}  # noqa: PTH100


def hide_paths(message: str, names: Mapping[str, str], hides_others: bool) -> str:
    """Write each folder in `names` as its name, and perhaps any other path as its last part."""
    # An error may quote only the two ends of a client's long URL.
    ends = (reprlib.repr(name)[1:-1] for name in names.values() if is_url(name))
    names = {**{each: each for each in ends}, **names}
    folders = sorted((folder for folder in names if "/" in folder), key=len, reverse=True)
    patterns = [re.escape(folder) + _END for folder in folders if folder in message]
    if hides_others:
        patterns += f"(?P<other>{_ANY_PATH})", f"(?P<url>{_STORE_URL})"
    if not patterns:
        return message
    pattern = f"{_START}(?:{'|'.join(patterns)})"
    return re.sub(pattern, lambda match: _HIDDEN.get(match.lastgroup) or names[match[0]], message)
