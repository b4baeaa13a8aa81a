"""Who may call the server: the `Host` that a request names, and its API key."""

import hmac
import ipaddress
import re
import socket
from collections.abc import Mapping, Sequence
from dataclasses import replace
from fnmatch import fnmatchcase

from multigraft.server.client import Client, key_digest
from multigraft.server.settings import ServerSettings

# Nobody can register these names, so no web page can come from one of them.
_LOCAL_HOSTS = ("localhost", "*.localhost", "host.docker.internal")
_BEARER = re.compile(r"bearer +(.*)", re.IGNORECASE)
_PORT = re.compile(r":\d*$")


def sent_keys(headers: Mapping[str, str]) -> list[str]:
    """The first that is known counts. A client may send one key, and a placeholder beside it."""
    bearer = _BEARER.fullmatch(headers.get("authorization", ""))
    return [key for key in (bearer and bearer[1], headers.get("x-api-key")) if key]


def find_client(headers: Mapping[str, str], key_digests: Sequence[str]) -> Client | None:
    """Return None if a key is needed, and the request's is missing or wrong."""
    if not key_digests:
        return Client()
    for key in sent_keys(headers):
        digest = key_digest(key.encode("latin-1"))
        if sum(hmac.compare_digest(digest, each) for each in key_digests):
            return Client(key_digest=digest)
    return None


def listening_on(settings: ServerSettings, host: str) -> ServerSettings:
    """Check hosts if only loopback guards the server, since DNS rebinding gets a page past that."""
    if settings.allowed_hosts or (not settings.needs_key and is_loopback(host)):
        return replace(settings, allowed_hosts=(*settings.allowed_hosts, host.lower()))
    return settings


def is_allowed_host(header: str, allowed_hosts: Sequence[str]) -> bool:
    if not allowed_hosts or not header:  # A browser always sends the header.
        return True
    host = _PORT.sub("", header).lower().removesuffix(".")
    patterns = (*allowed_hosts, *_LOCAL_HOSTS)
    return any(fnmatchcase(host, pattern) for pattern in patterns) or _is_address(host)


def is_loopback(host: str) -> bool:
    try:
        found = socket.getaddrinfo(host or None, 0, flags=socket.AI_PASSIVE)
    except (OSError, UnicodeError):  # Listening fails too, and says why.
        return False
    return any(ipaddress.ip_address(address[0]).is_loopback for *_, address in found)


def _is_address(host: str) -> bool:
    try:
        ipaddress.ip_address(host.removeprefix("[").removesuffix("]"))
    except ValueError:
        return False
    return True
