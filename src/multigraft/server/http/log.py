"""The access log: a line for each request, with no prompt text."""

import logging
import re
import time

from starlette.types import ASGIApp, Message, Receive, Scope, Send

logger = logging.getLogger("multigraft.requests")

_POLLED_PATHS = ("/health", "/metrics")
_CLIENT_LEFT = 499  # as nginx logs it
_MISLEADING_SPACE = re.compile(r" (?= |\w+=)")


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
            logger.info(
                "%s %s %d %.3fs%s",
                *(scope["method"], _quoted(scope["path"][:255])),
                scope.get("failure", status) if is_complete else _CLIENT_LEFT,
                *(time.monotonic() - start, _details(scope)),
            )


def _details(scope: Scope) -> str:
    client, bill = scope.get("caller"), scope.get("bill")
    tenant = client.tenant.name if client else ""
    text = f" tenant={_quoted(tenant)}" if tenant else ""
    if bill:
        tokens = bill.tokens()
        text += f" id={bill.id} model={_quoted(bill.model)}"
        text += f" prompt_tokens={tokens['prompt']} completion_tokens={tokens['generation']}"
        if tenant:
            text += f" cached_tokens={tokens['cached']}"
            if {*bill.adapters} - {bill.model}:
                text += f" lora_weights={','.join(map(_quoted, bill.adapters))}"
    return text


def _quoted(text: str) -> str:
    """A Python literal, in which no word looks like a field and a run of spaces survives."""
    return _MISLEADING_SPACE.sub(r"\\x20", ascii(text))
