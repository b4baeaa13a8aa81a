"""Sends a response, whole or as a stream, and aborts its request if the client leaves."""

import asyncio
from collections.abc import Iterator
from contextlib import aclosing, suppress

from starlette.datastructures import Headers
from starlette.requests import Request
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from multigraft.server.client import Client
from multigraft.server.errors import envelope, error_response
from multigraft.server.generation.builder import ResponseBuilder
from multigraft.server.generation.framing import FRAMINGS, Framing
from multigraft.server.generation.pieces import json_pieces, take
from multigraft.server.http.body_limits import forget_body
from multigraft.server.http.request_id import sent_id
from multigraft.server.http.routing import routed_path
from multigraft.server.openai.bodies import RequestBody
from multigraft.server.service import GenerationService
from multigraft.server.telemetry.asked import find_adapters

# Each piece is made in one go, while the event loop and perhaps the engine wait for it.
_FIRST_PIECE_BYTES, _PIECE_BYTES = 1 << 12, 1 << 15
_UNCHUNKED_BYTES = 1 << 16  # A whole response up to this size has a Content-Length.


class GenerationResponse(Response):
    def __init__(self, service: GenerationService, builder: ResponseBuilder) -> None:
        super().__init__()
        self._service, self._builder = service, builder
        self._has_started = False

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        self._framing = FRAMINGS.get(routed_path(scope), Framing())
        scope["builder"] = self._builder
        scope["bill"] = self._builder.bill  # for the log
        async with asyncio.TaskGroup() as group:
            work = group.create_task(self._respond(scope, receive, send))
            leaving = group.create_task(disconnect(receive))
            work.add_done_callback(lambda _: leaving.cancel())
            leaving.add_done_callback(lambda _: work.cancel())

    async def _respond(self, scope: Scope, receive: Receive, send: Send) -> None:
        builder, client = self._builder, scope["caller"]
        builder.arrival_time = scope["arrival_time"]
        with suppress(KeyError, ValueError):  # As in vLLM, a proxy's header overrides the body.
            builder.body.priority = int(Headers(scope=scope)["x-vllm-priority"])
        try:
            async with aclosing(
                self._service.deltas(builder, scope["body"], scope["asked"])
            ) as outputs:
                async for prompt, delta in outputs:
                    if builder.is_streamed:
                        pieces = self._framing.pieces(builder.chunks(prompt, delta))
                        await self._send(await self._write(pieces, client, send), send)
                    else:
                        builder.collect(prompt, delta)
            if builder.is_streamed:
                pieces = self._framing.pieces(builder.last_chunks())
                last = await self._write(pieces, client, send) + self._framing.end
            else:
                last = await self._write(json_pieces(builder.whole()), client, send)
        except Exception as error:
            builder.reword(error)
            shown = self._service.models.public(
                error, client, builder.body.lora_weights or [builder.model]
            )
            await find_adapters(scope, self._service.engine)
            if not self._has_started:
                return await error_response(shown)(scope, receive, send)
            if not builder.is_streamed:  # Only a broken connection can tell the client now.
                raise
            event = self._framing.error_event(envelope(shown, scope))
            last = self._framing.last(builder.error_chunks(event))
        return await self._send(last, send, is_last=True)

    async def _write(self, pieces: Iterator[str], client: Client, send: Send) -> bytes:
        """Send long JSON as it is made, in turns with other tenants', and return its unsent end."""
        unsent, is_over = take(pieces, _FIRST_PIECE_BYTES)
        while not is_over:
            if len(unsent) > (0 if self._has_started else _UNCHUNKED_BYTES):
                await self._send(unsent, send)
                unsent = b""
            async with self._service.writing.take(client.tenant.name):
                piece, is_over = take(pieces, _PIECE_BYTES)
                await asyncio.sleep(0)
            unsent += piece
        return unsent

    async def _send(self, data: bytes, send: Send, is_last: bool = False) -> None:
        if not self._has_started:
            self._has_started = True
            if self._builder.is_streamed:
                headers = [
                    (b"content-type", self._framing.content_type),
                    (b"cache-control", b"no-cache"),
                ]
            else:
                headers = [(b"content-length", b"%d" % len(data))] if is_last else []
                headers.append((b"content-type", b"application/json"))
            await send({"type": "http.response.start", "status": 200, "headers": headers})
        await send({"type": "http.response.body", "body": data, "more_body": not is_last})


def accept(service: GenerationService, body: RequestBody, request: Request) -> None:
    request.scope["asked"] = service.asked(vars(body))
    forget_body(request)


def labelled(service: GenerationService, builder: ResponseBuilder, scope: Scope) -> Response:
    """A response whose `id` ends with the client's own, if it has sent one."""
    if label := sent_id(scope, getattr(builder.body, "request_id", None)):
        scope["request_id"] = label
        # The engine and the log go by the bill's id, which stays unique.
        builder.id = builder.id_prefix + label
    return GenerationResponse(service, builder)


async def disconnect(receive: Receive) -> None:
    while (await receive())["type"] != "http.disconnect":
        pass
