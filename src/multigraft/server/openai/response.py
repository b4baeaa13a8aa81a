"""Sends a completion or a chat, whole or as a stream, and aborts it if the client leaves."""

import asyncio
from collections.abc import Iterable
from contextlib import aclosing, suppress

from starlette.datastructures import Headers
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from multigraft.server.client import Client
from multigraft.server.errors import Json, envelope, error_response, to_json
from multigraft.server.openai.serving import Object, ResponseBuilder
from multigraft.server.service import GenerationService


class GenerationResponse(Response):
    stream_type, stream_end = b"text/event-stream; charset=utf-8", b"data: [DONE]\n\n"

    def __init__(self, service: GenerationService, builder: ResponseBuilder) -> None:
        super().__init__()
        self._service, self._builder = service, builder
        self._is_streaming = False

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        scope["builder"] = self._builder
        scope["bill"] = self._builder.bill  # for the log
        async with asyncio.TaskGroup() as group:
            work = group.create_task(self._respond(scope, receive, send))
            leaving = group.create_task(disconnect(receive))
            work.add_done_callback(lambda _: leaving.cancel())
            leaving.add_done_callback(lambda _: work.cancel())

    @staticmethod
    def events(chunks: Iterable[Object]) -> bytes:
        return b"".join(b"data: %b\n\n" % to_json(chunk) for chunk in chunks)

    async def _respond(self, scope: Scope, receive: Receive, send: Send) -> None:
        builder, client = self._builder, scope["caller"]
        builder.arrival_time = scope["arrival_time"]
        with suppress(KeyError, ValueError):  # As in vLLM, a proxy's header overrides the body.
            builder.body.priority = int(Headers(scope=scope)["x-vllm-priority"])
        try:
            if not builder.body.stream:
                content = await self._service.whole(builder, client)
                # Only the encoding of logprobs lets go of the GIL, so only it needs a thread.
                is_plain = builder.params.logprobs is builder.params.prompt_logprobs is None
                response = Json(content) if is_plain else await asyncio.to_thread(Json, content)
                return await response(scope, receive, send)
            await self._stream(client, send)
            last = self.events(builder.last_chunks())
        except Exception as error:
            builder.reword(error)
            shown = self._service.models.public(
                error, client, builder.body.lora_weights or [builder.model]
            )
            if not self._is_streaming:
                return await error_response(shown)(scope, receive, send)
            scope["failure"], body = envelope(shown)
            last = self.events([body])
        return await send({"type": "http.response.body", "body": last + self.stream_end})

    async def _stream(self, client: Client, send: Send) -> None:
        async with aclosing(self._service.deltas(self._builder, client)) as outputs:
            async for prompt, delta in outputs:
                chunks = self._builder.chunks(prompt, delta)
                if self._builder.params.prompt_logprobs is None:
                    events = self.events(chunks)
                else:  # A prompt's logprobs come all at once.
                    events = await asyncio.to_thread(self.events, chunks)
                if not self._is_streaming:
                    self._is_streaming = True
                    headers = [(b"content-type", self.stream_type), (b"cache-control", b"no-cache")]
                    start = {"status": 200, "headers": headers}
                    await send({"type": "http.response.start", **start})
                await send({"type": "http.response.body", "body": events, "more_body": True})


async def disconnect(receive: Receive) -> None:
    while (await receive())["type"] != "http.disconnect":
        pass
