"""Reads requests' bodies, within bounds on the size and shape of each and the memory of all."""

import asyncio
import json
import time
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager
from typing import NamedTuple

import numpy as np
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.types import Message, Receive

from multigraft.errors import InvalidRequestError
from multigraft.server.capacity.queue import MemoryBound, Reservation
from multigraft.server.capacity.turns import Pacer, Turns
from multigraft.server.client import Client
from multigraft.utils.json_shape import JsonShape, JsonTooDeepError, JsonTooLargeError
from multigraft.utils.tenant_threads import work_for

MAX_BODY_BYTES = 16 << 20
MAX_HELD_BYTES = 512 << 20  # where no engine gives a budget
MAX_UPLOAD_SECONDS = 120.0

_SHORT_BYTES = 1 << 14  # A body up to this size is parsed without waiting for a turn.
_LONG_BYTES = 1 << 16  # Checking a shorter body is faster than handing it to a thread.
_REST = 2  # times as long as a body took to parse, in which the GIL is left to others
_CONNECTION_BYTES, _CHECKING_COPIES = 16 << 10, 6
_VALUE_BYTES, _PART_BYTES = 64, 256  # in the parsed JSON and in its validated copy


class Shape(NamedTuple):
    text_bytes: int = 0  # inside strings
    char_bytes: int = 1  # One wide character makes Python store a whole string in four.
    num_values: int = 0
    num_parts: int = 0

    def parsed_bytes(self, num_dropped_values: int = 0) -> int:
        values = max(self.num_values - num_dropped_values, 0) * _VALUE_BYTES
        return self.text_bytes * self.char_bytes + values + self.num_parts * _PART_BYTES


class Body:
    """A body that has been read and checked. Routes find it in scope["body"]."""

    def __init__(self, data: bytes, shape: Shape, memory: Reservation) -> None:
        self.shape, self.memory = shape, memory
        self._unread = [data]

    def replay(self, receive: Receive) -> Receive:
        """A `receive` that hands the bytes over once, and keeps no copy."""

        async def replayed() -> Message:
            if self._unread:
                return {"type": "http.request", "body": self._unread.pop()}
            return await receive()

        return replayed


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
        async with AsyncExitStack() as turn:
            if size > _SHORT_BYTES:
                await turn.enter_async_context(self._turns.take(tenant))
                if await request.is_disconnected():  # The line may have been long.
                    raise ClientDisconnect
            memory.resize(body=_CHECKING_COPIES * size)
            data = b"".join(chunks)
            chunks.clear()
            if size > _LONG_BYTES:  # The tenant's own threads may be busy, and all wait for this.
                shape = await asyncio.to_thread(check_shape, data)
            else:
                shape = check_shape(data)
            # Starlette copies the bytes, and the parser decodes them before it starts.
            memory.resize(body=(2 + shape.char_bytes) * size + shape.parsed_bytes())
            if size > _SHORT_BYTES:
                rest = asyncio.create_task(_rest(turn.pop_all(), time.thread_time()))
                self._rests.add(rest)
                rest.add_done_callback(self._rests.discard)
        work_for(tenant, size)
        return Body(data, shape, memory)


async def _rest(turn: AsyncExitStack, started: float) -> None:
    """This task starts once the request's own has parsed the body, since that awaits nothing."""
    async with turn:
        await asyncio.sleep(_REST * (time.thread_time() - started))


async def _receive(request: Request, memory: Reservation) -> list[bytearray]:
    _check_size(int(request.headers.get("content-length", "").lstrip("0") or 0))
    chunks, size = [bytearray()], 0
    try:
        async with asyncio.timeout(MAX_UPLOAD_SECONDS):
            async for chunk in request.stream():
                if not chunk:  # A request with no body, such as /health, is never refused here.
                    continue
                _check_size(size := size + len(chunk))
                memory.resize(body=_CONNECTION_BYTES + size)
                if len(chunks[-1]) > _LONG_BYTES:  # Tiny chunks would cost many times their size.
                    chunks.append(bytearray())
                chunks[-1] += chunk
    except TimeoutError:
        raise HTTPException(408, f"the body took over {MAX_UPLOAD_SECONDS:g} s to arrive") from None
    return chunks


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
