"""What every request passes before a route sees it: the key, the body's size and its nesting."""

import hashlib
import hmac
import re
from collections.abc import Sequence

import numpy as np
from starlette.datastructures import Headers
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from multigraft.server.errors import error_response

MAX_BODY_BYTES = 16 << 20
MAX_NESTING = 128

_OPEN_PATHS = ("/", "/health", "/metrics")
_OPEN_FOLDER = "/page/"
_NOT_STRUCTURE = bytes(set(range(256)) - set(b'"[]{}'))
_BEARER = re.compile(r"bearer +(.*)", re.IGNORECASE)


class Guard:
    def __init__(self, app: ASGIApp, keys: Sequence[str]) -> None:
        self._app = app
        self._keys = [_digest(key.encode()) for key in keys]

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        request = Request(scope, receive)
        try:
            if scope["path"] not in _OPEN_PATHS and not scope["path"].startswith(_OPEN_FOLDER):
                self._check_key(request.headers)
            pending: list[Message] = [{"type": "http.request", "body": await _body(request)}]
        except ClientDisconnect:
            return None
        except HTTPException as error:
            return await error_response(error)(scope, receive, send)

        async def replay() -> Message:
            return pending.pop() if pending else await receive()

        return await self._app(scope, replay, send)

    def _check_key(self, headers: Headers) -> None:
        given = _BEARER.fullmatch(headers.get("authorization", ""))
        digest = _digest(given[1].encode("latin-1") if given else b"")
        # Digests, so that the time does not even tell a key's length.
        if self._keys and not sum(hmac.compare_digest(digest, key) for key in self._keys):
            raise HTTPException(
                401,
                "the key is missing or wrong; send the header Authorization: Bearer KEY",
                {"WWW-Authenticate": "Bearer"},
            )


def nesting(text: bytes) -> int:
    """The depth of JSON's arrays and objects, found without parsing it."""
    unescaped = text.replace(b"\\\\", b"").replace(b'\\"', b"")
    marks = np.frombuffer(unescaped.translate(None, _NOT_STRUCTURE), np.uint8)
    quotes = marks == ord('"')
    brackets = marks[~(np.logical_xor.accumulate(quotes) | quotes)]
    opens = (brackets == ord("[")) | (brackets == ord("{"))
    return int(np.cumsum(2 * opens.astype(np.int8) - 1, dtype=np.int32).max(initial=0))


async def _body(request: Request) -> bytes:
    too_large = HTTPException(413, f"the body is over the limit of {MAX_BODY_BYTES:,} bytes")
    if int(request.headers.get("content-length", 0)) > MAX_BODY_BYTES:
        raise too_large
    body = bytearray()
    async for chunk in request.stream():
        body += chunk
        if len(body) > MAX_BODY_BYTES:
            raise too_large
    if body.count(b"[") + body.count(b"{") > MAX_NESTING and nesting(bytes(body)) > MAX_NESTING:
        raise HTTPException(400, f"the body's JSON nests past the limit of {MAX_NESTING} levels")
    return bytes(body)


def _digest(key: bytes) -> bytes:
    return hashlib.sha256(key).digest()
