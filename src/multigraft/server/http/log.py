"""The access log: a line for each request, with no prompt text."""

import logging
import time

from starlette.types import ASGIApp, Message, Receive, Scope, Send

logger = logging.getLogger("multigraft.requests")

_POLLED_PATHS = ("/health", "/metrics")
_CLIENT_LEFT = 499  # as nginx logs it


class RequestLog:
    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        scope.setdefault("arrival_time", time.time())
        if scope["type"] != "http" or scope["path"] in _POLLED_PATHS:
            return await self._app(scope, receive, send)
        start, status, is_complete = time.monotonic(), 0, False

        async def watch(message: Message) -> None:
            nonlocal status, is_complete
            status = message.get("status", status)
            is_complete = "status" not in message and not message.get("more_body")
            await send(message)

        try:
            return await self._app(scope, receive, watch)
        except Exception:
            status, is_complete = 500, True
            raise
        finally:
            details = ""
            if builder := scope.get("builder"):
                details = (
                    f" id={builder.id} model={builder.model[:255]!a}"
                    f" prompt_tokens={builder.num_prompt_tokens}"
                    f" completion_tokens={builder.num_output_tokens}"
                )
            logger.info(
                "%s %a %d %.3fs%s",
                *(scope["method"], scope["path"][:255]),
                scope.get("failure", status) if is_complete else _CLIENT_LEFT,
                *(time.monotonic() - start, details),
            )
