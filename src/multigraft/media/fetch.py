"""Reads the bytes at an address or a file URL, where the engine's options allow it.

No message quotes the client's URL, whose query may be signed, or a path of the server's.
"""

import asyncio
import logging
import os
import stat
import threading
import zlib
from collections.abc import Sequence
from contextlib import aclosing
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING
from urllib.parse import unquote

from multigraft.errors import InvalidRequestError
from multigraft.model.files.hub import expand_home
from multigraft.utils.deferred import Deferred, wait
from multigraft.utils.pool import WorkerPool

if TYPE_CHECKING:
    import ssl

    import httpx2

logger = logging.getLogger("multigraft")

FETCH_SECONDS = 30.0  # for one URL, with its wait for a thread and its redirects
MAX_REDIRECTS = 5

_MAX_URL_CHARS = 1 << 14
_THREAD_NAME = "multigraft-fetch"
# These threads only wait, so there are enough that slow hosts leave some for other tenants.
_THREADS, _THREADS_EACH = 256, 8
_HEADERS = {"Accept": "image/*", "Accept-Encoding": "identity", "User-Agent": "multigraft"}
_PORTS = {"http": 80, "https": 443}
_GZIP_OR_ZLIB = zlib.MAX_WBITS | 32


class Fetcher:
    """Safe from any thread."""

    def __init__(self, domains: Sequence[str] | None, folder: str | None) -> None:
        """The arguments are `allowed_media_domains` and `allowed_local_media_path`."""
        self._allows_any = "*" in (domains or ())
        self._hosts = {_allowed_host(each) for each in domains or () if each != "*"}
        self._folder = Path(os.path.abspath(expand_home(folder))) if folder else None  # noqa: PTH100
        if self._folder and not os.path.isdir(self._folder):  # noqa: PTH112 (Path's may raise)
            logger.warning("allowed_local_media_path is %r, which is not a folder.", folder)
        self._pool = WorkerPool(_THREAD_NAME, _THREADS, _THREADS_EACH)

    def fetch(self, field: str, url: str, max_bytes: int) -> Deferred[bytes]:
        """The content of an http, https or file URL. An error starts with `field`."""
        try:
            if len(url) > _MAX_URL_CHARS:
                raise _Refusal(
                    f"its URL is over the limit of {_MAX_URL_CHARS:,} characters; an image's "
                    "base64 goes in a data URL, after data:image/jpeg;base64,"
                )
            if url[:5].lower() == "file:":
                folder, path = self._in_folder(url)
                future = self._pool.submit(lambda: _read_file(folder, path, max_bytes))
            else:
                address = self._allowed(url)
                future = self._pool.submit(lambda: asyncio.run(self._download(address, max_bytes)))
            return (yield from wait(future, FETCH_SECONDS))
        except TimeoutError:
            problem = f"it did not arrive in {FETCH_SECONDS:g} s; send it in a data URL"
        except _Refusal as refusal:
            problem = str(refusal)
        raise InvalidRequestError(f"{field}: {problem}")

    def close(self) -> None:
        self._pool.close()

    def _allowed(self, url: "str | httpx2.URL", subject: str = "its URL") -> "httpx2.URL":
        """The host is that of the very object to which the client connects."""
        if not (address := _parsed(url)):
            raise _Refusal(f"{subject} is not a valid data, http, https or file URL")
        host, port = address.raw_host.lower(), address.port or _PORTS[address.scheme]
        if not self._allows_any and self._hosts.isdisjoint({(host, None), (host, port)}):
            raise _Refusal(
                f"{subject} has a host that is not in allowed_media_domains "
                "(--allowed-media-domains); add the host, or send the image in a data URL"
            )
        return address

    async def _download(self, address: "httpx2.URL", max_bytes: int) -> bytes:
        """It is async because a blocking client bounds each read, and not their sum."""
        import httpx2

        logging.getLogger("httpx2").addFilter(_is_not_ours)
        client = httpx2.AsyncClient(headers=_HEADERS, verify=_tls_context(), timeout=None)
        try:
            async with asyncio.timeout(FETCH_SECONDS), client:
                request = client.build_request("GET", address)
                for _ in range(MAX_REDIRECTS + 1):
                    async with aclosing(await client.send(request, stream=True)) as response:
                        if response.next_request is None:
                            return await _content(response, max_bytes)
                    request = response.next_request
                    self._allowed(request.url, "the URL to which it redirects")
        except (httpx2.HTTPError, httpx2.InvalidURL, UnicodeError) as error:
            raise _Refusal(
                f"its URL could not be fetched ({type(error).__name__}); check it, or send the "
                "image in a data URL"
            ) from None
        raise _Refusal(f"its URL redirects more than {MAX_REDIRECTS} times; send the last address")

    def _in_folder(self, url: str) -> tuple[Path, Path]:
        if not self._folder:
            raise _Refusal(
                "no file is opened without allowed_local_media_path (--allowed-local-media-path); "
                "set it, or send the image in a data URL"
            )
        path = url[5:]
        if path.startswith("//"):
            host, slash, rest = path[2:].partition("/")
            path = slash + rest if host.lower() in ("", "localhost") else ""
        if not path.startswith("/"):
            raise _Refusal("its file URL is not absolute; expected file:// and then a whole path")
        # `..` goes before the disk is read, or it would show which links exist outside the folder.
        return self._folder, Path(os.path.normpath(unquote(path, errors="surrogateescape")))


class _Refusal(InvalidRequestError):
    """Its message lacks the field."""


def _too_large(max_bytes: int) -> _Refusal:
    return _Refusal(f"it is over the limit of {max_bytes:,} bytes; send a smaller image")


def _parsed(url: "str | httpx2.URL") -> "httpx2.URL | None":
    import httpx2

    try:
        address = httpx2.URL(url)
        is_valid = address.scheme in _PORTS and address.host and 0 < (address.port or 1) < 1 << 16
    except (httpx2.InvalidURL, ValueError):
        return None
    return address if is_valid and address.port != 0 else None


def _allowed_host(entry: str) -> tuple[bytes, int | None] | None:
    """A host, and the only port that is allowed on it, if the entry has one."""
    is_bare_ipv6 = entry.count(":") > 1 and not entry.startswith("[")
    authority = f"[{entry}]" if is_bare_ipv6 else entry
    if set(entry) & set("/\\@?#*, ") or not (address := _parsed(f"http://{authority}")):
        logger.warning(
            "allowed_media_domains has %r, which allows nothing; expected a host such as "
            "images.example.com, perhaps with a port, or * for any.",
            entry,
        )
        return None
    return address.raw_host.lower(), 80 if authority.endswith(":80") else address.port


async def _content(response: "httpx2.Response", max_bytes: int) -> bytes:
    if response.status_code != 200:
        raise _Refusal(f"its host answered with the status {response.status_code}; check the URL")
    if int(response.headers.get("content-length", 0)) > max_bytes:
        raise _too_large(max_bytes)
    data = bytearray()
    async for chunk in response.aiter_raw():
        data += chunk
        if len(data) > max_bytes:
            raise _too_large(max_bytes)
    if response.headers.get("content-encoding", "").lower() in ("", "identity"):
        return bytes(data)
    # An object store sends the encoding with which a file was stored, whatever was asked for.
    try:
        decoded = zlib.decompressobj(_GZIP_OR_ZLIB).decompress(data, max_bytes + 1)
    except zlib.error:
        raise _Refusal(
            "its host sent a Content-Encoding that is damaged or is not gzip; send the image in a "
            "data URL"
        ) from None
    if len(decoded) > max_bytes:
        raise _too_large(max_bytes)
    return decoded


@cache
def _tls_context() -> "ssl.SSLContext":
    import httpx2

    return httpx2.create_ssl_context()


def _is_not_ours(_: logging.LogRecord) -> bool:
    """httpx logs each whole URL."""
    return threading.current_thread().name != _THREAD_NAME


def _read_file(folder: Path, path: Path, max_bytes: int) -> bytes:
    """One message covers every failure, so that none shows what exists outside the folder."""
    try:
        root = folder.resolve(strict=True)
        if not path.is_relative_to(folder) and not path.is_relative_to(root):
            raise FileNotFoundError
        parts = Path(os.path.realpath(path, strict=True)).relative_to(root).parts
        with os.fdopen(_open_beneath(root, parts), "rb") as file:
            size = os.fstat(file.fileno()).st_size
            data = file.read(size) if size <= max_bytes else None
    except (OSError, ValueError):
        raise _Refusal(
            "its URL names no readable, regular file within allowed_local_media_path "
            "(--allowed-local-media-path)"
        ) from None
    if data is None:
        raise _too_large(max_bytes)
    return data


def _open_beneath(root: Path, parts: Sequence[str]) -> int:
    """Follow no link, since one may have replaced a part after the path was resolved."""
    *folders, name = parts
    flags = os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK | os.O_NOCTTY
    parent = os.open(root, flags | os.O_DIRECTORY)
    try:
        for folder in folders:
            parent, above = os.open(folder, flags | os.O_DIRECTORY, dir_fd=parent), parent
            os.close(above)
        # Opening a device or a FIFO can have effects of its own.
        if not stat.S_ISREG(os.lstat(name, dir_fd=parent).st_mode):
            raise FileNotFoundError
        return os.open(name, flags, dir_fd=parent)
    finally:
        os.close(parent)
