"""What passes between an ingress and a replica."""

import hashlib
from typing import Any, NamedTuple

from starlette.types import Message


class RelayedRequest(NamedTuple):
    scope: dict[str, Any]
    body: bytes
    id: str = ""  # by which the ingress can abort it


class ResponseChunk(NamedTuple):
    """A part of a response, which holds only whole events of a stream."""

    start: Message | None
    body: bytes
    is_last: bool
    notes: dict[str, Any]  # for the ingress's scope, where the log looks


def model_id(name: str) -> str:
    """Hash an adapter's name, because Ray logs model ids and a name is a client's text."""
    return hashlib.blake2b(name.encode(errors="surrogatepass"), digest_size=8).hexdigest()
