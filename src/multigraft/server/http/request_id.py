"""A client's id for its request. It is only a label, and nothing is looked up by it."""

import uuid

from starlette.datastructures import Headers, MutableHeaders
from starlette.types import ASGIApp, Message, Receive, Scope, Send

MAX_ID_CHARS = 256  # Each chunk of a stream repeats it.


def sent_id(scope: Scope, in_body: object = None) -> str:
    """The header's id, else the body's, else an empty string."""
    given = Headers(scope=scope).get("x-request-id") or in_body
    return given[:MAX_ID_CHARS].strip() if isinstance(given, str) else ""


class RequestIdHeader:
    """Answers with the client's `X-Request-Id`, or else with a new one."""

    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        request_id = scope["request_id"] = sent_id(scope) or uuid.uuid4().hex

        async def send_with_id(message: Message) -> None:
            if message["type"] == "http.response.start":
                MutableHeaders(scope=message)["x-request-id"] = request_id
            await send(message)

        return await self._app(scope, receive, send_with_id)
