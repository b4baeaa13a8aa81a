"""Reads requests' bodies, within bounds on the size and shape of each and the memory of all."""

import asyncio
import json
import time
from collections.abc import AsyncIterator, Callable, Coroutine
from contextlib import AsyncExitStack, asynccontextmanager
from typing import Any, NamedTuple

import numpy as np
from fastapi.routing import APIRoute
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.types import Message, Receive

from multigraft.errors import InvalidRequestError
from multigraft.server.capacity.queue import MemoryBound, Reservation
from multigraft.server.capacity.turns import Pacer, Turns
from multigraft.server.client import Client
from multigraft.server.http.base64_strings import Base64Strings, split_base64
from multigraft.utils.json_shape import JsonShape, JsonTooDeepError, JsonTooLargeError
from multigraft.utils.tenant_threads import to_thread, work_for

MAX_BODY_BYTES = 64 << 20  # which five photos of 10 MB fit
MAX_JSON_BYTES = 16 << 20  # of those, apart from images' base64
MAX_HELD_BYTES = 512 << 20  # where no engine gives a budget
MAX_UPLOAD_SECONDS = 120.0

_SHORT_BYTES = 1 << 14  # A body up to this size is parsed without waiting for a turn.
_LONG_BYTES = 1 << 16  # Checking a shorter body is faster than handing it to a thread.
_REST = 2  # times as long as a body took to parse, in which the GIL is left to others
_CONNECTION_BYTES, _CHECKING_COPIES, _SPLITTING_COPIES = 16 << 10, 6, 3
_VALUE_BYTES, _PART_BYTES = 64, 256  # in the parsed JSON and in its validated copy


class Shape(NamedTuple):
    text_bytes: int = 0  # inside strings
    char_bytes: int = 1  # One wide character makes Python store a whole string in four.
    num_values: int = 0
    num_parts: int = 0
    base64_bytes: int = 0  # which `text_bytes` leaves out

    def parsed_bytes(self, num_dropped_values: int = 0) -> int:
        values = max(self.num_values - num_dropped_values, 0) * _VALUE_BYTES
        strings = self.text_bytes * self.char_bytes + self.base64_bytes
        return strings + values + self.num_parts * _PART_BYTES


class Body:
    """A body that has been read and checked. Routes find it in scope["body"]."""

    def __init__(self, data: bytes, shape: Shape, memory: Reservation) -> None:
        """`data` lacks the strings in scope["base64"], if there are any."""
        self.shape, self.memory = shape, memory
        self._unread = [data]

    def replay(self, receive: Receive) -> Receive:
        """A `receive` that hands the bytes over once, and keeps no copy."""

        async def replayed() -> Message:
            if self._unread:
                return {"type": "http.request", "body": self._unread.pop()}
            return await receive()

        return replayed


class BodyRoute(APIRoute):
    """A route whose JSON may hold images."""

    def get_route_handler(self) -> Callable[[Request], Coroutine[Any, Any, Response]]:
        handle = super().get_route_handler()

        async def with_base64(request: Request) -> Response:
            if "base64" in request.scope:
                request = _SplitRequest(request.scope, request.receive)
            return await handle(request)

        return with_base64


class _SplitRequest(Request):
    async def json(self) -> Any:
        return self.scope.pop("base64").loads(await self.body())


def forget_body(request: Request) -> None:
    """Drop the bytes and the JSON, which Starlette would keep until the response has been sent."""
    for name in ("_body", "_json"):
        vars(request).pop(name, None)


class BodyReader:
    """Use it from one event loop only."""

    def __init__(self, memory: MemoryBound | None = None) -> None:
        self._memory, self._turns = memory or MemoryBound(MAX_HELD_BYTES), Turns()
        self._pacer = Pacer()
        self._rests: set[asyncio.Task[None]] = set()

    @asynccontextmanager
    async def read(self, request: Request) -> AsyncIterator[Body]:
        """Read the body of scope["caller"]. All of its request's memory counts until the end."""
        client = request.scope["caller"]
        with self._memory.reserve(client or Client()) as memory:
            try:
                # A request with no key has no share of the memory, and its route takes no body.
                body = await self._read(request, memory) if client else Body(b"", Shape(), memory)
            except InvalidRequestError as error:
                raise HTTPException(413, str(error)) from None
            request.scope["body"] = body
            yield body

    async def _read(self, request: Request, memory: Reservation) -> Body:
        chunks = await _receive(request, memory)
        size, tenant = sum(map(len, chunks)), memory.client.tenant.name
        if size:
            await self._pacer.wait(tenant)
        # A replica gets a body that its ingress has split.
        images = request.scope.get("base64", Base64Strings())
        if size > _LONG_BYTES and not images.strings:
            work_for(tenant, size)
            data, images = await _split(chunks, size, memory)
            size, chunks = len(data), [data]
        if images.strings:
            request.scope["base64"] = images
        async with AsyncExitStack() as turn:
            if size > _SHORT_BYTES:
                await turn.enter_async_context(self._turns.take(tenant))
                if await request.is_disconnected():  # The line may have been long.
                    raise ClientDisconnect
            memory.resize(body=_CHECKING_COPIES * size + images.size)
            data = b"".join(chunks)
            chunks.clear()
            if size > _LONG_BYTES:  # The tenant's own threads may be busy, and all wait for this.
                shape = await asyncio.to_thread(check_shape, data)
            else:
                shape = check_shape(data)
            shape = shape._replace(base64_bytes=images.size)
            # Starlette copies the bytes, and the parser decodes them before it starts. An image is
            # copied once, into a data URL or for a replica.
            memory.resize(body=(2 + shape.char_bytes) * size + images.size + shape.parsed_bytes())
            if size > _SHORT_BYTES:
                rest = asyncio.create_task(_rest(turn.pop_all(), time.thread_time()))
                self._rests.add(rest)
                rest.add_done_callback(self._rests.discard)
        work_for(tenant, size + images.size)
        return Body(data, shape, memory)


async def _split(
    chunks: list[bytes], size: int, memory: Reservation
) -> tuple[bytes, Base64Strings]:
    def split() -> tuple[bytes, Base64Strings] | None:
        data = b"".join(chunks)
        chunks.clear()
        return split_base64(data, MAX_JSON_BYTES)

    memory.resize(body=_SPLITTING_COPIES * size)
    if (parts := await to_thread(split)) is None:
        raise too_much_json()
    return parts


def too_much_json() -> HTTPException:
    return HTTPException(
        413, f"the body, apart from images' base64, is over the limit of {MAX_JSON_BYTES:,} bytes"
    )


async def _rest(turn: AsyncExitStack, started: float) -> None:
    """This task starts once the request's own has parsed the body, since that awaits nothing."""
    async with turn:
        await asyncio.sleep(_REST * (time.thread_time() - started))


async def _receive(request: Request, memory: Reservation) -> list[bytes]:
    _check_size(int(request.headers.get("content-length", "").lstrip("0") or 0))
    chunks, last, size = list[bytes](), bytearray(), 0
    try:
        async with asyncio.timeout(MAX_UPLOAD_SECONDS):
            async for chunk in request.stream():
                if not chunk:  # A request with no body, such as /health, is never refused here.
                    continue
                _check_size(size := size + len(chunk))
                memory.resize(body=_CONNECTION_BYTES + size)
                if len(chunk) > _LONG_BYTES or len(last) > _LONG_BYTES:
                    chunks += bytes(last), chunk
                    last.clear()
                else:  # Tiny chunks would cost many times their size.
                    last += chunk
    except TimeoutError:
        raise HTTPException(408, f"the body took over {MAX_UPLOAD_SECONDS:g} s to arrive") from None
    return [*chunks, bytes(last)]


def _check_size(num_bytes: int) -> None:
    if num_bytes > MAX_BODY_BYTES:
        raise HTTPException(413, f"the body is over the limit of {MAX_BODY_BYTES:,} bytes")


def check_shape(text: bytes) -> Shape:
    """Bound a body's JSON without parsing it, as parsing holds the GIL and pauses every stream."""
    if not text:
        return Shape()
    if not (encoding := json.detect_encoding(text)).startswith("utf-8"):
        raise HTTPException(400, f"the body is in {encoding}; send UTF-8")
    counts = JsonShape()
    try:
        counts.add(text)
    except JsonTooLargeError as error:
        status = 400 if isinstance(error, JsonTooDeepError) else 413
        raise HTTPException(status, f"the body's JSON {error}") from None
    unescaped = text.replace(b"\\\\", b"").replace(b'\\"', b"")
    is_text = np.logical_xor.accumulate(np.frombuffer(unescaped, np.uint8) == ord('"'))
    text_bytes = int(np.count_nonzero(is_text)) + len(text) - len(unescaped)
    char_bytes = 1 if text.isascii() and b"\\u" not in text else 4
    return Shape(text_bytes, char_bytes, counts.num_values, counts.num_parts)
